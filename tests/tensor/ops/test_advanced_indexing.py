"""Indexing by tensors, lists and masks."""

import numpy as np
import pytest
import torch

from nbgrad import Device, GlobalCounters, Tensor, dtypes, jit, vmap
from nbgrad.compile.ir.dtype import INTEGERS, TENSOR_DTYPES
from tests.oracle import SPECIAL, assert_close, compare, compare_errors, sample

S = np.s_
ROWS, MASK = np.array([[1, 0, -1], [0, 0, 1]]), np.array([[True, False, True], [False, False, True]])


def test_reads_and_their_gradients():
    def read(x, rows, mask):
        picked = [x[rows], x[:, rows], x[rows, :, [0, 3, 3]], x[0, :, [1, 2]], x[mask], x[..., mask[0], 1:], x[True]]
        return [y * y for y in picked]

    compare(read, None, (2, 3, 4), ROWS, MASK, order=2)


def test_writes_and_their_gradients():
    def write(x, v, rows, mask):
        y = x * 1
        y[:, [2, 0]] = v
        y[rows[0, :2], :, [3, 1]] += v[:3]
        y[mask] = v * y[mask]
        y[~mask] = v
        y[y > 1] = 0.5
        return y * y

    compare(write, None, (2, 3, 4), (4,), ROWS, MASK, order=2)


def test_empty_and_0d():
    def read(x, empty, scalar, none):
        return [x[[]], x[:, none], x[False], x[x > 9], empty[[1, 1]], empty[:, none], scalar[True], scalar[scalar > 9]]

    compare(read, None, (2, 3), (2, 0), (), np.zeros((2, 0), np.int64))


def _random_index(rng, shape):
    """Items that PyTorch takes. Those that are arrays broadcast to a block whose last size is `count`."""
    items, axis, count, has_ellipsis = [], 0, int(rng.integers(1, 4)), False
    while axis < len(shape) and (has_ellipsis or not items or rng.random() < 0.9):
        size, kind = shape[axis], rng.choice(["int", "slice", "none", "...", "array", "array", "0-d", "mask", "true"])
        taken = 1
        if kind == "int":
            items.append(int(rng.integers(-size, size)))
        elif kind == "slice":
            items.append(slice(rng.choice([None, 0, 1, -2]), rng.choice([None, None, 9, -1]), rng.choice([None, 2])))
        elif kind in ("array", "0-d"):
            block = () if kind == "0-d" else [(count,), (1,), (2, 1), (2, count)][rng.integers(4)]
            items.append(np.array(rng.integers(-size, size, block)))
        elif kind == "mask":
            covered = shape[axis : axis + rng.integers(1, 3)]
            order, taken = rng.permutation(np.prod(covered)).reshape(covered), len(covered)
            items.append(order < (count if count <= order.size else 1))
        elif kind == "..." and not has_ellipsis:
            taken, has_ellipsis = int(rng.integers(len(shape) - axis + 1)), True
            items.append(...)
        else:
            items.append(True if kind == "true" else None)
            taken = 0
        axis += taken
    return items


def _spelled(rng, items):
    """The same index for nbgrad, with arrays as tensors, arrays or lists, and for PyTorch."""
    forms = [Tensor, Tensor, np.asarray, np.ndarray.tolist]
    ours = tuple(forms[rng.integers(4)](item) if isinstance(item, np.ndarray) else item for item in items)
    return ours, tuple(torch.tensor(item) if isinstance(item, np.ndarray) else item for item in items)


@pytest.mark.parametrize("seed", range(10))
def test_random_indices_read_and_write_as_in_pytorch(seed):
    rng = np.random.default_rng(seed)
    checks = []
    for _ in range(10):
        array = sample(*rng.integers(1, 5, rng.integers(1, 5)))
        ours, theirs = _spelled(rng, items := _random_index(rng, array.shape))
        x, reference = Tensor(array), torch.tensor(array)
        checks.append((x[ours].clone(), reference[theirs].clone(), f"reading {items} of {array.shape}"))
        shape = reference[theirs].shape
        value = sample(*[size if rng.random() < 0.7 else 1 for size in shape[rng.integers(len(shape) + 1) :]], seed=1)
        x[ours], reference[theirs] = Tensor(value), torch.tensor(value)
        checks.append((x, reference, f"writing {value.shape} to {items} of {array.shape}"))
    Tensor.realize(*[x for x, _, _ in checks])
    for x, expected, what in checks:
        assert_close(x, expected, 0, 0, what)


