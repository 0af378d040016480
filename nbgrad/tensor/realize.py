"""Computes values: one walk, one cached program, one launch.

An input is donated to the launch, which may overwrite it, when nothing outside the graph refers to it. Python's
reference counts tell us that, so there is no registry of live tensors.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
from collections.abc import Sequence
from weakref import ref

from nbgrad.compile.ir.dtype import BOOL
from nbgrad.compile.ir.op import Op
from nbgrad.devices import settings
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.names import worlds
from nbgrad.devices.program import Program
from nbgrad.tensor.compiled import Planned, find
from nbgrad.tensor.lineage import Run, note_run
from nbgrad.tensor.moves import last_moves, run_across_devices
from nbgrad.tensor.structure import SpansDevices, describe
from nbgrad.tensor.tensor import Tensor
from nbgrad.tensor.value import Value, tick


class Shared:
    """What all threads share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: Tensors that were written to. The next realisation computes them too, or unread state would grow for ever.
        self.pending: dict[int, ref[Tensor]] = {}
        self.last_run = 0
        self.devices_added = 0  # by users. A name may then mean another device than a `jit` was traced for

    def unlock(self) -> None:
        self.lock = threading.RLock()


shared = Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared.unlock)


def realize(values: Sequence[Value]) -> None:
    """Compute these values, and with them the pending writes."""
    with shared.lock:
        wanted = [value for value in values if value.buffer is None and value.owner is None]
        if shared.pending and (writes := _take_pending(wanted)):
            try:
                return _run(wanted + writes)
            except Exception:
                # If a write is at fault, reading its tensor will say so. These values may be innocent.
                wanted = [value for value in wanted if value.owner is None]
        if wanted:
            _run(wanted)


def program_for(values: Sequence[Value]) -> Program:
    """The program that computes these values, once what they need from other devices has come."""
    if len(devices := {value.device for value in values}) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"a schedule is for one device, but these tensors are on {names}")
    with shared.lock:
        description = describe(list(dict.fromkeys(values)), last_moves(values))
        return find(description, values[0].device, settings.current())[0].program


def _is_on_ranks(value: Value) -> bool:
    return type(value.device) is not str and value.device in worlds  # type: ignore[comparison-overlap]


def _take_pending(wanted: Sequence[Value]) -> list[Value]:
    """Writes to tensors on MPI's ranks wait for work on those, since other work may be this rank's alone."""
    values, has_ranks = [], bool(worlds) and any(map(_is_on_ranks, wanted))
    for key in list(shared.pending):
        tensor = (link := shared.pending.pop(key))()
        if tensor is not None and tensor._value is not None and tensor._value.owner is None:
            if has_ranks or not _is_on_ranks(tensor._value):
                values.append(tensor._value)
            else:
                shared.pending[key] = link
    return values


def _outside_references(values: list[Value], readers: list[int]) -> map[int]:
    return map(operator.sub, map(sys.getrefcount, values), readers)


def _references_of_our_own() -> int:
    values = describe([Value(Op.NOT, BOOL, (), (Value(Op.INPUT, BOOL, (), (), None, ""),), None, "")]).values
    return next(_outside_references(values, [1, 0]))


_is_held = _references_of_our_own().__lt__


def _run(outputs: list[Value]) -> None:
    try:
        if len(outputs) > 1 and len({value.device for value in outputs}) > 1:
            raise SpansDevices
        description = describe(outputs if len(outputs) == 1 else list(dict.fromkeys(outputs)))
    except SpansDevices:
        description = None  # leave the handler first: its traceback holds values, which could not then be donated
    if description is None:
        return run_across_devices(outputs, _run)
    values = description.values
    try:
        compiled, scalars, _ = find(description, outputs[0].device, settings.current())
        held = bytes(map(_is_held, _outside_references(values, compiled.readers)))
        saved = tuple([p for p in compiled.stored if (link := values[p].history) and (h := link()) and h.saves])
        planned = compiled.planned(held, saved)
        launch = planned.plan.prepare([values[p].buffer for p in compiled.inputs], scalars)  # type: ignore[misc]
        shared.last_run = tick()
        run = note_run(shared.last_run, compiled.rows, planned.watched, [values[p] for p in planned.watched])
        try:
            launch.run(lambda: [value.site for value in values])
            _bind(values, planned, launch.results, run, saved)
        except BaseException:
            if launch.committed:
                _bind(values, planned, launch.results, run, saved)
            raise
    finally:
        values.clear()  # a traceback must not keep values whose inputs were overwritten


def _bind(values: list[Value], planned: Planned, results: Sequence[Buffer], run: Run, saved: tuple[int, ...]) -> None:
    """Give the computed values their buffers. Doing it twice does no harm."""
    owners = {values[position].buffer: values[position] for position in planned.borrowed}
    for position, buffer in zip(planned.plan.positions, results, strict=True):
        value = values[position]
        owner = owners.setdefault(buffer, value)
        value.cut, value.arg = (run, position), None
        if owner is value:
            value.buffer, value.op, value.inputs = buffer, Op.INPUT, ()
        else:
            value.op, value.inputs = Op.RESHAPE, (owner,)
    for position in saved:
        if (link := values[position].history) and (history := link()):
            history.saved = values[position]
