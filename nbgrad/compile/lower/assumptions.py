"""Simplifying under an assumption: inside `if i < 10`, the same test is true and `min(i, 9)` is `i`."""

from __future__ import annotations

from collections.abc import Sequence

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.kernel import Array, Transform
from nbgrad.compile.ir.linear import LinearForm, is_index_comparison, is_nonnegative, linear_form, margin
from nbgrad.compile.ir.node import TRUE, Node, conjuncts
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules
from nbgrad.compile.rules.algebra import simplify


def facts_in(condition: Node) -> list[LinearForm]:
    """Forms that are ≥ 0 wherever a condition holds."""
    return [margin(part) for part in conjuncts(condition) if is_index_comparison(part)]


masks = Rules()


@masks.rule(Op.LOAD)
def drop_true_mask(load: Node) -> Node | None:
    """a[i if true] → a[i]"""
    array = load.argument(Array)
    return array.load(*load.inputs[:-1]) if load.inputs[len(array.shape) :] == (TRUE,) else None


tidy = simplify + masks


def assuming(facts: Sequence[LinearForm]) -> Transform:
    """A rewrite that is valid wherever all of `facts` are ≥ 0."""
    rules = Rules()

    @rules.rule(Op.LT, Op.LE)
    def known_to_hold(node: Node) -> Node | None:
        """a < b → true, where the loops around it make sure of that"""
        return TRUE if is_index_comparison(node) and is_nonnegative(margin(node), facts) else None

    @rules.rule(Op.MIN, Op.MAX)
    def known_extreme(node: Node) -> Node | None:
        """min(a, b) → a and max(a, b) → b, where the loops around it make sure that a ≤ b"""
        for small, large in (node.inputs, node.inputs[::-1]) if node.dtype is INDEX else ():
            if is_nonnegative(linear_form(large).plus(linear_form(small), -1), facts):
                return small if node.op is Op.MIN else large
        return None

    return Rewriter(rules + tidy)
