"""Proves that a kernel writes every element of an output, so that what the output held before is not needed."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nbgrad.compile.interpret.elementwise import evaluate
from nbgrad.compile.ir.kernel import Array, Write, loads_in
from nbgrad.compile.ir.loops import Body, For, If, Section, Store, arrays_read
from nbgrad.compile.ir.node import Axis, Node, conjuncts
from nbgrad.compile.ir.size import largest

#: The most iterations that are tried for one group of an array's axes. Past this, nothing is proved.
_MOST_POINTS = 1 << 22


def is_overwritten(array: Array, body: Body) -> bool:
    """Whether nothing reads the array, and one statement writes all of it whatever the data."""
    if array in arrays_read(body):
        return False
    return any(write.array == array and _covers(write, tests) for write, tests in _writes(body, ()))


def _writes(body: Body, tests: tuple[Node, ...]) -> Iterator[tuple[Write, tuple[Node, ...]]]:
    """Each write, with the conditions under which it happens."""
    for statement in body:
        match statement:
            case Store():
                yield from ((write, tests) for write in statement.writes)
            case For():
                ends = () if statement.stop.is_constant else (statement.axis.node < statement.stop,)
                yield from _writes(statement.body, (*tests, *ends))
            case If():
                yield from _writes(statement.body, (*tests, *conjuncts(statement.condition)))
                yield from _writes(statement.otherwise, (*tests, ~statement.condition))
            case Section():
                yield from _writes(statement.body, tests)


def _covers(write: Write, tests: tuple[Node, ...]) -> bool:
    """Indices and tests that have no loop in common are independent, so each group of them is tried on its own."""
    nodes = (*write.position, *tests)
    if loads_in(nodes):
        return False
    groups: list[tuple[frozenset[Axis], list[int]]] = []
    for number, node in enumerate(nodes):
        joined = [group for group in groups if group[0] & node.axes]
        axes, members = node.axes.union(*(axes for axes, _ in joined)), [n for _, group in joined for n in group]
        groups = [*(group for group in groups if group not in joined), (axes, [*members, number])]
    rank = len(write.position)
    return all(
        _reaches_all(
            list(axes),
            [(nodes[n], largest(write.array.shape[n])) for n in members if n < rank],
            [nodes[n] for n in members if n >= rank],
        )
        for axes, members in groups
    )


def _reaches_all(axes: list[Axis], positions: list[tuple[Node, int]], tests: list[Node]) -> bool:
    shape, size = [axis.limit for axis in axes], math.prod(size for _, size in positions)
    if not tests and len(positions) == len(axes) == 1 and positions[0][0] is axes[0].node:
        return shape[0] >= size
    if not size <= math.prod(shape) <= _MOST_POINTS:
        return False
    points = dict(zip((axis.node for axis in axes), np.indices(shape, sparse=True), strict=True))
    happens, number = np.ones(shape, bool), np.zeros(shape, np.int64)
    for test in tests:
        happens &= evaluate(test, points, {})
    for position, length in positions:
        index = evaluate(position, points, {})
        happens &= (index >= 0) & (index < length)
        number = number * length + index
    reached = np.zeros(size, bool)
    reached[np.asarray(number)[happens]] = True
    return bool(reached.all())
