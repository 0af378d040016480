"""The memory planner: gives every stored value a place, and reuses a place as soon as its value is dead."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import aligned, capacity
from nbgrad.compile.schedule import Schedule

_ENDLESS = 1 << 128


class Place(NamedTuple):
    """An offset into one of a launch's buffers: its inputs, then its new results, and last the arena."""

    buffer: int
    offset: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[Node, Place]
    workspaces: tuple[tuple[Place, ...], ...]  # for each call, its shared scratch
    allocations: tuple[int, ...]  # the bytes of each buffer that follows the inputs, the arena last
    overwritten: frozenset[int]  # the inputs that are written over
    first_overwrite: int | None  # the call that begins it: until then, a launch can be abandoned


def nbytes_of(node: Node) -> int:
    return capacity(node.shape) * node.dtype.itemsize


def plan_memory(schedule: Schedule, inputs: int, results: Sequence[Node], donated: frozenset[int]) -> MemoryPlan:
    """`results` outlive the launch. Of the `inputs`, those in `donated` may be written over."""
    calls = schedule.calls
    last_use = schedule.last_uses | dict.fromkeys(results, len(calls))
    received: dict[int, list[Node]] = {}
    for exchange in schedule.exchanges:
        received.setdefault(exchange.before, []).extend(exchange.outputs)
    first, first_overwrite = _share_in_place(schedule, last_use, donated)
    ends = {first.get(node, node): end for node, end in sorted(last_use.items(), key=lambda pair: pair[1])}

    places = {node: Place(node.argument(int)) for node in ends if node.op is Op.INPUT}
    allocations = [node for node, end in ends.items() if end == len(calls) and node not in places]
    places |= {node: Place(number) for number, node in enumerate(allocations, inputs)}
    arena, arena_number = _Arena(calls[0].kernel.target.alignment if calls else 1), inputs + len(allocations)
    workspaces = []
    for number, call in enumerate(calls):
        for node in (*received.get(number, ()), *call.outputs):
            if node not in first and node not in places:
                places[node] = Place(arena_number, arena.take(nbytes_of(node), number, ends[node]))
        workspaces.append(
            tuple(Place(arena_number, arena.take(array.nbytes, number, number)) for array in call.kernel.workspace)
        )
    places |= {node: places[owner] for node, owner in first.items()}
    overwritten = frozenset(owner.argument(int) for owner in first.values() if owner.op is Op.INPUT)
    return MemoryPlan(
        places, tuple(workspaces), (*map(nbytes_of, allocations), arena.peak), overwritten, first_overwrite
    )


def _share_in_place(
    schedule: Schedule, last_use: dict[Node, int], donated: frozenset[int]
) -> tuple[dict[Node, Node], int | None]:
    """For each output that is written over a dying value, the first node to have had that memory."""
    # A failed check must leave the inputs as they were. Checks open their kernel, so that one may already overwrite.
    checking = ((number, call) for number, call in enumerate(schedule.calls) if call.faults or call.may_fail_midway)
    last_check = max((number + call.may_fail_midway for number, call in checking), default=0)
    first: dict[Node, Node] = {}
    first_overwrite = None
    for number, call in enumerate(schedule.calls):
        starts = call.starts
        # An input that a custom kernel also reads under another name must keep its values.
        taken = {base for base in starts.values() if call.inputs.count(base) > 1}
        for source, result in ((call.inputs[source], call.outputs[result]) for source, result in call.kernel.shares):
            is_update = result in starts
            if last_use[source] > number or {source, result} & taken or (is_update and source is not starts[result]):
                continue
            if source.op is Op.INPUT:
                is_useful = is_update or last_use[result] == len(schedule.calls)
                if source.arg not in donated or number < last_check or not is_useful:
                    continue
                first_overwrite = number if first_overwrite is None else first_overwrite
            first[result] = first.get(source, source)
            taken |= {source, result}
    return first, first_overwrite


class _Arena:
    """First fit, in one block of memory."""

    def __init__(self, alignment: int) -> None:
        self.alignment = alignment
        self.live: list[tuple[int, int, int]] = []  # a heap: the last call that needs each block, its start and stop
        self.gaps = [(0, _ENDLESS)]  # in order
        self.peak = 0

    def take(self, nbytes: int, now: int, until: int) -> int:
        while self.live and self.live[0][0] < now:
            self._free(*heappop(self.live)[1:])
        nbytes = aligned(max(nbytes, 1), self.alignment)
        number, (start, stop) = next(gap for gap in enumerate(self.gaps) if gap[1][1] - gap[1][0] >= nbytes)
        self.gaps[number : number + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        heappush(self.live, (until, start, start + nbytes))
        self.peak = max(self.peak, start + nbytes)
        return start

    def _free(self, start: int, stop: int) -> None:
        """Add a gap, joined to those that it touches."""
        first = last = bisect_left(self.gaps, (start, stop))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if self.gaps[last][0] == stop:
            stop = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, stop)]
