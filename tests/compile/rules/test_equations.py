"""One line for each rule that simplifies: what it is given, and what it makes of that."""

import math

import pytest

from nbgrad.compile.ir.combiner import ARGMAX, MAXIMUM
from nbgrad.compile.ir.dtype import BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT8, INT32
from nbgrad.compile.ir.graph import Allowed, Composite
from nbgrad.compile.ir.kernel import Array, Memory
from nbgrad.compile.ir.log import logging_rewrites
from nbgrad.compile.ir.node import TRUE, Axis, Node, Scalar, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter
from nbgrad.compile.rules.algebra import fma_formation, simplify
from nbgrad.compile.rules.elements import element, elements
from nbgrad.compile.rules.numerics import numeric_passes
from nbgrad.compile.rules.tensors import tensors
from nbgrad.compile.target import TARGETS
from tests.compile import graphs as g


def variable(name, dtype, low=0, high=0):
    return Node(Op.VARIABLE, dtype, (), Scalar(name, low, high))


def tensor(name, *shape, dtype=FLOAT32):
    return Node(Op.INPUT, dtype, (), Array(name, dtype, shape, Memory.INPUT), shape)


i, j, k, n = Axis("i", 100).node, Axis("j", 4).node, Axis("k", 2).node, variable("n", INDEX, 4, 64)
x, y, z = (variable(name, FLOAT32) for name in "xyz")
p, q, m = variable("p", BOOL), variable("q", BOOL), variable("m", INT32)
a, b, empty = tensor("a", 4, 6), tensor("b", 4, 2), tensor("empty", 0, 6)

