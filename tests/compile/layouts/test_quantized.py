"""Products of quantised operands: the rewrite that packs them, and the recipe that gives them to a dot product."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from nbgrad import Context, Tensor, Variable, capture, jit
from nbgrad.compile.interpret.kernel import run_kernel
from nbgrad.compile.ir.kernel import Mode
from nbgrad.compile.layouts import quantized
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.recipes.draft import Draft
from nbgrad.compile.render.machine import assembly
from nbgrad.compile.target import TARGETS, Options
from nbgrad.devices.cpu.device import CpuDevice
from nbgrad.devices.cpu.host import host_target
from nbgrad.devices.registry import KINDS, Kind
from tests.compile.opts.test_instructions import ON_ARM
from tests.compile.render.test_targets import Arm, Elsewhere
from tests.compile.running import seeds

needs_dots = pytest.mark.skipif(not host_target().dots, reason="this CPU has no dot product")


@pytest.fixture(autouse=True)
def strictly(monkeypatch):
    """Rewrite small products too, and let a recipe's illegal opt be an error."""
    monkeypatch.setattr(quantized, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(quantized, "_FEWEST_ROWS", 8)
    monkeypatch.setattr(Draft, "or_nothing", lambda _: pytest.MonkeyPatch.context())


class Operands:
    """Random bytes, half of them at their dtype's extremes, as tensors and as exact numbers."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.numbers = np.random.default_rng(self.chance.getrandbits(32))

    def bytes(self, dtype, *shape):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = self.numbers.integers(low, high + 1, shape)
        values = np.where(self.numbers.random(shape) < 0.5, self.numbers.choice([low, high], shape), values)
        return Tensor(values.astype(dtype)).int(), values

    def centred(self, shape, zero_shape):
        dtype = self.chance.choice([np.int8, np.uint8])
        tensor, values = self.bytes(dtype, *shape)
        zero = self.chance.choice([None, (3, 3), self.bytes(dtype), self.bytes(dtype, *zero_shape)])
        return (tensor - zero[0], values - zero[1]) if zero else (tensor, values)

    def matmul(self):
        rows, terms, columns = (self.chance.choice(sizes) for sizes in ([8, 13], [3, 8, 21], [9, 16, 70]))
        batch = self.chance.choice([(), (2,)])
        a, left = self.centred((*batch, rows, terms), (rows, 1))
        b, right = self.centred((*batch[: self.chance.randint(0, 1)], terms, columns), (columns,))
        return a @ b, left @ right

    def convolution(self):
        groups, channels, filters, taps = (self.chance.choice(n) for n in ([1, 2], [2, 3, 8], [8, 20], [1, 3]))
        stride, dilation, before, after = (self.chance.choice(n) for n in ([1, 2], [1, 2], [0, 1], [0, 2]))
        x, image = self.centred((2, groups * channels, 9, 7), ())
        w, weight = self.centred((groups * filters, channels, taps, taps), (groups * filters, 1, 1, 1))
        image = np.pad(image, [(0, 0), (0, 0), (before, after), (before, after)])
        windows = np.lib.stride_tricks.sliding_window_view(image, [(taps - 1) * dilation + 1] * 2, (2, 3))
        windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
        windows, weight = np.stack(np.split(windows, groups, 1)), np.stack(np.split(weight, groups))
        exact = np.concatenate(np.einsum("gncyxij,gfcij->gnfyx", windows, weight), 1)
        return x.conv2d(w, None, groups, stride, dilation, [(before, after)] * 2), exact


def uses_dots(calls):
    return any("tensorize" in show_opts(call.kernel.opts) for call in calls)


def realized(tensor):
    """Its values, and whether a dot product computed them."""
    with capture() as report:
        values = tensor.numpy()
    return values, uses_dots(launch.call for launch in report.kernels)


@needs_dots
@pytest.mark.parametrize("work", [Operands.matmul, Operands.convolution])
@pytest.mark.parametrize("seed", seeds(8))
def test_integer_products_are_exact_on_this_cpu(work, seed):
    tensor, exact = work(Operands(seed))
    found, is_tensorized = realized(tensor)
    np.testing.assert_array_equal(found, exact)
    assert is_tensorized


class Avx2(CpuDevice):
    """This CPU, without any later instructions that it has."""

    target = TARGETS["avx2"]


@pytest.fixture
def on_avx2(monkeypatch):
    if "+avx2" not in host_target().features:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setitem(KINDS, "AVX", Kind(f"{__name__}:Avx2"))
    with Context(DEV="AVX"):
        yield


def through_winograd(x, w, padding, centre=lambda x, w: (x, w)):
    """The convolution of two arrays of bytes under jit, and whether it took Winograd's form."""
    weight = Tensor(w)

    @jit
    def convolve(image):
        image, filters = centre(image.int(), weight.int())
        return image.conv2d(filters, padding=padding)

    with capture() as report:
        found = convolve(Tensor(x)).numpy()
    return found, any("transformed" in launch.formula for launch in report.kernels)


@pytest.mark.usefixtures("on_avx2")
@pytest.mark.parametrize("seed", seeds(6))
def test_winograds_form_is_exact_for_integers(seed, monkeypatch):
    monkeypatch.setattr(quantized, "integer_tiles_pay", lambda *_: True)
    operands = Operands(seed)
    choose = operands.chance.choice
    kinds = [choose([np.int8, np.uint8]) for _ in "xw"]
    n, channels, filters, height, width = map(choose, ([1, 3], [16, 48], [64, 128], [3, 8, 13], [4, 7]))
    x, w = operands.bytes(kinds[0], n, channels, height, width)[1], operands.bytes(kinds[1], filters, channels, 3, 3)[1]
    zero, exact_zeros = choose([0, 3, 127]), operands.bytes(kinds[1], filters, 1, 1, 1)[1]
    padding = [(choose([0, 1, 2]), choose([0, 1, 3])) for _ in "yx"]
    x, w = x.astype(kinds[0]), w.astype(kinds[1])
    zeros = Tensor(exact_zeros.astype(kinds[1]))
    found, is_winograd = through_winograd(x, w, padding, lambda x, w: (x - zero, w - zeros.int()))
    image = np.pad(x.astype(np.int64) - zero, [(0, 0), (0, 0), *padding])
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))
    np.testing.assert_array_equal(found, np.einsum("ncyxij,fcij->nfyx", windows, w - exact_zeros, optimize=True))
    assert is_winograd


