"""The one walk over a graph, whether of nodes, of a tensor's values or of its history."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Vertex = TypeVar("Vertex")


def in_order(roots: Iterable[Vertex], operands: Callable[[Vertex], Sequence[Vertex]]) -> list[Vertex]:
    """Everything under `roots`: once each, operands first. It does not recurse, so any depth will do."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        vertex, entered = stack.pop()
        if entered:
            order.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            stack.append((vertex, True))
            stack += [(operand, False) for operand in reversed(operands(vertex))]
    return order