SIMPLIFY = [
    ("fold_constants", constant(2, FLOAT32).apply(Op.EXP2) + 1, "5.0"),
    ("drop_times_one", 1 * x / 1, "x"),
    ("drop_plus_zero", x - 0.0 + -0.0, "x"),
    ("multiply_by_exact_reciprocal", x / 8, "x * 0.125"),
    ("drop_double_negation", (-x).apply(Op.NEG), "x"),
    ("choose_known_branch", TRUE.where(p.where(x, x), y), "x"),
    ("keep_variable_scalar", x * constant(1, FLOAT32, (4,)), "x"),
    ("simplify_logic", (p & True) | False, "p"),
    ("negate_comparison", ~(i < 7), "7 <= i"),
    ("drop_needless_cast", x.cast(FLOAT64).cast(FLOAT32), "x"),
    ("only_possible_value", Axis("one", 1).node + j // 4, "0"),
    ("collect_terms", (i + 1) * 3 - j - i + 2, "i * 2 - j + 5"),
    ("join_quotient_and_remainder", i // 7 * 7 + i % 7, "i"),
    ("drop_small_remainder", (i * 4 + j) // 4, "i"),
    ("keep_small_remainder", (i * 4 + j) % 4, "j"),
    ("divide_multiples", (j * 6 + i) // 3, "j * 2 + i // 3"),
    ("divide_multiples", (n - 8) // 8 + 1, "n // 8"),
    ("drop_multiples", (j * 6 + i) % 3, "i % 3"),
    ("cancel_in_quotient", (i * 4 + j) // 12, "i // 3"),
    ("cancel_in_remainder", (i * 4 + j) % 12, "i % 3 * 4 + j"),
    ("divide_before_remainder", i % 12 // 4, "i // 4 % 3"),
    ("merge_divisions", i // 2 // 3, "i // 6"),
    ("merge_remainders", (i % 12 + k) % 3 - (i + k) % 3, "0"),
    ("divide_by_variable", (i * n + j) // n, "i"),
    ("decide_extreme", j.apply(Op.MIN, n), "j"),
    ("decide_comparison", j < n, "True"),
    ("decide_equality", j.apply(Op.EQ, 4), "False"),
    ("compare_without_dividing", i // 8 < 3, "i < 24"),
    ("compare_multiples", i * 4 + j < 20, "i < 5"),
    ("normalise_comparison", i + 3 <= 10, "i < 8"),
    ("drop_index_round_trip", i.cast(INT8).cast(INDEX), "i"),
    ("compute_on_indices", i.cast(INT32) * 2 + 1, "int32(i * 2 + 1)"),
]
TWICE = Composite("twice", (), Node(Op.INPUT, FLOAT32, (), 0, (4, 6)) * 2)
TENSORS = [
    ("expand_composite", Node(Op.COMPOSITE, FLOAT32, (a,), TWICE, (4, 6)), "a * 2.0"),
    (
        "recognise_contraction",
        g.reduce(g.expand(a, 3, 4, 6) * g.expand(tensor("c", 3, 1, 6), 3, 4, 6), 2),
        "sum(expand(a, (3, 4, 6)) * expand(c, (3, 4, 6)), axis=2)",
    ),
    ("nothing_to_compute", empty + 1, "0.0"),
    ("move_constant", g.permute(constant(2, FLOAT32, (4, 6)), 1, 0), "2.0"),
    ("merge_reshapes", g.reshape(g.reshape(a, 24), 2, 12), "reshape(a, (2, 12))"),
    ("merge_permutes", g.permute(g.permute(a, 1, 0), 1, 0), "a"),
    ("permute_only_ones", g.permute(tensor("a", 1, 6), 1, 0), "reshape(a, (6, 1))"),
    ("expand_nothing", g.expand(a, 1, 4, 6), "reshape(a, (1, 4, 6))"),
    ("take_everything", g.sliced(a, (0, 0), (1, 1), (4, 6)), "a"),
    (
        "merge_slices",
        g.sliced(g.sliced(a, (1, 5), (1, -2), (3, 3)), (1, 1), (1, 1), (2, 2)),
        "slice(a, starts=(2, 3), steps=(1, -2))",
    ),
    ("write_nothing", g.update(a, empty, (0, 0), (1, 1)), "a"),
    ("pad_nothing", g.pad(a, (0, 0), (0, 0)), "a"),
    ("drop_empty_parts", g.concatenate(0, empty, a), "a"),
    ("reduce_at_most_one", g.reduce(empty, 0, by=MAXIMUM), "-inf"),
    ("pass_fused_value", Node(Op.FUSE, FLOAT32, (a,), None, a.shape), "a"),
    ("pass_checked_value", Node(Op.CHECK, INT32, (tensor("c", 3, dtype=INT32),), Allowed(0, 4), (3,)), "c"),
]
ELEMENTS = [
    ("element_of_elementwise", element(-a, (j, k)), "-a[j, k]"),
    ("element_of_input", element(tensor("a", 1, 6), (j, k)), "a[0, k]"),
    ("element_of_constant", element(constant(2, FLOAT32, (4,)), (j,)), "2.0"),
    ("element_of_iota", element(g.iota(4), (j,)), "int32(j)"),
    ("element_of_contiguous", element(g.contiguous(a), (j, k)), "a[j, k]"),
    ("element_of_permute", element(g.permute(a, 1, 0), (k, j)), "a[j, k]"),
    ("element_of_expand", element(g.expand(tensor("a", 4, 1), 100, 4, 2), (i, j, k)), "a[j, 0]"),
    ("element_of_reshape", element(g.reshape(tensor("a", 10, 10), 100), (i,)), "a[i // 10, i % 10]"),
    ("element_of_slice", element(g.sliced(a, (3, 1), (-1, 2), (4, 2)), (j, k)), "a[3 - j, k * 2 + 1]"),
    ("element_of_window", element(g.window(tensor("a", 12), 0, 2, 3, 2), (j, k)), "a[j * 3 + k * 2]"),
    ("element_of_pad", element(g.pad(tensor("a", 97), (1, 2)), (i,)), "where((1 <= i) & (i < 98), a[i - 1], 0.0)"),
    (
        "element_of_concatenate",
        element(g.concatenate(0, b, b), (j * 2, k)),
        "where(j < 2, b[j * 2, k], b[j * 2 - 4, k])",
    ),
    (
        "element_of_gather",
        element(g.gather(a, tensor("c", 4, dtype=INT32)), (j, k)),
        "a[max(min(index(c[j]), 3), 0), k]",
    ),
    ("element_of_reduce", element(g.reduce(a, 1), (j,)), "sum(k, a[j, k])"),
    ("element_of_reduce", element(g.reduce(a, 1, by=ARGMAX), (j,)), "argmax(k, a[j, k], int32(k))[1]"),
]
_, ARITHMETIC, GUARDS, FUNCTIONS, _ = numeric_passes(TARGETS["avx2"])
LOWERING = [
    (fma_formation, "fuse_multiply_add", z + x * y, "fma(x, y, z)"),
    (ARITHMETIC, "add_booleans", p + q, "p | q"),
    (ARITHMETIC, "order_booleans", p < q, "~p & q"),
    (ARITHMETIC, "divide_by_power_of_two", m // 8 + m % 8, "(m >> 3) + (m & 7)"),
    (ARITHMETIC, "floor_integer_quotient", m // 3, "trunc_div(m, 3) - int32(rem(m, 3) < 0)"),
    (ARITHMETIC, "square_and_multiply", m.apply(Op.POW, 5), "m * (m * m * (m * m))"),
    (ARITHMETIC, "extreme_with_constant", x.apply(Op.MAX, 0), "where(x < 0.0, 0.0, x)"),
    (GUARDS, "guard_division", m.apply(Op.TRUNC_DIV, -1), "-m"),
    (GUARDS, "guard_shift", m >> 40, "m >> 31"),
    (FUNCTIONS, "multiply_out_power", x.apply(Op.POW, 3), "x * x * x"),
]
TABLES = [(simplify, SIMPLIFY), (tensors, TENSORS), (elements, ELEMENTS)]
LINES = [(rules, *line) for rules, lines in TABLES for line in lines] + LOWERING


@pytest.mark.parametrize(("rules", "name", "given", "goal"), LINES, ids=[line[1] for line in LINES])
def test_rule(rules, name, given, goal):
    with logging_rewrites() as trace:
        assert repr(Rewriter(rules)(given)) == goal
    assert name in {step.rule for step in trace.steps}


def test_every_rule_that_simplifies_has_a_line():
    assert {name for rules, _ in TABLES for name in rules.equations} <= {line[1] for line in LINES}


def test_every_rule_states_its_equation():
    for rules in (tensors, elements, fma_formation, *numeric_passes(TARGETS["avx2"])):
        assert [name for name, equation in rules.equations.items() if "→" not in equation] == []


@pytest.mark.parametrize(
    "node",
    [
        *(
            x * 0,
            x + 0.0,
            x - x,
            x / x,
            x / 3,
            x - -0.0,
            0 - x,
            ~(x < y),
            x.apply(Op.EQ, x),
            x.apply(Op.MAX, -math.inf),
        ),
        *(x.cast(FLOAT16).cast(FLOAT32), m.cast(FLOAT32).cast(INT32), m.cast(INT8).cast(INT32), x * y - z),
        *((i * 2).cast(INT8).cast(INDEX), i.cast(INT8) * 2),
    ],
    ids=repr,
)
def test_no_rule_loses_a_nan_a_sign_a_rounding_or_a_wrap(node):
    assert Rewriter(simplify + fma_formation)(node) is node
