"""Hand-written loops give NumPy's results."""

import functools

import numpy as np
import pytest
import torch

from benchmarks.handwritten import by_hand
from nbgrad import Context, Tensor, Variable, capture, dtypes, lang
from nbgrad.lang.elementwise import FUNCTIONS
from tests.lang.kernels import add, block_sums, moments, run, shared_matmul
from tests.oracle import SPECIAL, assert_close, sample


def test_lazy_inputs_and_readers(device):
    a, b = sample(4, 4), sample(16, seed=1)
    out, *inputs = Tensor.empty(16).custom_kernel(Tensor(a).T.flatten() * 2, Tensor(b), fxn=add)
    assert_close((out + 1).numpy(), a.T.flatten() * 2 + b + 1)
    assert len(inputs) == 2 and inputs[1].tolist() == b.tolist()


def test_an_array_may_have_a_name_that_the_generated_code_uses(device):
    def total(acc, status, entry):
        for i in lang.range(3):
            running = lang.accumulator(0.0)
            for k in lang.range(4):
                running += status[i, k] * entry[k]
            acc[i] = running

    a, b = sample(3, 4), sample(4, seed=1)
    assert_close(run(total, 3, a, b), a @ b)


def test_several_outputs_come_from_one_launch(device):
    x = sample(5, 9)
    outputs = Tensor.empty(5), Tensor.empty(5), Tensor.empty(5, dtype=dtypes.int32)
    mean, square, count, _ = Tensor.custom_kernel(*outputs, Tensor(x), fxn=moments)
    with capture() as report:
        assert_close(square.numpy(), (x * x).sum(1))
        assert_close(mean.numpy(), x.mean(1))
        assert_close(count.numpy(), (x > 0).sum(1))
    assert [kernel.name for kernel in report.kernels] == ["moments"]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_reduction_in_shared_memory(device, dtype):
    x = sample(150, low=-(2**24), high=2**24, dtype=dtype) * (2**20 if dtype is np.int64 else 1)
    assert_close(run(block_sums, 3, x, dtype=dtype), np.pad(x, (0, 42)).reshape(3, 64).sum(1))


def test_threads_keep_their_accumulators_across_barriers(device):
    a, b = sample(13, 20), sample(20, 11)
    assert_close(run(shared_matmul, (13, 11), a, b), a @ b, atol=1e-5)


def test_the_benchmarks_matmul():
    a, b = sample(12, 33), sample(33, 128)
    assert_close(by_hand(Tensor(a), Tensor(b)).numpy(), a @ b, atol=1e-5)


def test_vector_loops_with_tests_loops_and_accumulators_inside(device):
    def kernel(out, x):
        for j in lang.vector(x.shape[1]):
            total = lang.accumulator(0.0)
            with lang.when(x[0, j] > 0):
                for i in lang.range(x.shape[0]):
                    total += x[i, j]
            with lang.otherwise():
                total.set(-1)
            out[j] = total

    x = sample(3, 83)
    assert_close(run(kernel, 83, x), np.where(x[0] > 0, x.sum(0), -1))


@pytest.mark.parametrize("loop", [lang.range, lang.parallel, lang.vector, lang.unrolled, lang.blocks, lang.threads])
@pytest.mark.parametrize("ends", [(1,), (3, 70, 2), (69, -1, -3), (5, 5)])
def test_every_loop_counts_as_python_does(quick_device, loop, ends):
    def kernel(out):
        for i in loop(*ends):
            out[i] = i + 1

    expected = np.zeros(70, np.int32)
    expected[list(range(*ends))] = np.arange(*ends) + 1
    assert_close(Tensor.zeros(70, dtype=dtypes.int32).custom_kernel(fxn=kernel)[0].numpy(), expected)


@pytest.mark.parametrize("inner", [lang.range, lang.vector, lang.parallel])
def test_ends_that_depend_on_positions_and_on_data(quick_device, inner):
    def kernel(out, starts, values):
        for row in lang.parallel(out.shape[0]):
            for at in inner(starts[row], starts[row + 1]):
                out[row, at - starts[row]] = values[at]
            for at in inner(row):
                out[row, 20 + at] = 7

    starts, values = np.array([0, 2, 2, 21, 20], np.int32), sample(21)
    expected = np.zeros((4, 24), np.float32)
    for row in range(4):
        part = values[starts[row] : starts[row + 1]]
        expected[row, : len(part)], expected[row, 20 : 20 + row] = part, 7
    assert_close(Tensor.zeros(4, 24).custom_kernel(Tensor(starts), Tensor(values), fxn=kernel)[0].numpy(), expected)


