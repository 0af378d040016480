"""Makes any script ready to run. A device itself knows nothing of literals, or of raw source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.compile.ir.dtype import Number
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.device import Device, Job, Routine, Script
from nbgrad.devices.null import NullDevice
from nbgrad.devices.raw.routine import RawRoutine, is_raw


def load(device: Device, script: Script, threads: int) -> Routine:
    if script.literals:
        return _WithLiterals(load(device, script._replace(literals=()), threads), script.literals)
    if isinstance(device, NullDevice) or not any(map(is_raw, script.commands)):
        return device.load(script, threads)
    return RawRoutine(device, script, threads)


class _WithLiterals(NamedTuple):
    routine: Routine
    literals: tuple[Number, ...]

    def job(self, buffers: Sequence[Buffer], scalars: Sequence[Number]) -> Job:
        return self.routine.job(buffers, [*scalars, *self.literals])
