import pytest

from nbgrad.compile.ir.dtype import FLOAT32
from nbgrad.compile.ir.node import Axis, Node, Scalar
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import NO_RULES, RewriteLoop, Rewriter, Rules, Substitution
from nbgrad.compile.rules.algebra import simplify

x, y = (Node(Op.VARIABLE, FLOAT32, (), Scalar(name)) for name in "xy")


def test_rules_that_undo_each_other_are_named():
    rules = Rules()

    @rules.rule(Op.SUB)
    def add_the_negation(node):
        return node.inputs[0] + -node.inputs[1]

    @rules.rule(Op.ADD)
    def subtract_instead(node):
        return node.inputs[0] - node.inputs[1].inputs[0]

    @rules.rule(Op.DIV)
    def innocent(node):
        return node.inputs[0] - node.inputs[1]

    with pytest.raises(RewriteLoop, match=r"without end: add_the_negation, subtract_instead$"):
        Rewriter(rules)(x / y)


def test_a_rule_that_grows_its_result_for_ever_is_named():
    rules = Rules()

    @rules.rule(Op.ABS)
    def negate_inside(node):
        return (-node.inputs[0]).apply(Op.ABS)

    with pytest.raises(RewriteLoop, match="negate_inside"):
        Rewriter(rules)(x.apply(Op.ABS))


def test_a_rule_that_applies_once_may_wrap_its_own_operation():
    rules = Rules(once=True)
    rules.rule(Op.ABS)(lambda node: -node)
    assert repr(Rewriter(rules)(x.apply(Op.ABS).apply(Op.ABS))) == "-abs(-abs(x))"


def test_replacements_are_made_all_at_once():
    assert Rewriter(NO_RULES, {x: y, y: x})(x - y) is y - x


def test_depth_needs_no_recursion():
    node = x
    for _ in range(20_000):
        node = node * 1
    assert Rewriter(simplify)(node) is x


def test_substitution_tidies_what_it_changes():
    whole, outer, inner = Axis("i", 12), Axis("i0", 3), Axis("i1", 4)
    substitute = Substitution({whole: outer.node * 4 + inner.node}, simplify)
    assert [repr(substitute(node)) for node in (whole.node // 4, whole.node % 4)] == ["i0", "i1"]
