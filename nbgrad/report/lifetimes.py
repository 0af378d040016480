"""Where each of a schedule's buffers lies, and from which kernel to which."""

from __future__ import annotations

from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from nbgrad.compile.ir.op import Op
from nbgrad.compile.memory import nbytes_of
from nbgrad.report.run import Run


class Kind(Enum):
    INPUT = "input"
    RESULT = "result"
    TEMPORARY = "temporary"
    SCRATCH = "scratch"


class Lifetime(NamedTuple):
    label: str
    kind: Kind
    offset: int  # as if the launch's buffers were laid end to end
    nbytes: int
    first: int
    last: int


def peak_bytes(run: Run) -> int:
    """What a launch holds: its inputs, its results, and one block that all the temporaries share."""
    return sum(run.input_bytes) + sum(run.memory.allocations)


def lifetimes(run: Run) -> list[Lifetime]:
    calls, memory, homes = run.schedule.calls, run.memory, run.schedule.homes
    starts = list(accumulate([*run.input_bytes, *memory.allocations], initial=0))
    results = {homes[position] for position in run.kept if position in homes}
    born = {node: min(one.before, len(calls) - 1) for one in run.schedule.exchanges for node in one.outputs}
    born |= {node: step for step, call in enumerate(calls) for node in call.outputs}
    last_read = {node: min(step, len(calls) - 1) for node, step in run.schedule.last_uses.items()}
    found = []
    for node, place in memory.places.items():
        kind = Kind.INPUT if node.op is Op.INPUT else Kind.RESULT if node in results else Kind.TEMPORARY
        outlives = node.arg not in memory.overwritten if kind is Kind.INPUT else kind is Kind.RESULT
        span = born.get(node, 0), len(calls) - 1 if outlives else last_read.get(node, 0)
        offset = starts[place.buffer] + place.offset
        found.append(Lifetime(run.origins.label(node), kind, offset, nbytes_of(node), *span))
    for step, (call, places) in enumerate(zip(calls, memory.workspaces, strict=True)):
        for array, place in zip(call.kernel.workspace, places, strict=True):
            offset = starts[place.buffer] + place.offset
            found.append(Lifetime(array.name, Kind.SCRATCH, offset, array.nbytes, step, step))
    return found


def bytes_in_use(run: Run) -> list[int]:
    """During each kernel. A value that is written over another counts once."""
    changes = [0] * (len(run.schedule.calls) + 1)
    counted_until: dict[int, int] = {}
    for one in sorted(lifetimes(run), key=lambda one: (one.first, one.kind is not Kind.INPUT)):
        changes[max(one.first, counted_until.get(one.offset, 0))] += one.nbytes
        changes[one.last + 1] -= one.nbytes
        counted_until[one.offset] = one.last + 1
    return list(accumulate(changes[:-1]))
