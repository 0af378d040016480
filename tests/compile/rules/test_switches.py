import pytest

from nbgrad.compile.ir.log import logging_rewrites
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.rules.switches import NeededRule, optional_rules
from nbgrad.compile.target import TARGETS, Options
from tests.compile import graphs as g
from tests.compile.kernels import case_of
from tests.compile.random_graphs import random_case
from tests.compile.running import Expected, compiled, run, seeds


def kernel_of(case, *without):
    return compile_graph(case.graph, TARGETS["avx2"], Options(without=frozenset(without))).calls[0].kernel


def test_a_rule_is_off_for_one_compilation_only():
    case = case_of("matmul", (9, 10, 11))
    sources = [kernel_of(case, *without).source.text for without in (["fuse_multiply_add"], [], ["fuse_multiply_add"])]
    assert ["fmuladd" in source for source in sources] == [False, True, False]


def test_switching_off_index_rules_leaves_the_divisions_of_a_reshape():
    case = g.Case()
    case.returning(g.reshape(g.reshape(case.input(6, 35) * 2, 210) + 1, 6, 35) * 3)
    assert "//" in str(kernel_of(case, "drop_small_remainder", "divide_multiples").formula)
    assert "//" not in str(kernel_of(case).formula)


def test_a_trace_shows_no_step_for_a_rule_that_is_off():
    case = case_of("matmul", (9, 10, 11))
    with logging_rewrites() as trace:
        kernel_of(case, "fuse_multiply_add")
        assert trace.steps and "fuse_multiply_add" not in {step.rule for step in trace.steps}
        kernel_of(case)
        assert "fuse_multiply_add" in {step.rule for step in trace.steps}


@pytest.mark.parametrize("name", ["expand_exp", "keep_load_inside", "guard_division", "pad_nothing", "no such rule"])
def test_a_rule_that_lowering_needs_stays_on(name):
    with pytest.raises(NeededRule, match=f"cannot switch off {name}: only rules that simplify"):
        kernel_of(case_of("softmax", (3, 5, 7)), name)


@pytest.mark.parametrize("seed", seeds(len(optional_rules())))
def test_programs_are_right_without_any_optional_rules(seed):
    case, names = random_case(seed), list(optional_rules())
    expected = Expected(case)
    for without in (names, names[seed % len(names) :][:1], names[seed % 3 :: 3]):
        expected.check(run(compiled(case, without=frozenset(without)), case), without[:3])
