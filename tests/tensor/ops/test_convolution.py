import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nbgrad import GlobalCounters, Tensor, Variable, vmap
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import product
from tests.oracle import assert_close, compare, compare_errors, primitives_in, sample


def reference(name, **options):
    return lambda x, w, *bias: getattr(F, f"{name}{max(w.ndim - 2, 1)}d")(x, w, *bias, **options)


@pytest.mark.parametrize(
    "image, weight, options, order",
    [
        ((2, 3, 6, 5), (4, 3, 3, 3), {"padding": 1}, 2),
        ((2, 4, 7, 8), (6, 2, 3, 2), {"groups": 2, "stride": 2, "padding": (1, 0)}, 2),
        ((1, 3, 9, 8), (3, 1, 3, 2), {"groups": 3, "stride": (2, 3), "dilation": (2, 2)}, 1),
        ((2, 2, 8, 9), (3, 2, 4, 4), {"stride": 4}, 1),
        ((2, 2, 5, 5), (3, 2, 1, 1), {"stride": 2}, 1),
        ((2, 5, 5), (3, 2, 3, 3), {"padding": "valid"}, 1),
        ((1, 2, 9), (2, 2, 3), {"padding": "same", "dilation": 2}, 1),
        ((1, 2, 4, 5, 4), (2, 2, 2, 3, 2), {"stride": (1, 2, 1), "padding": 1}, 1),
        ((0, 2, 4, 4), (3, 2, 3, 3), {}, 1),
        ((2, 8, 18, 18), (17, 8, 3, 3), {"padding": 1}, 1),
    ],
)
def test_convolution(image, weight, options, order):
    theirs = reference("conv", **options)
    compare(lambda *xs: Tensor.conv2d(*xs, **options), theirs, image, weight, weight[:1], order=order, atol=2e-4)


@pytest.mark.parametrize("padding", [(1, 0, 2, 1), (-1, 2, 0, -2), (4, -1, -1, 3)])
def test_uneven_and_negative_padding(padding):
    compare(
        lambda x, w: [x.conv2d(w, stride=(1, 2), padding=form) for form in (padding, (padding[2:], padding[:2]))],
        lambda x, w: [F.conv2d(F.pad(x, padding), w, stride=(1, 2))] * 2,
        (1, 2, 6, 7),
        (2, 2, 2, 3),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "image, weight, options, order",
    [
        ((2, 3, 4, 3), (3, 2, 3, 3), {}, 1),
        ((2, 4, 3, 3), (4, 3, 4, 3), {"stride": 2, "padding": 1, "groups": 2, "output_padding": (0, 1)}, 2),
        ((2, 5), (2, 2, 2), {"dilation": 3, "output_padding": 2}, 1),
        ((1, 2, 2, 3, 2), (2, 1, 2, 2, 2), {"stride": 2}, 1),
    ],
)
def test_transposed_convolution(image, weight, options, order):
    bias = (weight[1] * options.get("groups", 1),)
    theirs = reference("conv_transpose", **options)
    compare(lambda *xs: Tensor.conv_transpose2d(*xs, **options), theirs, image, weight, bias, order=order, atol=1e-4)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_every_way_that_phases_fall(stride):
    cases = list(itertools.product((1, 3, 5), (1, 2, 3)))

    def each(transpose):
        return lambda x, w: [
            transpose(x, w[..., :taps], stride=stride, dilation=dilation, padding=place % 4)
            for place, (taps, dilation) in enumerate(cases)
        ]

    compare(each(Tensor.conv_transpose2d), each(F.conv_transpose1d), (1, 1, 6), (1, 1, 5), order=0)


def test_a_strided_gradient_does_no_more_products_than_the_convolution():
    x, w = Tensor(sample(1, 2, 8, 8)), Tensor(sample(3, 2, 3, 3))
    y = x.conv2d(w, stride=2, padding=1)
    for result in (y, *y.gradient(x, w, gradient=Tensor(sample(*y.shape)))):
        values = primitives_in(result)
        assert sum(product(value.shape) for value in values if value.op is Op.MUL) == 3 * 4 * 4 * 2 * 3 * 3


