"""The CPU device."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from nbgrad.compile.render.machine import object_code, toolchain
from nbgrad.compile.target import Target
from nbgrad.devices.buffer import show_bytes
from nbgrad.devices.cpu.host import host_target
from nbgrad.devices.cpu.loader import Library
from nbgrad.devices.cpu.memory import INSTALLED_BYTES, HostBuffer
from nbgrad.devices.cpu.routine import CpuRoutine
from nbgrad.devices.cpu.workers import finish_background_work
from nbgrad.devices.device import Routine, Script

if TYPE_CHECKING:
    from nbgrad.compile.schedule import CompiledKernel


@lru_cache(maxsize=2048)  # each takes two of the 65,530 mappings that Linux allows a process
def _library(code: bytes, functions: tuple[str, ...]) -> Library:
    return Library(code, functions)


class CpuDevice:
    """`CPU:1` and the rest are the same cores and memory, under other names, so that sharding can be tried anywhere."""

    is_timed = has_values = True

    def __init__(self, name: str = "CPU", number: int = 0) -> None:
        self.name = name

    @property
    def target(self) -> Target:
        return host_target()

    def __repr__(self) -> str:
        return f"<device {self.name}>"

    def describe(self) -> str:
        target = self.target
        return (
            f"{target.cpu}, {target.cores} cores, {target.registers} {8 * target.vector_bytes}-bit vector registers, "
            f"{show_bytes(INSTALLED_BYTES)} of memory"
        )

    allocate = HostBuffer

    @property
    def toolchain(self) -> str:
        return toolchain()

    def build(self, kernel: CompiledKernel) -> bytes:
        return object_code(kernel.source.text, kernel.target)

    def load(self, script: Script, threads: int) -> Routine:
        return CpuRoutine(script, threads, lambda kernel: _library(kernel.code, kernel.source.functions))

    def synchronize(self) -> None:
        finish_background_work()
