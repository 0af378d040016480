import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from nbgrad import GlobalCounters
from nbgrad.compile import pipeline
from nbgrad.compile.ir.combiner import SUM
from nbgrad.compile.ir.dtype import FLOAT16, FLOAT32, FLOAT64, INT32
from nbgrad.compile.ir.graph import Allowed
from nbgrad.compile.ir.log import logging_rewrites
from nbgrad.compile.ir.loops import For, with_inner
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.report.kernel_check import check_launch
from tests.compile import graphs as g
from tests.compile.kernels import KINDS, case_of
from tests.compile.random_graphs import random_case
from tests.compile.running import compiled, filled, seeds, with_last_kernel


def checks_of(case, program=None, only=None):
    program = program or compiled(case)
    inputs = filled(program, case)
    checks = check_launch(program.plan(frozenset(), frozenset(range(len(inputs)))), inputs, case.scalars, only)
    for buffer, values in zip(inputs, case.inputs, strict=False):
        assert buffer.read(values.dtype, values.shape).tobytes() == values.tobytes(), "a donated input was overwritten"
    return checks


def with_source_edit(case, old, new):
    """A program whose one kernel is rendered wrongly."""
    program = compiled(case, optimise=False)
    (call,) = program.schedule.calls
    assert old in call.kernel.source.text
    source = call.kernel.source._replace(text=call.kernel.source.text.replace(old, new))
    return with_last_kernel(program, replace(call.kernel, source=source))


@pytest.mark.parametrize("name", KINDS)
def test_right_kernels_pass_on_every_element(name):
    launches = GlobalCounters.kernel_count
    checks = checks_of(case_of(name, (7, 17, 5)))
    assert checks and GlobalCounters.kernel_count == launches
    for check in checks:
        assert check.passed and check.compared == check.elements > 0 and check.error <= check.tolerance < 0.01
        assert str(check).startswith("agrees with the interpreter")


@pytest.mark.parametrize("seed", seeds(30))
def test_random_programs_raise_no_false_alarm(seed):
    for check in checks_of(random_case(seed)):
        assert check.passed and check.compared == check.elements, check


def test_only_the_kernels_that_are_asked_for_are_compared():
    case = case_of("softmax", (3, 5, 7))
    program = compiled(case, fuse=False)
    every, some = checks_of(case, program), checks_of(case, program, only={2})
    assert len(every) == len(some) > 3 and some[2] == every[2]
    assert [number for number, check in enumerate(some) if check.compared] == [2]


def test_a_wrong_instruction_is_blamed_on_the_source():
    case = g.Case()
    case.returning(case.given([[1, 2], [3, 4]], FLOAT32) + case.given([[0, 0], [5, 0]], FLOAT32))
    (check,) = checks_of(case, with_source_edit(case, "fadd", "fsub"))
    assert (check.passed, check.error, check.tolerance) == (False, 10, 0)
    assert str(check) == "WRONG: out[1, 0] is -2.0, and should be 8.0. It first goes wrong in the step source."


def test_a_wrong_pass_is_named(monkeypatch):
    def stop_early(body):
        shorter = (
            replace(one, stop=one.stop - 1) if isinstance(one, For) and one.axis.name == "k" else one for one in body
        )
        return tuple(with_inner(statement, stop_early) for statement in shorter)

    monkeypatch.setattr(pipeline, "hoist", stop_early)
    case = case_of("matmul", (3, 5, 7))
    with logging_rewrites():  # which keeps the broken kernel out of the caches
        program = compiled(case, optimise=False)
        (call,) = program.schedule.calls
    (check,) = checks_of(case, with_last_kernel(program, call.kernel))
    assert (check.passed, check.first_wrong) == (False, "hoisting")


def test_an_element_that_is_never_written_fails_even_if_it_should_be_zero():
    case = g.Case()
    case.returning(case.given(np.zeros(9), FLOAT32) * 2)
    assert not checks_of(case, with_source_edit(case, ".next, 9", ".next, 8"))[0].passed


def test_one_missing_term_in_4096_is_seen():
    case = g.Case()
    case.returning(g.matmul(case.input(8, 4096), case.input(4096, 8)))
    assert checks_of(case)[0].passed
    other = g.Case()
    program = compiled(case)
    other.returning(
        g.matmul(
            g.sliced(other.input(8, 4096), (0, 0), (1, 1), (8, 4095)),
            g.sliced(other.input(4096, 8), (0, 0), (1, 1), (4095, 8)),
        )
    )
    (short,) = compiled(other).schedule.calls
    assert not checks_of(case, with_last_kernel(program, short.kernel))[0].passed


def test_the_tolerance_grows_with_the_sum_and_shrinks_with_the_dtype():
    def tolerance(terms, dtype):
        case = g.Case()
        case.returning(g.reduce(case.input(50, terms, dtype=dtype) * 0.1, 1))
        (check,) = checks_of(case)
        assert check.passed
        return check.tolerance

    assert 0 < tolerance(1000, FLOAT64) < tolerance(30, FLOAT32) < tolerance(1000, FLOAT32) < tolerance(30, FLOAT16)


def test_a_comparison_too_close_to_call_is_no_failure():
    case = g.Case()
    x = case.input(5000).apply(Op.ABS)
    (check,) = checks_of(case.returning((x.apply(Op.LOG).apply(Op.EXP) < x).where(x, -x)))
    assert check.passed


def test_a_large_output_is_sampled_in_bounded_memory_and_the_same_way_each_time():
    case = g.Case()
    case.returning(g.matmul(case.input(600, 600), case.input(600, 600)))
    program = compiled(case)
    first = checks_of(case, program)
    tracemalloc.start()
    (check,) = checks_of(case, program)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (check,) == first and check.passed and 1000 < check.compared < check.elements == 600**2
    assert peak < 40e6


@pytest.mark.parametrize("build", [g.reduce, g.scan, lambda x, _: g.scatter(g.iota(3), x, x, by=SUM)])
def test_rows_longer_than_a_chunk(build):
    case = g.Case()
    assert all(
        check.passed and check.compared
        for check in checks_of(case.returning(build(case.input(150_001, dtype=INT32), 0)))
    )


def test_an_index_out_of_range_leaves_kernels_unchecked():
    case = g.Case()
    index = Node(Op.CHECK, INT32, (case.given([9], INT32),), Allowed(0, 4), (1,))
    (check,) = checks_of(case.returning(g.gather(case.input(4), index)))
    assert check.compared == 0 and str(check).startswith("not checked: an index is out of range")