def test_a_long_parallel_loop(device):
    def kernel(out):
        for i in lang.parallel(3):
            for j in lang.parallel(1001):
                out[i, j] = i * 1001 + j

    assert_close(run(kernel, (3, 1001), dtype=np.int32), np.arange(3003).reshape(3, 1001))


def test_a_read_keeps_its_value_when_memory_changes(quick_device):
    def bubble_sort(x):
        for _ in lang.range(len(x)):
            for i in lang.range(len(x) - 1):
                with lang.when(x[i] > x[i + 1]):
                    x[i], x[i + 1] = x[i + 1], x[i]

    def fibonacci(out):
        a, b = lang.accumulator(0), lang.accumulator(1)
        for i in lang.range(len(out)):
            out[i], old = a, a.get()
            a.set(b)
            b += old

    x = Tensor(sample(9))
    assert_close(x.custom_kernel(fxn=bubble_sort)[0].numpy(), np.sort(sample(9)))
    assert_close(x.numpy(), sample(9))
    assert run(fibonacci, 7, dtype=np.int32).tolist() == [0, 1, 1, 2, 3, 5, 8]


def test_a_local_array_carries_values_between_launches(device):
    def total(out, x):
        partial = lang.local(4, x.dtype)
        for i in lang.parallel(4):
            for j in lang.range(25):
                partial[i] += x[i * 25 + j]
        out[()] = partial[0] + partial[1] + partial[2] + partial[-1]

    assert run(total, (), np.arange(100, dtype=np.int32), dtype=np.int32) == 4950


def test_work_between_loops_over_threads_happens_once(device):
    def normalise(out, x):
        for row in lang.blocks(x.shape[0]):
            squares, total = lang.shared(8), lang.accumulator(0.0)
            for start in lang.range(0, 24, 8):
                for t in lang.threads(8):
                    squares[t] = x[row, start + t] ** 2
                for t in lang.range(8):
                    total += squares[t]
            for t in lang.threads(24):
                out[row, t] = x[row, t] * total.rsqrt()

    x = sample(3, 24)
    assert_close(run(normalise, x.shape, x), x / np.linalg.norm(x, axis=1, keepdims=True))


def test_tests_and_reads_may_stand_between_nested_threads(quick_device):
    def kernel(out, order, x):
        for y in lang.threads(8):
            with lang.when(y < 5):
                row = order[y]
                first = x[row, 0]
                for t in lang.threads(4):
                    out[y, t] = x[row, t] - first

    order, x = np.array([4, 0, 0, 2, 1], np.int32), sample(5, 4)
    assert_close(run(kernel, (5, 4), order, x), x[order] - x[order, :1])


def test_an_output_starts_as_the_tensor_given(quick_device):
    def bump(first, second, x):
        first[1] += x[1]
        second[0] = x[1] + first[1]

    x = Tensor([1.0, 2.0, 3.0])
    first, second, _ = x.custom_kernel(x, x, fxn=bump)
    del x  # so that it could be overwritten
    assert (first.tolist(), second.tolist()) == ([1, 4, 3], [6, 2, 3])


def test_an_update_of_a_tensor_that_nothing_else_holds_copies_nothing():
    def bump(x):
        x[3] += 1

    x = Tensor(np.zeros(100, np.float32))
    (x,) = x.custom_kernel(fxn=bump)
    with capture() as report:
        assert x.realize().numpy().sum() == 1
    assert report.kernels[0].run.memory.overwritten == {0}


@pytest.mark.parametrize(("limit", "kernels"), [(100, 1), (99, 2)])
def test_what_an_output_held_is_computed_only_if_it_may_show(limit, kernels):
    def kernel(out):
        for block in lang.blocks(4):
            for t in lang.threads(32):
                with lang.when(block * 32 + t < limit):
                    out[block * 32 + t] = 1

    with capture() as report:
        assert Tensor.full((100,), 5.0).custom_kernel(fxn=kernel)[0].tolist() == [1] * limit + [5] * (100 - limit)
    assert len(report.kernels) == kernels


