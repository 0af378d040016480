"""sort, argsort and topk."""

import numpy as np
import pytest

from nbgrad import GlobalCounters, Tensor, Variable, dtypes, jit, vmap
from nbgrad.compile.ir.dtype import TENSOR_DTYPES
from tests.oracle import SPECIAL, assert_close, compare, compare_errors, sample


def _both_ways(x, dim=-1):
    return [y for descending in (False, True) for y in x.sort(dim=dim, descending=descending, stable=True)]


@pytest.mark.parametrize("length", [1, 2, 64, 65, 128, 1000])
def test_ties_keep_their_order(length):
    compare(_both_ways, None, sample(2, length, low=-9, high=9, dtype=np.int32))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_axes_and_gradients(dim):
    compare(lambda x: [x.sort(dim=dim).values ** 2, x.argsort(dim, True)], None, (3, 70, 2), order=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("copies", [1, 7])
def test_nan_is_greatest_and_zeros_are_equal(dtype, copies):
    array = np.tile(np.concatenate([SPECIAL, -SPECIAL, [1e-44, -1e-44]]), copies).astype(dtype)
    compare(_both_ways, None, array)
    assert_close(np.signbit(Tensor(array).sort().values.numpy()), np.signbit(np.sort(array, kind="stable")))


@pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=str)
def test_any_bits_of_every_dtype(dtype):
    data = np.random.default_rng(0).integers(2 if dtype is dtypes.bool else 256, size=(40, dtype.itemsize), dtype="u1")
    data[20:, dtype.itemsize // 2 :] = data[:20, dtype.itemsize // 2 :]  # pairs that only the low bytes tell apart
    x = Tensor(data.view(dtype.numpy).ravel())
    values, indices = x.sort()
    assert (values.dtype, indices.dtype) == (dtype, dtypes.int32)
    assert_close(indices, np.argsort(x.numpy(), kind="stable"))


def test_empty_and_0d():
    compare(lambda x, y: [*_both_ways(x), *_both_ways(y, 0), *_both_ways(y), *x.topk(1), *y.topk(0)], None, (), (2, 0))


def test_a_million_elements_and_nothing_is_computed_early():
    array = sample(10**6)
    GlobalCounters.reset()
    indices = Tensor(array).argsort()
    assert GlobalCounters.kernel_count == 0
    assert_close(indices, np.argsort(array, kind="stable"))


@pytest.mark.parametrize("longest", [9, 100])
def test_a_variable_length(longest):
    array = sample(longest)
    for length in (1, 6, longest):
        values, _ = Tensor(array)[: Variable("length", 1, longest).bind(length)].sort()
        assert_close(values, np.sort(array[:length]))


def test_topk():
    def tops(x):
        return [*x.topk(3), *x.topk(2, 0, False), *x.topk(k=4, dim=-2, sorted=True), *x.topk(0)]

    compare(tops, None, (4, 80))
    compare(lambda x: x.topk(3), None, SPECIAL)
    assert Tensor([1, 5, 5, 5]).topk(2).indices.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort(2), "axis 2"),
        (lambda x: x.argsort(-3), "axis -3"),
        (lambda x: x.topk(4), "top 4 from an axis of size 3"),
        (lambda x: x.topk(-1), "top -1"),
    ],
)
def test_errors(function, message):
    compare_errors(function, None, (2, 3), match=message)


@pytest.mark.parametrize("length", [5, 70])
def test_under_jit_and_vmap(length):
    array, fast = sample(3, length), jit(lambda x: x.sort().values)
    assert_close(np.stack([fast(Tensor(row)).numpy() for row in array]), np.sort(array))
    compare(vmap(lambda x: x.topk(2).values), lambda x: x.topk(2).values, array)


def test_one_trace_serves_every_variable_length():
    array = sample(100)
    fast = jit(lambda x, n: x[:n].sort().values)
    for length in (7, 100, 33):
        assert_close(fast(Tensor(array), Variable("length", 2, 100).bind(length)), np.sort(array[:length]))
    assert fast.trace_count == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("k", [5, 60])
def test_topk_is_the_start_of_a_stable_sort(dtype, k):
    ends = np.iinfo(dtype) if dtype is np.int32 else None
    array = np.tile(np.array([ends.max, ends.min, 0, 3, -3, ends.max] if ends else SPECIAL, dtype), (2, 12))
    compare(
        lambda x: [x.topk(k, largest=largest).indices for largest in (True, False)],
        lambda x: [x.argsort(descending=largest, stable=True)[:, :k] for largest in (True, False)],
        array,
    )


def test_the_top_few_need_no_sort():
    assert len(Tensor.empty(50_000).topk(5).values.schedule().calls) <= 8