def test_negative_steps_and_overlap_are_numpys():
    array = sample(4, 5)
    x = Tensor(array)
    assert_close(x[::-1, [4, 0]], array[::-1, [4, 0]])
    for y in (x, array):
        y[[1, 2, 3], ::-2] = y[:3, :3]
        y[[3, 2, 1, 0]] = y * 1
        y[[0, 0], 1] = [5, 6]
    assert_close(x, array)


def test_a_write_reaches_the_base_and_a_read_is_a_copy():
    x = Tensor([[1, 2], [3, 4]])
    copy = x[[0, 1]]
    x.T[1][[0]] = 9
    copy[1] = 0
    assert (x.tolist(), copy.tolist()) == ([[1, 9], [3, 4]], [[1, 2], [0, 0]])


def test_every_dtype_is_moved_exactly():
    tensors = [Tensor([0, 1, 0]).cast(dtype) for dtype in TENSOR_DTYPES]
    for x in tensors:
        x[[2]] = 1
    picked = [x[[2, 0, 1]] for x in tensors]
    Tensor.realize(*picked)
    assert [(x.dtype, x.tolist()) for x in picked] == [(dtype, [1, 0, 1]) for dtype in TENSOR_DTYPES]
    assert_close(Tensor(SPECIAL)[[9, 8, 7, 2]], SPECIAL[[9, 8, 7, 2]])


def test_every_integer_dtype_is_an_index():
    x = Tensor.arange(300)
    assert [x[Tensor([127], dtype=dtype)].item() for dtype in INTEGERS] == [127] * 8
    assert x[Tensor([-1], dtype=dtypes.int8)].item() == x[np.array([-1], np.int8)].item() == 299


@pytest.mark.parametrize("stray", [2, -3, 2**32, -(2**63)])
@pytest.mark.parametrize("form", [Tensor, list])
def test_a_stray_index_is_an_index_error(stray, form):
    with pytest.raises(IndexError):
        Tensor([1, 2])[form([0, stray])].tolist()
    x = Tensor([1, 2])
    with pytest.raises(IndexError):
        x[form([stray])] = 0
        x.tolist()


def test_kernel_counts():
    x, rows, mask = Tensor(sample(2, 3)), Tensor(ROWS), Tensor(MASK)
    GlobalCounters.reset()
    x[rows[0]][:, rows[1]].realize()
    assert GlobalCounters.kernel_count == 1
    x[mask] = 0
    x[:, mask[0]] = Tensor([[1.0], [2.0]])
    assert GlobalCounters.kernel_count == 1, "the mask was read"
    assert_close(x, np.where(MASK[0], [[1.0], [2.0]], np.where(MASK, 0, sample(2, 3))))


@pytest.mark.skipif(Device.DEFAULT == "PYTHON", reason="the simulator takes minutes over a scan this long")
def test_a_million_indices_and_their_gradient():
    array, index = sample(10**6), np.random.default_rng(0).integers(10**6, size=10**6)
    compare(lambda x, index: [x[index], x[x > 0]], None, array, index)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x], "float32"),
        (lambda x: x[[0, 1], [0, 1, 2]], r"\(2,\), \(3,\)"),
        (lambda x: x[[0], [0], [0]], "too many"),
        (lambda x: x[x[0] > 0], r"mask of shape \(3,\)"),
        (lambda x: x[:0][[0]], "0"),
        (lambda x: x.__setitem__(x[0] > 0, 1), "mask"),
        (lambda x: x.__setitem__([0], x), r"\(2, 3\)"),
        (lambda x: x.__setitem__(x > -9, x[0]), r"\(3,\)"),
        (lambda x: x.masked_select(x), "bools"),
        (lambda x: x.masked_select(x.T > 0), "broadcast"),
    ],
)
def test_errors(function, message):
    compare_errors(function, None, (2, 3), match=message)