@pytest.mark.usefixtures("on_avx2")
@pytest.mark.parametrize(("channels", "is_expected"), [(912, True), (928, False)])
def test_winograds_form_is_left_where_four_times_a_sum_could_overflow(channels, is_expected):
    x, w = np.full((1, channels, 14, 14), 255, np.uint8), np.full((64, channels, 3, 3), 255, np.uint8)
    found, is_winograd = through_winograd(x, w, 0)
    np.testing.assert_array_equal(found, np.full((1, 64, 12, 12), 9 * channels * 255**2))
    assert is_winograd == is_expected
    with Context(WINOGRAD=0):
        assert not through_winograd(x, w, 0)[1]


@pytest.mark.usefixtures("on_avx2")
def test_winograds_integers_take_images_whose_sizes_vary():
    x, w = (Operands(0).bytes(np.int8, *shape)[1] for shape in ((4, 128, 21, 20), (128, 128, 3, 3)))
    images, weight = Tensor(x.astype(np.int8)), Tensor(w.astype(np.int8))
    convolve = jit(lambda n, height: images[:n, :, :height].int().conv2d(weight.int()).sum((0, 2)))
    for n, height in ((1, 5), (3, 8)):
        with capture() as report:
            found = convolve(Variable("n", 1, 4).bind(n), Variable("height", 3, 21).bind(height)).numpy()
        windows = np.lib.stride_tricks.sliding_window_view(x[:n, :, :height], (3, 3), (2, 3))
        np.testing.assert_array_equal(found, np.einsum("ncyxij,fcij->fx", windows, w, optimize=True))
        assert any("transformed" in launch.formula for launch in report.kernels)


class Interpreted(Elsewhere):
    """Stands in for a CPU that is not here, by running each kernel, with its opts, in the interpreter."""

    name, target = "INTERPRETED", None

    def execute(self, kernel, arrays, scalars):
        typed = [memory.view(array.dtype.numpy) for memory, array in zip(arrays, kernel.loops.arrays, strict=False)]
        count = len(kernel.formula.inputs)
        for memory, result in zip(typed[count:], run_kernel(kernel.optimised, typed[:count], {}), strict=False):
            memory[:] = result.reshape(-1)


@pytest.mark.parametrize("work", [Operands.matmul, Operands.convolution])
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize(
    ("machine", "name"),
    [(Interpreted, "avxvnni"), (Interpreted, "avx512vnni"), pytest.param(Arm, "neondot", marks=ON_ARM)],
)
def test_integer_products_are_exact_on_other_cpus(machine, name, work, seed, tmp_path, monkeypatch):
    kernels, execute, target = [], machine.execute, TARGETS[name]
    monkeypatch.setitem(KINDS, machine.name, Kind(f"{machine.__module__}:{machine.__name__}"))
    monkeypatch.setattr(machine, "folder", tmp_path)
    monkeypatch.setattr(machine, "target", target)
    monkeypatch.setattr(machine, "execute", lambda *given: kernels.append(given[1]) or execute(*given))
    with Context(DEV=machine.name):
        tensor, exact = work(Operands(f"{name} {seed}"))
        np.testing.assert_array_equal(tensor.numpy(), exact)
    assert any(target.dots[0].name in assembly(kernel.source.text, target) for kernel in kernels[::-1])


