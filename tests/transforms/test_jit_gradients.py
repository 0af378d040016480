"""jit: gradients taken inside a function, and gradients that flow through one."""

import pytest
import torch

from nbgrad import Tensor, Variable, jit, vmap
from tests.oracle import assert_close, compare, sample


def test_a_training_step_follows_pytorch():
    ours, theirs = Tensor(sample(3, 2), requires_grad=True), torch.tensor(sample(3, 2), requires_grad=True)
    velocity, optimiser = Tensor.zeros(3, 2), torch.optim.SGD([theirs], lr=0.1, momentum=0.9)

    @jit
    def step(x):
        ours.grad = None
        loss = ((x @ ours).tanh() ** 2).mean().backward()
        with Tensor.no_grad():
            ours.assign(ours - 0.1 * velocity.assign(0.9 * velocity + ours.grad))
        return loss

    for seed in range(5):
        optimiser.zero_grad()
        loss = ((torch.tensor(sample(4, 3, seed=seed)) @ theirs).tanh() ** 2).mean()
        loss.backward()
        optimiser.step()
        assert_close(step(Tensor(sample(4, 3, seed=seed))), loss)
        assert_close(ours.grad, theirs.grad)
    assert_close(ours, theirs)
    assert step.trace_count == 1


def test_gradients_accumulate_across_calls_and_functions():
    w = Tensor([1.0], requires_grad=True)
    accumulate = jit(lambda x: (w * x).sum().backward())

    @jit
    def step():
        w.assign(w - w.grad)
        w.grad = None

    for expected in (-5, -11, -17):
        for x in (1.0, 2.0, 3.0):
            accumulate(Tensor([x]))
        assert w.grad.item() == 6
        step()
        assert w.item() == expected and w.grad is None
    assert accumulate.trace_count <= 3 and step.trace_count == 1


def test_parameters_may_be_arguments():
    @jit
    def step(parameters):
        (parameters["w"] ** 2).sum().backward()
        parameters["w"] -= 0.25 * parameters["w"].grad
        parameters["w"].grad = None

    models = [{"w": Tensor([value], requires_grad=True)} for value in (4.0, 8.0)]
    for model in models * 2:
        step(model)
    assert [model["w"].item() for model in models] == [1, 2] and step.trace_count == 1
    (models[0]["w"] * 3).sum().backward()
    assert models[0]["w"].grad.item() == 3


def test_an_argument_may_be_asked_for_its_gradient_inside():
    @jit
    def slope(x):
        (x.requires_grad_() ** 2).sum().backward()
        return x.grad

    for value in (1.0, 2.0):
        x = Tensor([value])
        assert slope(x) is x.grad and x.grad.item() == 2 * value and x.requires_grad
    untracked = jit(lambda x: (x**3).sum().gradient(x)[0])
    assert [untracked(Tensor([value])).item() for value in (1.0, 2.0)] == [3, 12]
    assert slope.trace_count == untracked.trace_count == 1


def test_freezing_a_parameter_is_followed():
    a, b = Tensor(1.0, requires_grad=True), Tensor(2.0, requires_grad=True)
    f = jit(lambda: (a * b).backward())
    f()
    b.requires_grad = False
    f()
    assert (a.grad.item(), b.grad.item()) == (4, 1)


def test_gradients_flow_through_a_replay_twice_over():
    def body(x, w):
        hidden = (x @ w).sin()
        return hidden.sum(0), hidden * x.detach().sum() + 1

    f = jit(body)
    for _ in range(2):
        compare(f, body, (2, 3), (3, 2), order=2, rtol=1e-4, atol=1e-5)
    assert f.trace_count == 1


def test_backward_outside_reaches_closed_over_weights_but_not_through_no_grad():
    w = Tensor([2.0], requires_grad=True)

    @jit
    def f(x):
        with Tensor.no_grad():
            scale = w * Tensor([10.0])
        return x * w * scale

    loss = f(f(Tensor([1.0]))).sum()
    assert loss.item() == 1600
    assert loss.backward() and w.grad.item() == 1600
    with Tensor.no_grad():
        assert not f(Tensor([1.0])).requires_grad


def test_a_gradient_uses_its_own_replays_random_numbers_and_sizes():
    w, n = Tensor([1.0] * 4, requires_grad=True), Variable("n", 1, 4)
    f = jit(lambda count: (w * Tensor.rand(4))[:count])
    results = [f(n.bind(count)) for count in (2, 3, 1)]
    for result in results:
        assert result.sum().gradient(w)[0].tolist() == result.tolist() + [0] * (4 - len(result))
    assert f.trace_count == 1


def test_backward_inside_reaches_what_was_computed_outside():
    w = Tensor([1.0], requires_grad=True)
    f = jit(lambda y: y.sum().backward())
    for y in (w + 1, w * 3, w * 5):
        f(y)
    assert w.grad.item() == 9


def test_a_gradient_that_a_replay_cannot_give_is_an_error():
    w, state, x = Tensor([2.0], requires_grad=True), Tensor([1.0]), Tensor([3.0])
    f = jit(lambda: state.assign(state * w).sum())
    with pytest.raises(RuntimeError, match="jit function that overwrote"):
        f().backward()
    with pytest.raises(RuntimeError, match="Set requires_grad=True"):
        (jit(lambda x: x * x)(x) + x).sum().gradient(x)
    result = jit(lambda: w * w)()
    w.assign(5)
    with pytest.raises(RuntimeError, match="parameter was overwritten"):
        result.sum().backward()


def test_jit_and_vmap_compose_both_ways():
    w = Tensor([1.0, 2.0], requires_grad=True)

    def slope(x):
        return ((x * w).sum() ** 2).gradient(w)[0]

    outside, inside = jit(vmap(slope)), vmap(jit(slope))
    for seed in range(2):
        x = sample(3, 2, seed=seed)
        for f in (outside, inside):
            assert_close(f(Tensor(x)), 2 * (x @ [1, 2])[:, None] * x)
    assert outside.trace_count == 1
