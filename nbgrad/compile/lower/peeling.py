"""Loop peeling (index-set splitting): takes the tests that splits leave behind out of the inner loops.

When a split does not divide its axis, the last tile is partial, and every iteration tests for that *tail*. A serial
loop can simply end early. A vector or unrolled loop cannot, so whole tiles get a copy of the code without the test:

    for i0 in range(3):                     for i0 in range(2):
        for i1 in vector(4):                    for i1 in vector(4):
            if i0 * 4 + i1 < 10:       →            f(i0 * 4 + i1)
                f(i0 * 4 + i1)              for i1 in vector(4):
                                                if i1 < 2:
                                                    f(8 + i1)

A test's *slack* is an index that is ≥ 0 exactly where the test holds: see `ir.linear.margin`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.indices import known_choice, simplify_index
from nbgrad.compile.ir.kernel import Array, Mode, Transform, loads_in
from nbgrad.compile.ir.linear import LinearForm, is_index_comparison, is_nonnegative, margin
from nbgrad.compile.ir.loops import (
    Body,
    For,
    If,
    Section,
    Statement,
    inside,
    loops_in,
    map_expressions,
    statements_in,
    with_inner,
    writes_in,
)
from nbgrad.compile.ir.node import TRUE, Axis, Node, all_of, conjuncts
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules, Substitution
from nbgrad.compile.rules.algebra import simplify

#: Each peeled test doubles the code inside it, so only this many nest. Any others stay as they are.
MOST_PEELED = 3


def resolve_tails(body: Body, peels: int = MOST_PEELED) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For):
            result += _loop(statement, peels)
        elif isinstance(statement, Section):
            result.append(Section(statement.title, _section(statement.body, peels)))
        else:
            result.append(with_inner(statement, lambda inner: resolve_tails(inner, peels)))
    return tuple(result)


def _loop(loop: For, peels: int) -> Body:
    while loop.mode is Mode.SERIAL and (shorter := shortened(loop)):
        loop = shorter
    trips = simplify_index(loop.stop - loop.start)
    if trips.bounds.high <= 0:
        return ()
    if trips.equals(1) and loop.mode is not Mode.THREADS:  # such a loop also says that every thread runs its body
        return resolve_tails(map_expressions(loop.body, Substitution({loop.axis: loop.start}, simplify_masks)), peels)
    if loop.mode is Mode.SERIAL and peels:
        for test in _peelable(loop.body):
            whole = _at_worst(test, loop.body)
            if whole is not None and (cut := _iterations_while(whole, loop.axis)) is not None:
                cut = simplify_index(cut.apply(Op.MAX, loop.start).apply(Op.MIN, loop.stop))
                facts = [whole, margin(loop.axis.node < cut)] if cut.is_constant else [whole]
                main = replace(loop, stop=cut, body=_settled(map_expressions(loop.body, assuming(facts)), [test]))
                tail = replace(loop, start=cut, body=_settled(loop.body, [test]))
                return resolve_tails((main, tail), peels - 1)
    return (replace(loop, body=resolve_tails(loop.body, peels)),)


def shortened(loop: For) -> For | None:
    """for i in range(n): if i < m: …  →  for i in range(min(n, m)): …, for any test that wraps the whole body."""
    wrappers: list[If] = []
    body = loop.body
    while len(body) == 1 and isinstance(test := body[0], If) and not test.otherwise:
        body = test.body
        if is_index_comparison(test.condition):
            slack = margin(test.condition)
            if (stop := _iterations_while(slack, loop.axis)) is not None:
                return replace(loop, stop=simplify_index(loop.stop.apply(Op.MIN, stop)), body=inside(wrappers, body))
            if (start := _iterations_while(slack.scaled(-1).shifted(-1), loop.axis)) is not None:
                return replace(loop, start=simplify_index(loop.start.apply(Op.MAX, start)), body=inside(wrappers, body))
        wrappers.append(test)
    return None


def _iterations_while(slack: LinearForm, axis: Axis) -> Node | None:
    """The n for which slack ≥ 0 exactly when axis < n, if slack falls steadily along the axis."""
    stride = slack.stride(axis)
    if stride is None or stride >= 0:
        return None
    return simplify_index(slack.without(axis.node).node // -stride + 1)


def _section(body: Body, peels: int) -> Body:
    """Loop unswitching: test once, at the top of a section, whether all of its tiles are whole."""
    tests = _peelable(body)
    if not any(isinstance(statement, Section) for statement in statements_in(body)):
        tests += _masks(body)
    found = {test: whole for test in tests if (whole := _at_worst(test, body)) is not None and whole.bounds.high >= 0}
    if not found or not peels:
        return resolve_tails(body, peels)
    fast = resolve_tails(_settled(map_expressions(body, assuming(list(found.values()))), list(found)), peels - 1)
    condition = all_of(dict.fromkeys(simplify_index(whole.node >= 0) for whole in found.values()))
    return fast if condition is TRUE else (If(condition, fast, resolve_tails(_settled(body, list(found)), peels - 1)),)


def _own_statements(body: Body) -> list[Statement]:
    """Statements at any depth, but for those of inner sections, which do their own peeling."""
    found: list[Statement] = []
    for statement in body:
        found.append(statement)
        if isinstance(statement, For | If):
            found += _own_statements(statement.body)
    return found


def _peelable(body: Body) -> list[Node]:
    tests = (statement.condition for statement in _own_statements(body) if isinstance(statement, If) and statement.peel)
    return [test for test in dict.fromkeys(tests) if is_index_comparison(test)]


def _masks(body: Body) -> list[Node]:
    loads = loads_in(tuple(node for write in writes_in(body) for node in write.expressions))
    masks = [mask for load in loads for mask in load.inputs[len(load.argument(Array).shape) :]]
    return [test for mask in masks for test in conjuncts(mask) if is_index_comparison(test)]


def _at_worst(test: Node, body: Body) -> LinearForm | None:
    """A test's least margin over the axes of the tile in `body`, if it depends on no other loop there.

    A tile's loops are vectors, unrolled or threads. Its epilogue may go over the same axes in serial loops.
    """
    loops, slack = [loop for loop in loops_in(body) if loop.axis in test.axes], margin(test)
    tile = {loop.axis for loop in loops if loop.mode in (Mode.VECTOR, Mode.UNROLLED, Mode.THREADS)}
    if not tile or any(loop.axis not in tile for loop in loops):
        return None
    for axis in tile:
        if (stride := slack.stride(axis)) is None:
            return None
        slack = slack.without(axis.node).shifted(min(stride, 0) * (axis.limit - 1))
    return slack


def _settled(body: Body, tests: list[Node]) -> Body:
    """Statements in which these tests are not to be peeled again."""
    marked = (
        replace(statement, peel=False) if isinstance(statement, If) and statement.condition in tests else statement
        for statement in body
    )
    return tuple(with_inner(statement, lambda inner: _settled(inner, tests)) for statement in marked)


masks = Rules()


@masks.rule(Op.LOAD)
def drop_true_mask(load: Node) -> Node | None:
    """a[i if true] → a[i]"""
    array = load.argument(Array)
    return array.load(*load.inputs[:-1]) if load.inputs[len(array.shape) :] == (TRUE,) else None


simplify_masks = simplify + masks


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
        return known_choice(node, facts) if node.dtype is INDEX else None

    return Rewriter(rules + simplify_masks)