ARGUMENTS = {"clamp": (-1, 2), "clip": (None, 0.5), "where": (1.5, -2), "lerp": (3.0, 0.25)}
ARGUMENTS |= {"cast": (dtypes.uint8,), "bitcast": (dtypes.int32,), "leaky_relu": (0.2,)}
ON_INTEGERS = ["bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "lshift", "rshift", "idiv"]
BINARY = ["maximum", "minimum", "isclose", "pow", "logaddexp", "copysign", "add", "sub", "mul", "div", "mod", "fmod"]


def test_every_elementwise_function_is_the_tensors_own():
    def of(x, name):
        x = x.clamp(-9, 9).int() if name in ON_INTEGERS else x
        others = ARGUMENTS.get(name, (2,) if name in (*BINARY, *ON_INTEGERS[1:], "eq", "ne") else ())
        others = (x > 0, 3) if name == "masked_fill" else others
        return (getattr(lang, name) if hasattr(lang, name) else lambda x: getattr(x, name)())(x, *others).double()

    def kernel(out, x):
        for i in lang.range(len(x)):
            for row, name in enumerate(FUNCTIONS):
                out[row, i] = of(x[i], name)

    with Context(DEV="PYTHON"):
        expected = Tensor.stack(*(of(Tensor(SPECIAL), name) for name in FUNCTIONS)).numpy()
    assert_close(run(kernel, expected.shape, SPECIAL, dtype=np.float64), expected)


def test_arithmetic_on_positions_is_pythons(quick_device):
    def row(i):
        k = i - 5
        return [
            k // 3,
            k % 3,
            k >> 1,
            k & 3,
            k << 2,
            k ^ 6,
            -k,
            abs(k),
            k * k,
            7 // (i + 1),
            k**2,
            (k << 40) >> 39,
            1 << i,
        ]

    def kernel(out):
        for i in lang.vector(11):
            for at, value in enumerate(row(i)):
                out[i, at] = value

    assert run(kernel, (11, 13), dtype=np.int64).tolist() == [row(i) for i in range(11)]


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16, dtypes.uint8, dtypes.bool])
def test_small_dtypes(device, dtype):
    x, y = Tensor([0, 1, 2, 0, 130]).cast(dtype).realize(), Tensor([0, 0, 3, 9, 130]).cast(dtype).realize()
    assert x.empty_like().custom_kernel(x, y, fxn=add)[0].tolist() == (x + y).tolist()


def test_names_that_are_keywords_elsewhere(device):
    def switch(float, texture, größe, status):
        for thread in lang.range(2):
            for _ in lang.range(1):
                default = lang.accumulator(texture[thread])
                float[thread] = default + größe[thread] + status[thread]

    x = np.array([1, 2], np.float32)
    assert run(switch, 2, x, x, x).tolist() == [3, 6]


def test_constants_come_from_closures_and_are_never_stale():
    def scaled(out, x, s, factor):
        for i in lang.range(2):
            out[i] = x[i] * factor + s

    x = Tensor([1.0, 2.0])
    for factor in (2, 3):
        out = x.empty_like().custom_kernel(x, Tensor(0.5), fxn=functools.partial(scaled, factor=factor))[0]
        assert out.tolist() == [factor + 0.5, 2 * factor + 0.5]


def test_variable_and_empty_sizes():
    x, n = Tensor.arange(8.0), Variable("n", 0, 8)
    for size in (3, 5, 0):
        part = x[: n.bind(size)]
        assert_close(part.empty_like().custom_kernel(part, part, fxn=add)[0].numpy(), 2 * torch.arange(float(size)))


def test_sharded_tensors_are_gathered():
    x = Tensor(sample(8)).shard(("CPU:0", "CPU:1"), 0)
    assert_close(x.empty_like().custom_kernel(x, x * 2, fxn=add)[0].numpy(), 3 * sample(8))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.where(x > 0, np.round(x), np.clip(x, -1, -0.5)),
        lambda x: np.sqrt(np.abs(x)) + np.arctan(x),
        lambda x: np.maximum(np.float32(0.5), x) - np.float32(2) ** x,
        lambda x: (np.float32(0.1) > x) * np.float32(3) / np.exp(x),
    ],
)
def test_numpys_functions_work_on_a_kernels_values(formula):
    def kernel(out, x):
        for i in lang.range(8):
            out[i] = formula(x[i])

    values = np.linspace(-2, 2, 8, dtype=np.float32)
    assert_close(Tensor.empty(8).custom_kernel(Tensor(values), fxn=kernel)[0], formula(values))
