"""Layers at middling sizes that fill no tile, with masks and gradients, on each CPU target and against PyTorch."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nbgrad import Context, Tensor
from tests.compile.running import seeds
from tests.programs.machines import strict

SIZES = (1, 2, 3, 5, 7, 15, 16, 17, 31, 33, 47, 48, 63, 64, 65, 96, 100, 127, 128, 129, 200, 257)


class Case:
    """A function for each library, and the arrays that both take."""

    def __init__(self, seed):
        self.random, self.numbers, self.arrays = random.Random(seed), np.random.default_rng(seed), []
        self.pick = self.random.choice

    def sizes(self, count, most):
        while math.prod(sizes := [self.pick(SIZES) for _ in range(count)]) > most:
            pass
        return sizes

    def takes(self, *shapes):
        self.arrays = [self.numbers.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]

    def mask(self, rows, columns):
        """A function from a library's `arange` to a mask on positions."""
        shift, width, step = self.pick([0, 0, 1, -1, 5, -40, 70]), self.pick(SIZES), self.pick([1, 1, 1, 2, -1])
        test = self.pick(
            [
                lambda i, j: j <= i * step + shift,
                lambda i, j: j >= i * step + shift,
                lambda i, j: j < i + columns - rows + 1,
                lambda i, j: (j <= i + shift) & (j > i + shift - width),
                lambda i, j: (j >= i + shift) & (j < width),
                lambda i, j: (j > i + shift) | (j < width),
                lambda i, j: i // width == j // width,
            ]
        )
        return lambda arange: test(arange(rows).reshape(-1, 1), arange(columns).reshape(1, -1))


def attention(case, sizes=None, mask=None):
    queries, keys, depth, values = sizes or case.sizes(4, 60_000_000)
    batch, mask = case.pick([(), (), (2,), (1, 3)]), mask or case.mask(queries, keys)
    case.takes((*batch, queries, depth), (*batch, keys, depth), (*batch, keys, values))
    return (
        lambda q, k, v: q.scaled_dot_product_attention(k, v, mask(Tensor.arange)),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(torch.arange)),
    )


def masked_products(case):
    rows, columns, depth, last = case.sizes(4, 30_000_000)
    mask, fill = case.mask(rows, columns), case.pick([0.0, -30.0])
    case.takes((rows, depth), (depth, columns), (columns, last))
    middle = case.pick([lambda x: x, lambda x: x.softmax(-1), lambda x: x.softmax(0), lambda x: x.cumsum(1) / 16])
    return (
        lambda a, b, c: middle(mask(Tensor.arange).where(a @ b, fill)) @ c,
        lambda a, b, c: middle(torch.where(mask(torch.arange), a @ b, fill)) @ c,
    )


def convolution(case, given=None):
    pick, groups = case.pick, case.pick([1, 1, 1, 2, 3])
    inputs, outputs, *lengths = case.sizes(4, 400_000)
    kernel, stride, dilation = ((pick(choices), pick(choices)) for choices in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    is_transposed, padding, batch = pick([False, True]), (pick([0, 1, 2]), pick([0, 0, 1])), pick([1, 2, 3])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    lengths = [
        max(n, (k - 1) * d + 1, 2 * p + 1) for n, k, d, p in zip(lengths, kernel, dilation, padding, strict=True)
    ]
    weight = (inputs * groups, outputs, *kernel) if is_transposed else (outputs * groups, inputs, *kernel)
    shapes = (batch, inputs * groups, *lengths), weight, (outputs * groups,)
    is_transposed, shapes, options = given or (is_transposed, shapes, options)
    case.takes(*shapes)
    name = "conv_transpose2d" if is_transposed else "conv2d"
    return lambda *tensors: getattr(Tensor, name)(*tensors, **options), lambda *x: getattr(F, name)(*x, **options)


def perceptron(case):
    batch, inputs, hidden, outputs = case.sizes(4, 50_000_000)
    case.takes((batch, inputs), (hidden, inputs), (hidden,), (hidden, outputs))
    normalise = case.pick([lambda x: x, lambda x: x - x.mean(0), lambda x: x.log_softmax(1), lambda x: x * x.sigmoid()])

    def both(x, w, b, v):
        return normalise((x @ w.T + b).tanh()) @ v

    return both, both


def reductions(case):
    shape, axes = case.sizes(3, 500_000), tuple(sorted(case.random.sample(range(3), case.pick([1, 2]))))
    order, mask = case.random.sample(range(3), 3), case.mask(*shape[1:])
    case.takes(shape, [1 if axis in axes else size for axis, size in enumerate(shape)])

    def both(x, scale, arange):
        x = x * mask(arange) * scale
        centred = x - x.mean(axes, keepdim=True)
        return (centred / ((centred * centred).mean(axes, keepdim=True) + 0.5).sqrt()).permute(order).logsumexp(-1)

    return lambda *tensors: both(*tensors, Tensor.arange), lambda *tensors: both(*tensors, torch.arange)


def check(case, functions, device, with_gradients):
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in case.arrays]
    expected = [functions[1](*theirs)]
    weights = case.numbers.uniform(-1, 1, expected[0].shape).astype(np.float32)
    with Context(DEV=device):
        ours = [Tensor(array, requires_grad=with_gradients) for array in case.arrays]
        found = [functions[0](*ours)]
        if with_gradients:
            found += (found[0] * Tensor(weights)).sum().gradient(*ours, materialize_grads=True)
            expected += torch.autograd.grad(expected[0], theirs, torch.tensor(weights).double())
        Tensor.realize(*found)
    for one, other in zip(found, expected, strict=True):
        other = other.detach().numpy()
        np.testing.assert_allclose(one.numpy(), other, atol=2e-4 * max(np.abs(other).max(), 1), rtol=0)


@pytest.fixture
def machines(monkeypatch):
    return strict(monkeypatch)


@pytest.mark.parametrize("seed", seeds(45))
def test_a_random_layer_agrees_with_pytorch(seed, machines):
    case = Case(seed)
    make = case.pick(
        [attention, attention, attention, masked_products, convolution, convolution, perceptron, reductions]
    )
    check(case, make(case), machines[seed % 3], with_gradients=case.pick([False, True]))


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("device", ["CL", "WEBGPU"])
def test_a_random_layer_agrees_with_pytorch_on_a_gpu_driver(seed, device, needs_device, machines):
    case = Case(seed + 1_000_000)
    make = case.pick([attention, attention, masked_products, perceptron, reductions])
    check(case, make(case), needs_device(device), with_gradients=case.pick([False, True]))


@pytest.mark.parametrize("keys", [16, 32, 64])
@pytest.mark.parametrize("machine", range(3))
def test_queries_whose_tiles_are_all_skipped_give_zero(machine, keys, machines):
    case = Case(0)
    functions = attention(case, (200, keys, 47, 47), lambda arange: arange(keys)[None] >= arange(200)[:, None])
    check(case, functions, machines[machine], with_gradients=False)


@pytest.mark.parametrize("machine", range(3))
def test_an_operand_is_packed_inside_all_the_loops_over_cores(machine, machines):
    case, shapes = Case(0), [(3, 33, 128, 1), (33, 7, 2, 5), (7,)]
    functions = convolution(case, (True, shapes, {"stride": (3, 1), "padding": (2, 0)}))
    check(case, functions, machines[machine], with_gradients=True)
