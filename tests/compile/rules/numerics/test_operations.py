import re

import numpy as np
import pytest

from nbgrad.compile.interpret.elementwise import convert
from nbgrad.compile.interpret.graph import run_graph
from nbgrad.compile.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FP8E4M3, FP8E5M2, INT32, TENSOR_DTYPES
from nbgrad.compile.ir.node import constant
from nbgrad.compile.ir.op import TRANSCENDENTAL, Op
from nbgrad.compile.render.machine import assembly
from nbgrad.compile.target import CPU_TARGETS
from tests.compile.graphs import Case
from tests.compile.machines import BASELINE, MACHINES, program_for, run_on
from tests.compile.random_graphs import arity, operations_on
from tests.compile.running import Expected

every_dtype = pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=lambda dtype: dtype.name)
WAYS = [("host", 1), ("host", 16), *(("baseline", 4),) * ("baseline" in MACHINES)]
every_way = pytest.mark.parametrize(("machine", "lanes"), WAYS)


def edges(dtype):
    """Values at which arithmetic or a cast traps, wraps, saturates or rounds a tie."""
    whole = [
        0,
        1,
        2,
        3,
        7,
        8,
        9,
        31,
        32,
        55,
        63,
        64,
        110,
        *(2**bits + by for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63) for by in (-1, 0, 1)),
    ]
    if not dtype.is_float:
        return np.unique(np.array([dtype.wrap(sign * number) for number in whole for sign in (1, -1)], dtype.numpy))
    fractions = [0.1, 0.5, 0.49999997, 1.5, 2.5, 448, 464, 465, 57344, 61440, 65519.9, 65520, 2.0**64, 3.4e38, 1e300]
    values = np.array(
        [*whole, *fractions, 2.0**-10, 2.0**-25, 1e-40, 5e-324, 2.0**23 - 0.5, 2.0**52 - 0.5, np.inf, np.nan], float
    )
    with np.errstate(all="ignore"):
        return convert(np.concatenate([values, -values]), dtype)


def operands(case, dtype):
    """Every pair of edges, and a third operand."""
    a, b = (grid.reshape(-1) for grid in np.meshgrid(edges(dtype), edges(dtype)))
    return [case.given(np.resize(values, max(len(a), 19)), dtype) for values in (a, b, np.roll(a, 5))]


def arithmetic(dtype, functions=True):
    case = Case()
    a, *others = operands(case, dtype)
    ops = [op for op in operations_on(dtype) if functions or op not in TRANSCENDENTAL or not dtype.is_float]
    return case.returning(*(a.apply(op, *others[: arity(op) - 1]) for op in ops), (a < others[0]).where(*others))


def casts(dtype):
    case = Case()
    x = case.given(np.resize(edges(dtype), max(len(edges(dtype)), 19)), dtype)
    alike = [other for other in TENSOR_DTYPES if other.itemsize == dtype.itemsize]
    return case.returning(*(x.cast(other) for other in TENSOR_DTYPES), *(x.bitcast(other) for other in alike))


def assert_identical(case, results):
    """To the bit, but for which NaN."""
    for node, found, wanted in zip(case.graph.results, results, run_graph(case.graph, case.inputs), strict=True):
        bits = f"u{found.itemsize}"
        same = (found.view(bits) == wanted.view(bits)) | ((found != found) & (wanted != wanted))
        if node.op in (Op.MAX, Op.MIN):  # of two zeros, either
            same |= found == wanted
        if node.op is not Op.FMA and not same.all():  # an FMA may round once or twice
            at = np.flatnonzero(~same)[0]
            pytest.fail(f"{node} of {[x[at] for x in case.inputs]} is {found[at]}, not {wanted[at]}")


@every_way
@every_dtype
def test_arithmetic_is_the_interpreters_to_the_bit(dtype, machine, lanes):
    case = arithmetic(dtype, functions=False)
    results = run_on(machine, case, lanes)
    assert_identical(case, results)
    Expected(case).check(results)


@every_way
@every_dtype
def test_casts_are_the_interpreters_to_the_bit(dtype, machine, lanes):
    assert_identical(case := casts(dtype), run_on(machine, case, lanes))


