import numpy as np
import pytest

from nbgrad import Tensor, Variable, dtypes
from tests.families import DTYPES
from tests.oracle import SPECIAL, assert_close, compare, compare_errors, sample

TIES = np.float32([[1, 3, 3, 0], [0, 0, 2, 0], [-1, -1, -1, -1]])


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_over_axes(axis, keepdim):
    axes = (0, 1, 2) if axis is None else axis
    compare(
        lambda x: [f(x, axis, keepdim) for f in (Tensor.sum, Tensor.mean, Tensor.max, Tensor.min)],
        lambda x: [f(axes, keepdim) for f in (x.sum, x.mean, x.amax, x.amin)],
        (3, 2, 5),
    )


def test_products_with_zeros_to_the_second_derivative():
    compare(lambda x: [x.prod(), x.prod(0), x.prod(-1, True)], None, TIES, order=2)
    compare(lambda x: x.prod((0, 2)), lambda x: x.prod(2).prod(0), (2, 3, 2), order=2)


def test_ties_share_the_gradient_and_the_first_is_the_position():
    compare(
        lambda x: [x.max(1), x.min(), x.argmax(1), x.argmin(), x.argmax(keepdim=True), x.argmin(-2, True)],
        lambda x: [x.amax(1), x.min(), x.argmax(1), x.argmin(), x.argmax(keepdim=True), x.argmin(-2, True)],
        TIES,
    )


def test_non_finite_values():
    pairs = np.stack(np.broadcast_arrays(SPECIAL[:, None], SPECIAL), -1)
    compare(
        lambda x: [x.max(2), x.min(2), x.sum(2), x.prod(2), x.argmax(2), x.argmin(2)],
        lambda x: [x.amax(2), x.amin(2), x.sum(2), x.prod(2), x.argmax(2), x.argmin(2)],
        pairs,
        order=0,
    )


@pytest.mark.parametrize("shape", [(), (2, 0), (0, 2)])
def test_empty_and_0d(shape):
    compare(lambda x: [x.sum(), x.sum(-1), x.mean(-1, True), x.prod(0)], None, shape)


def test_extremes_of_0d_and_beside_an_empty_axis():
    compare(
        lambda x: [x.max(), x.min(0), x.argmax(), x.argmin(-1, True)],
        lambda x: [x.max(), x.amin(0), x.argmax(), x.argmin(-1, True)],
        (),
    )
    compare(lambda x: [x.max(1), x.argmin(1)], lambda x: [x.amax(1), x.argmin(1)], (0, 2))


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype(name):
    x = Tensor(np.float32([[2, 3, 1], [4, 0, 4]]), dtype=name)
    wide = name if x.dtype.is_float or name == "uint64" else "int64"
    results = {"sum": wide, "prod": wide, "max": name, "min": name, "argmax": "int32", "argmin": "int32"}
    assert {method: getattr(x, method)(1).dtype.name for method in results} == results
    assert x.mean().dtype is (x.dtype if x.dtype.is_float else dtypes.float32)
    ours = Tensor.stack([getattr(x, method)(1).double() for method in results])
    np.testing.assert_array_equal(ours.numpy(), [getattr(x.numpy(), method)(1) for method in results])


def test_accumulators_and_the_dtype_argument():
    x = Tensor([100, 100, 100], dtype="int8")
    assert (x.sum().item(), x.mean().item(), x.prod(dtype="int64").item(), x.sum(dtype="int8").item()) == (
        300,
        100,
        10**6,
        44,
    )
    assert Tensor([6e4, 6e4], dtype="half").sum(dtype="float32").item() == 12e4
    assert Tensor([2**62 + 1, 1]).sum().item() == 2**62 + 2


def test_other_names_for_arguments():
    x = Tensor(TIES)
    assert x.sum(dim=1, keepdims=True).shape == x.max(axis=[1], keepdim=True).shape == (3, 1)
    assert x.sum(np.int64(1)).shape == (3,)
    with pytest.raises(TypeError, match="both"):
        x.sum(dim=0, axis=1)


@pytest.mark.parametrize("count", [1, 5])
def test_symbolic_size(count):
    values = sample(2, 8)
    x = Tensor(values)[:, : Variable("n", 1, 8).bind(count)]
    for name in ("sum", "mean", "max", "argmax", "prod"):
        assert_close(getattr(x, name)(1), getattr(values[:, :count], name)(1))


def test_errors():
    compare_errors(lambda x: x.sum(2), None, (2, 3))
    compare_errors(lambda x: x.sum((0, -2)), None, (2, 3))
    compare_errors(lambda x: x.sum(0.5), None, (2, 3))
    compare_errors(lambda x: x.max(), None, (2, 0), match=r"\(2, 0\)")
    compare_errors(lambda x: x.min(1), None, (2, 0))
    compare_errors(lambda x: x.argmax(), None, (2, 0))
    compare_errors(lambda x: x.argmax(1), None, ())


def test_integers_do_not_wrap_before_64_bits():
    assert Tensor.arange(100_000).sum().item() == Tensor.arange(100_000).cumsum()[-1].item() == 4_999_950_000
    assert Tensor([16, 16], dtype="uint8").prod().item() == Tensor([16, 16], dtype="uint8").cumprod(0)[1].item() == 256
    assert Tensor.full((17_000_000,), 255, dtype="uint8").sum().item() == 17_000_000 * 255
    assert Tensor.full((65_537,), -32768, dtype="int16").sum().item() == 65_537 * -32768