def test_non_finite_values_reach_only_their_windows():
    image = sample(1, 1, 6, 6)
    image[0, 0, 0, 0], image[0, 0, 4, 5] = np.nan, np.inf
    compare(lambda x, w: x.conv2d(w, padding=1), reference("conv", padding=1), image, (1, 1, 2, 2))


def test_dtypes():
    x, w = sample(1, 2, 4, 4, high=9, dtype=np.int64), sample(2, 2, 2, 2, high=9, dtype=np.int64)
    compare(Tensor.conv2d, F.conv2d, x, w)
    assert_close(Tensor(x).conv2d(Tensor(w).half()), F.conv2d(torch.tensor(x), torch.tensor(w)).half())
    ones = Tensor(np.ones((1, 1, 4096), np.float16))
    assert ones.conv2d(ones).dtype.name == "float16" and ones.conv2d(ones).item() == 4096
    assert (ones * 32).conv2d(ones, dtype="float32").item() == 131072


def test_a_variable_length():
    n = Variable("n", 3, 12).bind(7)
    compare(
        lambda x, w: x[..., :n].conv2d(w, stride=2, padding=1),
        lambda x, w: F.conv1d(x[..., :7], w, stride=2, padding=1),
        (1, 2, 12),
        (2, 2, 3),
    )


@pytest.mark.parametrize(
    "shapes, options, match",
    [
        ([(1, 3, 5, 5), (2, 2, 3, 3)], {}, "2 channels"),
        ([(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "2 groups"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"groups": 0}, "0 groups"),
        ([(1, 2, 2, 5), (2, 2, 3, 3)], {}, "does not fit"),
        ([(5, 5), (2, 2, 3, 3)], {}, "spatial axes"),
        ([(1, 2, 5, 5), (2, 2, 3, 3), (3,)], {}, "bias"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"stride": 0}, "stride"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"stride": (1, 1, 1)}, "stride"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"padding": (1, 1, 1)}, "padding"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"padding": "full"}, "padding"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"padding": "same", "stride": 2}, "stride"),
        ([(1, 2, 5, 5), (2, 2, 3, 3)], {"stride": 1.5}, "integer"),
    ],
)
def test_errors(shapes, options, match):
    compare_errors(lambda *xs: Tensor.conv2d(*xs, **options), reference("conv", **options), *shapes, match=match)


@pytest.mark.parametrize("options", [{"output_padding": 1}, {"padding": 4}, {"groups": 3}])
def test_transposed_errors(options):
    theirs = reference("conv_transpose", **options)
    compare_errors(lambda x, w: x.conv_transpose2d(w, **options), theirs, (1, 2, 3, 3), (2, 2, 3, 3))


def test_gradients_for_each_example_through_vmap():
    def net(conv, pool):
        return lambda x, w: (pool(conv(x, w, stride=2, padding=1), 2) ** 2).sum()

    ours, theirs = net(Tensor.conv2d, Tensor.max_pool2d), net(F.conv2d, F.max_pool2d)
    compare(
        lambda xs, w: vmap(lambda x: ours(x, w).gradient(x, w))(xs),
        lambda xs, w: torch.vmap(lambda x: torch.func.grad(theirs, (0, 1))(x, w))(xs),
        (3, 2, 7, 7),
        (2, 2, 3, 3),
        order=0,
        atol=1e-4,
    )


def test_kernel_counts():
    x, w, b = Tensor(sample(2, 8, 12, 12)), Tensor(sample(8, 8, 3, 3)), Tensor(sample(8))
    layer = x.conv2d(w, b, padding=1).relu
    for make, ceiling in ((layer, 1), (lambda: layer().conv2d(w[..., :1, :1]), 2)):
        GlobalCounters.reset()
        make().realize()
        assert 0 < GlobalCounters.kernel_count <= ceiling
