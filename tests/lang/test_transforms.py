"""Gradients, `jit` and `vmap` through custom kernels."""

import pytest
import torch

from nbgrad import Tensor, capture, dtypes, jit, lang, vmap
from tests.lang.kernels import add, block_sums, moments, tile_matmul
from tests.oracle import assert_close, compare, sample


def product(a, b):
    def gradient(g, c, a, b):
        return product(g, b.T), product(a.T, g)

    return Tensor.empty(a.shape[0], b.shape[1]).custom_kernel(a, b, fxn=tile_matmul, grad_fxn=gradient)[0]


def statistics(x, calls=None):
    def gradient(mean_grad, square_grad, count_grad, mean, square, count, x):
        assert count_grad is None
        if calls is not None:
            calls.append(1)
        return mean_grad[:, None] / x.shape[1] + 2 * x * square_grad[:, None]

    outputs = [Tensor.empty(len(x), dtype=dtype) for dtype in (dtypes.float32, dtypes.float32, dtypes.int32)]
    return Tensor.custom_kernel(*outputs, x, fxn=moments, grad_fxn=gradient)[:3]


def statistics_by_torch(x):
    return x.mean(-1), (x * x).sum(-1), (x > 0).sum(-1)


def test_a_gradient_made_of_kernels_can_be_differentiated_again():
    compare(lambda a, b: product(a, b).tanh(), lambda a, b: (a @ b).tanh(), (5, 4), (4, 4), order=2, atol=1e-4)


def test_the_gradient_of_several_outputs(quick_device):
    compare(statistics, statistics_by_torch, (4, 6))
    compare(lambda x: statistics(x)[1], lambda x: statistics_by_torch(x)[1], (4, 6))


def test_grad_fxn_is_called_once():
    x, calls = Tensor(sample(4, 6), requires_grad=True), []
    mean, square, _ = statistics(x, calls)
    (mean * square).sum().realize().backward()
    expected = torch.tensor(sample(4, 6), requires_grad=True)
    (expected.mean(1) * (expected * expected).sum(1)).sum().backward()
    assert_close(x.grad.numpy(), expected.grad)
    assert calls == [1]


def test_the_gradient_of_what_an_output_started_as():
    def add_squares(total, x):
        for i in lang.range(len(x)):
            total[i] += x[i] * x[i]

    def ours(total, x):
        return total.custom_kernel(x, fxn=add_squares, grad_fxn=lambda g, total, x: (g, 2 * x * g))[0]

    compare(ours, lambda total, x: total + x * x, (5,), (5,))


@pytest.mark.parametrize(
    ("grad_fxn", "message"),
    [
        (None, r"no grad_fxn. Give it a grad_fxn\(out_grad, out, a, b\)"),
        (lambda g, out, a, b: g, r"each of its inputs \(a, b\), but it returned 1"),
        (lambda g, out, a, b: (g, g.sum()), r"must give b a tensor of shape \(3,\)"),
        (lambda g, out, a, b: (1.0, g), "is a float"),
    ],
)
def test_a_missing_or_wrong_gradient_is_explained(grad_fxn, message):
    x = Tensor(sample(3), requires_grad=True)
    with pytest.raises(RuntimeError, match=message):
        Tensor.empty(3).custom_kernel(x, x, fxn=add, grad_fxn=grad_fxn)[0].sum().backward()


def test_jit_traces_the_function_once(device):
    step = jit(lambda a, b: Tensor.empty(4).custom_kernel(a * 2, b, fxn=add)[0] + 1)
    for seed in range(4):
        a, b = sample(2, 4, seed=seed)
        assert_close(step(Tensor(a), Tensor(b)).numpy(), a * 2 + b + 1)
    assert step.trace_count == 1


def test_gradients_inside_and_through_jit():
    def loss(x):
        mean, square, _ = statistics(x)
        return (mean * square).sum()

    inside, through = jit(lambda x: loss(x).gradient(x)[0]), jit(loss)
    for seed in range(3):
        x, expected = Tensor(sample(4, 6, seed=seed), requires_grad=True), torch.tensor(sample(4, 6, seed=seed))
        expected = torch.func.grad(lambda x: (x.mean(1) * (x * x).sum(1)).sum())(expected)
        through(x).backward()
        assert_close(x.grad.numpy(), expected)
        assert_close(inside(x.detach()).numpy(), expected)


def test_vmap_is_one_launch_that_shares_what_is_not_mapped(device):
    a, b = sample(3, 5, 4), sample(4, 6)
    with capture() as report:
        assert_close(vmap(product, in_axes=(0, None))(Tensor(a), Tensor(b)).numpy(), a @ b, atol=1e-5)
    assert len(report.kernels) == 1


def test_vmap_of_several_outputs_and_of_their_gradient(quick_device):
    compare(vmap(statistics), statistics_by_torch, (3, 4, 6))


def test_vmap_twice_and_with_workspace(quick_device):
    def total(out, x):
        sums = lang.local(2, x.dtype)
        block_sums(sums, x)
        out[()] += sums[0] + sums[1]

    x = sample(2, 3, 100, dtype="int32")
    found = vmap(vmap(lambda row: Tensor(5).custom_kernel(row, fxn=total)[0]))(Tensor(x))
    assert_close(found.numpy(), x.sum(-1) + 5)
