"""Devices on which a wrong program shows: this CPU, with the recipes of another, and memory that starts as NaN."""

from dataclasses import replace

import pytest

from nbgrad.compile.recipes.draft import Draft
from nbgrad.compile.render import llvm
from nbgrad.compile.target import CPU_TARGETS
from nbgrad.devices.cpu.device import CpuDevice
from nbgrad.devices.cpu.host import host_target
from nbgrad.devices.cpu.memory import HostBuffer
from nbgrad.devices.registry import KINDS, Kind

LIKE = dict(zip(["NARROW", "WIDE", "NEON"], CPU_TARGETS.values(), strict=True))  # a device's name has no digits


class Like(CpuDevice):
    """LLVM splits vectors that are wider than this CPU's own, so any target's source runs here."""

    @property
    def target(self):
        like = LIKE[self.name]
        return replace(like, name=self.name, triple=host_target().triple)


def strict(monkeypatch):
    """Poison every buffer and scratch array, and let a recipe's illegal opt be an error. Gives the devices' names."""
    allocate = HostBuffer.__init__

    def poisoned(buffer, nbytes):
        allocate(buffer, nbytes)
        buffer.block[0][:] = 0xFF

    def on_the_heap(function, array, allocate=llvm.Function.allocate):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llvm, "_LARGEST_ON_STACK", llvm._LARGEST_ON_STACK * (array.memory.name == "ACCUMULATOR"))
            allocate(function, array)

    monkeypatch.setattr(HostBuffer, "__init__", poisoned)
    monkeypatch.setattr(llvm.Function, "allocate", on_the_heap)
    monkeypatch.setattr(Draft, "or_nothing", lambda _: pytest.MonkeyPatch.context())
    for name in LIKE:
        monkeypatch.setitem(KINDS, name, Kind(f"{__name__}:Like"))
    return list(LIKE)
