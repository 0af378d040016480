"""Ways to build, search and rearrange hand-written loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from nbgrad.compile.ir.kernel import Array, Mode, Write, loads_in
from nbgrad.compile.ir.loops import (
    Allocate,
    Barrier,
    Body,
    For,
    If,
    Statement,
    Store,
    expressions_of,
    map_expressions,
    statements_in,
    with_inner,
)
from nbgrad.compile.ir.node import FALSE, TRUE, ZERO, Axis, Node, constant
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules, Substitution
from nbgrad.compile.ir.size import largest
from nbgrad.compile.rules.algebra import simplify

Index = tuple[Node, ...]
TASKS = (Mode.CORES, Mode.BLOCKS)


def over(axis: Axis, mode: Mode, *body: Statement) -> For:
    """A loop over the whole of an axis."""
    return For(axis, ZERO, constant(axis.limit), mode, body)


def assign(element: Node, value: Node) -> Store:
    """Make the element that a LOAD names hold a value."""
    return Store((Write(element.argument(Array), element.inputs, value),))


def guarded(condition: Node, body: Body) -> Body:
    condition = Rewriter(simplify, quiet=True)(condition)
    return body if condition is TRUE else () if condition is FALSE else (If(condition, body),)


def substituted(body: Body, positions: dict[Axis, Node]) -> Body:
    return map_expressions(body, Substitution(positions, simplify))


def nest_of(body: Body, modes: Collection[Mode]) -> tuple[list[For], Body]:
    """The loops of these modes that a body consists of, one directly inside another, and what is inside them."""
    loops: list[For] = []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.mode in modes:
        loops.append(loop)
        body = loop.body
    return loops, body


def inside(loops: Sequence[For], body: Body) -> Body:
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def is_loop(statement: Statement, *modes: Mode) -> bool:
    return isinstance(statement, For) and statement.mode in modes


def has_loop(body: Body, *modes: Mode) -> bool:
    return any(is_loop(one, *modes) for one in statements_in(body))


def has_barrier(body: Body) -> bool:
    return any(isinstance(one, Barrier) for one in statements_in(body))


def arrays_in(expressions: Iterable[Node]) -> set[Array]:
    return {load.argument(Array) for load in loads_in(tuple(expressions))}


def arrays_read(body: Body) -> set[Array]:
    return arrays_in(node for one in statements_in(body) for node in expressions_of(one))


def arrays_written(body: Body) -> set[Array]:
    return {write.array for one in statements_in(body) if isinstance(one, Store) for write in one.writes}


def with_arrays(body: Body, moved: dict[Array, Array], place: Callable[[Array, Index], Index] | None = None) -> Body:
    """Statements that use other arrays. `place` gives an element's new index from its old array and index."""

    def element(array: Array, index: Index) -> Index:
        rank = len(array.shape)  # a load's mask comes after its index
        return (*place(array, index[:rank]), *index[rank:]) if place else index

    def move_load(load: Node) -> Node | None:
        array = load.argument(Array)
        return moved[array].load(*element(array, load.inputs)) if array in moved else None

    def move_write(write: Write) -> Write:
        if write.array not in moved:
            return write
        return write._replace(array=moved[write.array], position=element(write.array, write.position))

    def move_targets(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Allocate):
                statement = Allocate(moved.get(statement.array, statement.array))
            elif isinstance(statement, Store):
                statement = Store(tuple(map(move_write, statement.writes)))
            result.append(with_inner(statement, move_targets))
        return tuple(result)

    rules = Rules(once=True)
    rules.rule(Op.LOAD)(move_load)
    return move_targets(map_expressions(body, Rewriter(rules, quiet=True))) if moved else body


def with_copies(body: Body, arrays: Iterable[Array], axes: Sequence[Axis]) -> Body:
    """acc → acc[t]: each iteration of some loops gets an element of its own, so that they can take turns."""
    moved = {array: array._replace(shape=(*array.shape, *(axis.limit for axis in axes))) for array in arrays}
    return with_arrays(body, moved, lambda _, index: (*index, *(axis.node for axis in axes)))


def around_runs(
    body: Body,
    stays_outside: Callable[[Statement], bool],
    wrap: Callable[[Body], Body],
    other: Callable[[Statement], Body],
) -> Body:
    """`other` of each statement that stays outside, and `wrap` of each run of statements between those."""
    result: list[Statement] = []
    for is_outside, group in groupby(body, stays_outside):
        run = tuple(group)
        result += [new for statement in run for new in other(statement)] if is_outside else wrap(run)
    return tuple(result)


def filled(array: Array, value: Node, as_vectors: bool = True) -> Body:
    """Loops that set every element. A small array's are unrolled, so that it can live in registers."""
    axes = [Axis(f"{array.name}.{at}", largest(size)) for at, size in enumerate(array.shape)]
    body: Statement = assign(array.load(*(axis.node for axis in axes)), value)
    copies = 1
    for axis in reversed(axes):
        is_vector = as_vectors and axis is axes[-1]
        copies *= -(-axis.limit // 16) if is_vector else axis.limit
        body = over(axis, Mode.VECTOR if is_vector else Mode.UNROLLED if copies <= 32 else Mode.SERIAL, body)
    return (body,)
