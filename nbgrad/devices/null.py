"""The NULL device, which compiles and counts but holds nothing, so that a schedule of any size can be read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbgrad.compile.ir.dtype import Number
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.counters import GlobalCounters
from nbgrad.devices.cpu.device import CpuDevice
from nbgrad.devices.device import Routine, Script

if TYPE_CHECKING:
    from nbgrad.compile.schedule import CompiledKernel


class NullBuffer:
    """A size, which `GlobalCounters.mem_used` counts as if it were memory."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        GlobalCounters.mem_used += nbytes

    def __del__(self, counters: Any = GlobalCounters) -> None:
        counters.mem_used -= self.nbytes

    def write(self, values: NDArray[Any]) -> None:
        pass

    def read(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int = 0) -> NDArray[Any]:
        raise RuntimeError("a tensor on NULL has no values: that device only compiles and counts. Compute it on CPU.")


class _Nothing:
    """The routine of every script, and also every job of that routine: running it does nothing."""

    committed = True

    def __init__(self, script: Script) -> None:
        self.commands = len(script.commands)

    def job(self, buffers: Sequence[Buffer], scalars: Sequence[Number]) -> _Nothing:
        return self

    def run(self) -> None:
        pass

    def run_timed(self) -> list[float]:
        return [0.0] * self.commands


class NullDevice(CpuDevice):
    """It has the CPU's target, and so the same schedules, but builds and runs nothing."""

    is_timed = has_values = False
    toolchain = "none"
    allocate = NullBuffer  # type: ignore[assignment]

    def describe(self) -> str:
        return "compiles for this CPU and counts, with no memory and no values"

    def build(self, kernel: CompiledKernel) -> bytes:
        return b""

    def load(self, script: Script, threads: int) -> Routine:
        return _Nothing(script)

    def synchronize(self) -> None:
        pass
