"""What the devices of a group need in order to exchange arrays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]
Shapes = Sequence[tuple[int, ...]]


class Link(Protocol):
    """The collectives that a group's devices communicate by. Every device makes the same calls, in the same order.

    `gather` and `swap` are context managers: the arrays that they yield are valid until the end of the `with` block.
    """

    def gather(self, device: int, sent: HostArray, shapes: Shapes) -> AbstractContextManager[Sequence[HostArray]]:
        """All-gather: send one array to every device, and receive one from each, of these shapes."""

    def swap(
        self, device: int, sent: Sequence[HostArray], shapes: Shapes
    ) -> AbstractContextManager[Sequence[HostArray]]:
        """All-to-all: send a different array to each device, and receive one from each, of these shapes."""

    def all_reduce(self, device: int, source: HostArray, result: HostArray, combine: np.ufunc) -> None:
        """Combine long, flat arrays, with no device sending more than twice its own. All get the same bits."""


def fold(arrays: Sequence[HostArray], result: HostArray, combine: np.ufunc) -> None:
    """Combine arrays in order, so that every device rounds alike."""
    if len(arrays) == 1:
        result[...] = arrays[0]
    for number, array in enumerate(arrays[1:]):
        combine(result if number else arrays[0], array, out=result)


def pieces(length: int, count: int) -> list[slice]:
    """A range, cut as evenly as it can be."""
    return [slice(length * number // count, length * (number + 1) // count) for number in range(count)]


class Span(NamedTuple):
    """One step of one device, in a launch on several."""

    lane: str
    kind: str  # run, copy or exchange
    number: int  # of its command, or of its exchange
    name: str
    start: float  # by this process's `time.perf_counter`
    seconds: float
