"""Ways to build and rearrange hand-written loops. Those that all loops need are in `ir.loops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from nbgrad.compile.ir.kernel import Array, Mode, Write, loads_in
from nbgrad.compile.ir.loops import (
    Barrier,
    Body,
    For,
    If,
    Statement,
    Store,
    loops_in,
    map_expressions,
    statements_in,
    with_arrays,
)
from nbgrad.compile.ir.node import FALSE, TRUE, ZERO, Axis, Node, constant
from nbgrad.compile.ir.rewrite import Rewriter, Substitution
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


def is_loop(statement: Statement, *modes: Mode) -> bool:
    return isinstance(statement, For) and statement.mode in modes


def has_loop(body: Body, *modes: Mode) -> bool:
    return any(loop.mode in modes for loop in loops_in(body))


def has_barrier(body: Body) -> bool:
    return any(isinstance(statement, Barrier) for statement in statements_in(body))


def arrays_in(expressions: Iterable[Node]) -> set[Array]:
    return {load.argument(Array) for load in loads_in(tuple(expressions))}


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
