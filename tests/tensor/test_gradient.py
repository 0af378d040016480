"""When gradients can be had, and what is said when they cannot."""

import pytest

from nbgrad import GlobalCounters, Tensor


def test_backward_accumulates_and_gradient_touches_nothing():
    x = Tensor([1.0, 2.0], requires_grad=True)
    loss = (x * x).sum()
    assert loss.gradient(x)[0].tolist() == [2, 4] and x.grad is None
    assert loss.backward().backward() is loss and x.grad.tolist() == [4, 8]


def test_both_work_after_the_loss_is_read_and_can_be_differentiated_again():
    x = Tensor(2.0, requires_grad=True)
    loss = (x * x).contiguous() * x
    assert loss.item() == 8
    (slope,) = loss.gradient(x)
    assert slope.item() == 12 and slope.gradient(x)[0].item() == 12
    loss.backward()
    assert x.grad.item() == 12 and x.grad.gradient(x)[0].item() == 12


def test_stored_activations_are_reused_by_backward_and_then_let_go():
    x = Tensor([0.0] * 1000, requires_grad=True)
    used = GlobalCounters.mem_used
    loss = x.exp().contiguous().sum().realize()
    assert GlobalCounters.mem_used >= used + x.nbytes()
    loss.backward()
    assert len(x.grad.schedule().calls) <= 1 and x.grad.sum().item() == 1000
    x.grad = None
    assert GlobalCounters.mem_used < used + x.nbytes()


def test_an_untracked_target_needs_a_lazy_path():
    x = Tensor([3.0])
    square = x * x
    assert (square + x).sum().gradient(x)[0].item() == 7
    square.realize()
    with pytest.raises(RuntimeError, match="Set requires_grad=True"):
        (square + x).sum().gradient(x)
    unrelated = (Tensor([2.0]) + 1).realize()
    assert (unrelated * x).sum().gradient(x)[0].item() == 3


def test_differentiating_after_a_parameter_was_overwritten_raises():
    x = Tensor([3.0], requires_grad=True)
    loss = (x * x).sum()
    x.assign(1)
    with pytest.raises(RuntimeError, match="parameter was overwritten"):
        loss.backward()
    assert x.grad is None and loss.item() == 9


def test_a_constant_that_is_overwritten_keeps_its_old_value_for_the_gradient():
    x, scale = Tensor([3.0], requires_grad=True), Tensor([2.0])
    loss = (x * scale).sum().realize()
    scale.assign(scale * 5).realize()
    assert loss.gradient(x)[0].item() == 2


def test_no_grad_and_detach_stop_gradients():
    x = Tensor(3.0, requires_grad=True)
    frozen = Tensor.no_grad()(lambda: x * x)()
    assert (x * frozen * x.detach()).gradient(x)[0].item() == 27


def test_gradients_are_tensors_of_their_own():
    a, b = Tensor([1.0], requires_grad=True), Tensor([1.0], requires_grad=True)
    (a + b).sum().backward()
    a.grad *= 5
    assert (a.grad.item(), b.grad.item()) == (5, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: (x * 2).backward(), r"shape \(2,\) is not one number"),
        (lambda x: x.backward(Tensor([1.0])), r"shape \(1,\) does not match"),
        (lambda x: x.detach().sum().backward(), "does not depend on one with requires_grad"),
        (lambda x: x.sum().gradient(Tensor([1.0])), "does not depend on target 0"),
        (lambda x: x.int().sum().backward(), "not int64"),
        (lambda x: x.int().requires_grad_(), "not int32"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake(Tensor([1.0, 2.0], requires_grad=True))
