"""Boundary handling: makes every load stay inside its array, unless bounds analysis proves that it already does.

Padding, and the tails of splits, ask for elements that do not exist, and never use the answer. Such a load must still
not crash, so it gets a clamped index, or a mask if it runs along a vector's lanes. For an `a` of 8 elements:

    for i in range(9):                          for i in range(9):
        out[i] = where(i < 8, a[i], 0)     →        out[i] = where(i < 8, a[min(i, 7)], 0)
"""

from __future__ import annotations

from dataclasses import replace

from nbgrad.compile.ir.indices import simplify_index
from nbgrad.compile.ir.kernel import Array, Mode
from nbgrad.compile.ir.linear import LinearForm, facts_in, is_nonnegative, linear_form
from nbgrad.compile.ir.loops import Body, For, If, Statement, Store, map_expressions, with_inner
from nbgrad.compile.ir.node import Axis, Node, all_of
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules
from nbgrad.compile.ir.size import index_of


def protect_loads(body: Body, facts: tuple[LinearForm, ...] = (), lane: Axis | None = None) -> Body:
    """`facts` are ≥ 0 here, by the tests around this body. `lane` is the vector loop around it, if there is one."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Store):
            result += map_expressions((statement,), Rewriter(_protection(facts, lane)))
        elif isinstance(statement, If):
            own = facts_in(statement.condition)
            is_implied = len(own) == 1 and is_nonnegative(own[0], facts)
            inner = protect_loads(statement.body, (*facts, *own), lane)
            condition = Rewriter(_protection(facts, lane))(statement.condition)
            result += inner if is_implied else (replace(statement, condition=condition, body=inner),)
        elif isinstance(statement, For) and statement.mode is Mode.VECTOR:
            result.append(replace(statement, body=protect_loads(statement.body, facts, statement.axis)))
        else:
            result.append(with_inner(statement, lambda inner: protect_loads(inner, facts, lane)))
    return tuple(result)


def _protection(facts: tuple[LinearForm, ...], lane: Axis | None) -> Rules:
    rules = Rules(once=True)

    @rules.rule(Op.LOAD)
    def keep_load_inside(load: Node) -> Node | None:
        """a[i] → a[clamp(i)], or a[i if 0 ≤ i < n] along a vector, unless i is known to be inside"""
        array = load.argument(Array)
        # A load may later be hoisted out of any loop that it does not depend on, and so out of that loop's guards.
        usable = [fact for fact in facts if all(term.axes <= load.axes for term in fact.terms)]
        index, tests = list(load.inputs), []
        for at, (position, size) in enumerate(zip(load.inputs, array.shape, strict=True)):
            if isinstance(size, int) and position.bounds.within(0, size):
                continue
            last = simplify_index(index_of(size) - 1)
            may_overrun = not is_nonnegative(linear_form(last - position), usable)
            if lane in position.axes:
                tests += [position <= last] if may_overrun else []
                tests += [] if is_nonnegative(linear_form(position), usable) else [position >= 0]
            else:
                clamped = position.apply(Op.MIN, last) if may_overrun else position
                index[at] = clamped if is_nonnegative(linear_form(clamped), usable) else clamped.apply(Op.MAX, 0)
        return array.load(*index, all_of(map(simplify_index, tests))) if tests else array.load(*index)

    return rules