@every_dtype
def test_constant_operands_give_what_loaded_ones_do(dtype):
    case = Case()
    x = case.given(np.resize(edges(dtype), max(len(edges(dtype)), 19)), dtype)
    special = {Op.DIV, Op.FLOOR_DIV, Op.MOD, Op.TRUNC_DIV, Op.REM, Op.SHL, Op.SHR, Op.MAX, Op.ADD, Op.SUB, Op.MUL}
    ops = [op for op in operations_on(dtype) if op in special or (op is Op.POW and not dtype.is_float)]
    numbers = [constant(number, dtype) for number in (0, 1, -1, 4, -3, dtype.lowest, *[-0.0, np.nan] * dtype.is_float)]
    results = [x.apply(op, number) for op in ops for number in numbers]
    results += [number.apply(op, x) for op in ops if op is not Op.POW for number in numbers[:3] + numbers[5:]]
    case.returning(*dict.fromkeys(results))
    assert_identical(case, run_on("host", case, 1))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FP8E4M3, FP8E5M2, FLOAT32, FLOAT64], ids=lambda dtype: dtype.name)
def test_functions_agree_in_scalar_code(dtype):
    case = Case()
    x = case.given(edges(dtype), dtype)
    case.returning(*(x.apply(op, *[x] * (arity(op) - 1)) for op in operations_on(dtype) if op in TRANSCENDENTAL))
    Expected(case).check(run_on("host", case, 1))


@every_way
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FP8E4M3, FP8E5M2], ids=lambda dtype: dtype.name)
def test_every_narrow_float_widens_and_every_tie_rounds_to_even(dtype, machine, lanes):
    every = np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide / 2 + np.roll(wide, 1) / 2
        near = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    case = Case()
    case.returning(case.given(np.tile(every, 4), dtype).cast(FLOAT32), case.given(near, FLOAT32).cast(dtype))
    assert_identical(case, run_on(machine, case, lanes))


@pytest.mark.parametrize(
    ("given", "old", "new", "wanted"),
    [
        ([65519.9, 65520], FLOAT32, FLOAT16, [65504, np.inf]),
        ([60000], FLOAT32, BFLOAT16, [59904]),
        ([30000], FLOAT32, FP8E4M3, [448]),
        ([30000, 1e6], FLOAT32, FP8E5M2, [28672, np.inf]),
        ([np.nan, 1e20, -1e20, -2.9], FLOAT64, INT32, [0, 2**31 - 1, -(2**31), -2]),
        ([np.nan, -0.0, 0.1], FLOAT32, BOOL, [True, False, True]),
    ],
)
def test_what_casts_mean(given, old, new, wanted):
    case = Case()
    assert run_on("host", case.returning(case.given(given, old).cast(new)), 1)[0].tolist() == wanted


#: Every C library has these, and Python itself links them.
IN_EVERY_PROCESS = re.compile(r"(fmod|floor|ceil|trunc|rint)f?|mem(cpy|set|move)")


@pytest.mark.parametrize("target", [*CPU_TARGETS.values(), BASELINE], ids=lambda target: target.name)
@pytest.mark.parametrize("lanes", [1, 4])
def test_generated_code_calls_nothing_that_may_be_missing(target, lanes):
    # A narrow float's arithmetic is float32's between two casts, and a short integer's needs no more than a long one's.
    cases = [
        *map(casts, TENSOR_DTYPES),
        *(arithmetic(dtype) for dtype in TENSOR_DTYPES if dtype.itemsize == 8 or dtype is FLOAT32),
    ]
    sources = {call.kernel.source.text for case in cases for call in program_for(case, target, lanes).schedule.calls}
    code = "".join(assembly(source, target) for source in sources)
    called = set(
        re.findall(r"(?m)^\s+(?:callq?|jmpq?|bl?)\s+\*?([A-Za-z_]\w*)", code) + re.findall(r"(\w+)@GOTPCREL", code)
    )
    assert {"fmod", "fmodf"} <= called
    assert not {name for name in called if not IN_EVERY_PROCESS.fullmatch(name)}
