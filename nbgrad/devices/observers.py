"""Lets reports and `DEBUG` watch launches. A launch is timed only while something watches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.compile.ir.dtype import Number
from nbgrad.devices.blocks import Block
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.site import Site

if TYPE_CHECKING:
    from nbgrad.devices.program import Plan


class Span(NamedTuple):
    """One step of one device, in a launch on several."""

    lane: str
    kind: str  # run, copy or exchange
    number: int  # of its command, or of its exchange
    name: str
    start: float  # by this process's `time.perf_counter`
    seconds: float


class Timeline(list[float]):
    """The seconds of each command on the device `own`, with the `spans` of every device."""

    def __init__(self, commands: int, spans: Sequence[Span], own: str) -> None:
        super().__init__([0.0] * commands)
        self.spans, self.own = spans, own
        for span in spans:
            if span.lane == own and span.kind != "exchange":
                self[span.number] = span.seconds


class Launched(NamedTuple):
    """A launch that has just finished."""

    plan: Plan
    inputs: Sequence[Buffer]
    scalars: Sequence[Number]
    sites: Callable[[], Sequence[Site]]  # for each position; to be called at once, and not kept
    seconds: Sequence[float]  # for each of the plan's commands
    is_first: bool  # the program had never run, so it was compiled for this


Observer = Callable[[Launched], None]


class _Observers(threading.local):
    each: tuple[Observer, ...] = ()


_observers = _Observers()
current_observers: Callable[[], tuple[Observer, ...]] = partial(getattr, _observers, "each")


class observing(Block):
    """Show `observer` each launch that this thread makes inside the block."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def _changes(self) -> tuple[_Observers, dict[str, Any]]:
        return _observers, {"each": (*_observers.each, self._observer)}