@needs_dots
@pytest.mark.parametrize(("scale_shape", "is_rewritten"), [((), True), ((24,), True), ((20, 1), False)])
def test_scales_are_applied_to_the_sums_unless_they_differ_between_terms(scale_shape, is_rewritten):
    operands = Operands(0)
    (a, left), (b, right) = operands.centred((9, 20), ()), operands.centred((20, 24), (24,))
    rows, scales = (operands.numbers.random(shape, np.float32) for shape in ((9, 1), scale_shape))
    found, is_tensorized = realized((a.float() * Tensor(rows)) @ (b.float() * Tensor(scales)))
    left, right = left * rows.astype(np.float64), right * np.float64(scales)
    assert (np.abs(found - left @ right) <= 1e-6 * (np.abs(left) @ np.abs(right))).all()
    assert is_tensorized == is_rewritten


@pytest.mark.parametrize("zero", [200, np.uint8(200)])
def test_a_zero_point_that_the_bytes_cannot_hold_is_no_padding(zero, monkeypatch):
    monkeypatch.setitem(KINDS, Interpreted.name, Kind(f"{__name__}:Interpreted"))
    monkeypatch.setattr(Interpreted, "target", TARGETS["neondot"])
    with Context(DEV=Interpreted.name):
        image, weight = (Tensor(np.ones(shape, np.int8)).int() for shape in ((1, 4, 3, 3), (4, 4, 3, 3)))
        centred = image - (zero if type(zero) is int else Tensor(np.array([zero])).int())
        assert centred.conv2d(weight, padding=1).numpy()[0, 0, 0].tolist() == [-199 * 4 * n for n in (4, 6, 4)]


def test_a_few_rows_of_a_variable_count_still_make_several_tasks():
    a, b = (Tensor(np.ones(shape, np.int8)) for shape in ((4096, 256), (256, 256)))
    product = a[: Variable("rows", 1, 4096).bind(5)].matmul(b, "int32")
    call = compile_graph(Tensor.schedule(product).graph, TARGETS["avx2"], Options()).calls[-1]
    tasks = call.kernel.optimised.stages[-1].axes_in[Mode.CORES]
    assert any(isinstance(axis.extent, int) and axis.extent >= 4 for axis in tasks)


@pytest.mark.parametrize("rows", [1, 16])
def test_an_operand_that_many_products_share_is_not_stored_wide(rows):
    left, right = ([Tensor(np.ones(shape, np.int8)).realize() for _ in range(20)] for shape in ((rows, 64), (64, 64)))
    products = [a.matmul(right[0], "int32") for a in left] + [left[0].matmul(b, "int32") for b in right[1:]]
    graph = Tensor.schedule(*products).graph
    schedule = compile_graph(replace(graph, weights=frozenset(range(graph.inputs))), TARGETS["avx2"], Options())
    assert all(uses_dots([call]) for call in schedule.calls)
    assert max(array.dtype.itemsize for call in schedule.prologue for array in call.formula.outputs) == 2


@pytest.mark.parametrize("name", ["avx2", "avxvnni", "avx512", "avx512vnni", "neondot"])
def test_a_tiles_loop_neither_spills_nor_shuffles(name):
    a, b, target = Tensor(np.ones((66, 384), np.uint8)), Tensor(np.ones((384, 128), np.int8)), TARGETS[name]
    call = compile_graph(Tensor.schedule(a.matmul(b, "int32")).graph, target, Options()).calls[-1]
    blocks = re.split(r"\n\.LBB|\n\t(?:j\w+|b\.\w+)\t", assembly(call.kernel.source.text, target))
    loop = max(blocks, key=lambda block: block.count(target.dots[0].name))
    assert loop.count(target.dots[0].name) == target.registers * 3 // 4
    assert not re.search(r"%rsp|\[sp|shuf|perm|uzp|shll", loop)


def test_a_sum_of_floats_does_not_wrap_around():
    a, b = (Tensor(np.full(shape, 255, np.uint8)).float() for shape in ((8, 40000), (40000, 8)))
    np.testing.assert_allclose((a @ b).numpy(), 40000 * 255**2, 1e-5)


@needs_dots
def test_a_result_that_is_cut_into_heads_keeps_its_dot_products():
    operands = Operands(1)
    (a, left), (b, right) = operands.bytes(np.uint8, 8, 12), operands.bytes(np.int8, 12, 60)
    found, is_tensorized = realized((a @ b).reshape(8, 10, 6).permute(1, 2, 0))
    np.testing.assert_array_equal(found, (left @ right).reshape(8, 10, 6).transpose(1, 2, 0))
    assert is_tensorized


@needs_dots
def test_a_weight_is_packed_once_for_any_number_of_rows_and_again_after_a_write():
    numbers = np.random.default_rng(0)
    x, weight = numbers.integers(0, 256, (11, 40), np.uint8), numbers.integers(-128, 128, (40, 50), np.int8)
    held, given = Tensor(weight), Tensor(x)
    layer = jit(lambda rows: given[:rows].matmul(held, "int32").sum(0))
    for rows in (11, 1, 6):
        with capture() as report:
            found = layer(Variable("rows", 1, 11).bind(rows)).numpy()
        np.testing.assert_array_equal(found, (x[:rows].astype(int) @ held.numpy()).sum(0))
        assert uses_dots(launch.call for launch in report.kernels)
        held[3] = 7
