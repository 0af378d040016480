"""Sizes and offsets: a Python int, or an expression over variables that get their values at launch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from nbgrad.compile.ir.indices import canonical_index
from nbgrad.compile.ir.node import Node, constant

#: Every buffer starts on a multiple of this many bytes: a cache line, and the widest vector.
ALIGNMENT = 64


@dataclass(frozen=True, slots=True, repr=False)
class Symbolic:
    """A size that is not constant. Its node is simplified, so sizes are equal when they are the same polynomial."""

    node: Node

    def __repr__(self) -> str:
        return repr(self.node)

    def __add__(self, other: Size) -> Size:
        return size_of(self.node + index_of(other))

    def __sub__(self, other: Size) -> Size:
        return size_of(self.node - index_of(other))

    def __rsub__(self, other: int) -> Size:
        return size_of(other - self.node)

    def __mul__(self, other: Size) -> Size:
        return size_of(self.node * index_of(other))

    def __floordiv__(self, other: Size) -> Size:
        return size_of(self.node // index_of(other))

    def __rfloordiv__(self, other: int) -> Size:
        return size_of(constant(other) // self.node)

    def __mod__(self, other: Size) -> Size:
        return size_of(self.node % index_of(other))

    def __rmod__(self, other: int) -> Size:
        return size_of(constant(other) % self.node)

    def __neg__(self) -> Size:
        return size_of(-self.node)

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Symbolic
Shape = tuple[Size, ...]


def index_of(size: Size) -> Node:
    """A size as an index node."""
    return size.node if isinstance(size, Symbolic) else constant(size)


def size_of(index: Node) -> Size:
    """An index node as a size."""
    index = canonical_index(index)
    return int(index.value) if index.is_constant else Symbolic(index)


def largest(size: Size) -> int:
    """The most that a size can be."""
    return size if isinstance(size, int) else max(size.node.bounds.high, 0)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def capacity(shape: Iterable[Size]) -> int:
    """The most elements that a shape can hold."""
    return math.prod(map(largest, shape))


def ceiling_division(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