@pytest.mark.parametrize("index", ["a", [0.5], [[0], [0, 1]], {0}, [None]])
def test_what_is_no_index(index):
    with pytest.raises(IndexError, match="an index is made of"):
        Tensor.ones(2, 3)[index]


@pytest.mark.parametrize("array", [SPECIAL, sample(2, 3, 4, dtype=np.int8), MASK, np.zeros((2, 0)), 3, 0.0, [0, 0]])
def test_nonzero(array):
    compare(lambda x: x.nonzero(), None, array, order=0)


def test_nonzero_of_a_given_size_is_lazy():
    GlobalCounters.reset()
    cases = [(array, size) for array in (MASK, np.zeros((0, 2))) for size in (0, 2, 5)]
    found = [Tensor(array).nonzero(size, -7) for array, size in cases]
    assert GlobalCounters.kernel_count == 0
    for ours, (array, size) in zip(found, cases, strict=True):
        assert_close(ours, torch.nonzero_static(torch.tensor(array), size=size, fill_value=-7))
        assert ours.dtype is dtypes.int32
    with pytest.raises(RuntimeError, match="-1"):
        Tensor(MASK).nonzero(-1)


def test_masked_select():
    def select(x, scalar, mask):
        return [y * y for y in (x.masked_select(mask), x[0, 0].masked_select(mask), scalar.masked_select(scalar < 9))]

    compare(select, None, (2, 1, 3), (), MASK, order=2)


def test_under_jit_and_vmap():
    def function(x, index):
        y = x * 1
        y[index] = x[[2, 0]]
        y[y > 1] = 0
        y[np.array([True, False, False])] += 1
        return y[:, index] + (y < 0).nonzero(1).sum()

    arrays, indices = sample(3, 3, 3), np.array([[0, 1], [2, -3], [1, 1]])
    expected = np.stack([function(Tensor(x), Tensor(i)).numpy() for x, i in zip(arrays, indices, strict=True)])
    assert_close(vmap(function)(Tensor(arrays), Tensor(indices)), expected)
    fast = jit(function)
    assert_close(np.stack([fast(Tensor(x), Tensor(i)).numpy() for x, i in zip(arrays, indices, strict=True)]), expected)
    with pytest.raises(IndexError):
        fast(Tensor(arrays[0]), Tensor(np.array([0, 3]))).tolist()


def test_a_0d_index_gives_a_view():
    def program(x, y, i, j):
        x, i = x.clone(), i.clone()
        row, line = x[i], x[:, j, i]
        i -= 1  # the views stay where they were made
        x[j][0] = y
        row[1:, ::2] *= 3
        line += 1
        x[:, j].reshape(-1)[0] = 50  # which cannot be a view
        x[i].reshape(-1)[-1] = 60
        x[i, None, j].expand(1, 4)[0, 1] = 70
        x[j] += 2
        return [x * x, row, line]

    compare(program, None, (2, 3, 4), (4,), np.array(1), np.array(-2), order=2)


def test_a_write_through_a_0d_index_is_replayed_and_mapped():
    x = Tensor.zeros(3, 2).realize()

    @jit
    def mark(i):
        x[i][1] += i + 1
        return x[i]

    assert [mark(Tensor(i)).tolist() for i in (0, 2, 2, 1)] == [
        [0, 1],
        [0, 3],
        [0, 6],
        [0, 2],
    ] and mark.trace_count == 1

    def marked(rows, i):
        rows = rows.clone()
        rows[i][0] = 9
        return rows

    assert vmap(marked)(Tensor.zeros(2, 2, 1), Tensor([1, 0])).flatten().tolist() == [0, 9, 9, 0]


def test_a_view_made_before_a_jit_call_does_not_move_with_its_arguments():
    x, first = Tensor([1, 2]), Tensor(0)
    view = x[first]
    bump = jit(lambda i: x.assign(x + 10 + i) * 0 + view)
    assert [bump(i)[0].item() for i in (first, Tensor(1), Tensor(1))] == [11, 22, 33]
