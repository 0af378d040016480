"""The simulator as a device: its target, and the running of a script on the host's memory."""

from __future__ import annotations

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.kernel import STATUS, Array, Kernel, Memory
from nbgrad.compile.ir.node import Scalar
from nbgrad.compile.schedule import CompiledKernel
from nbgrad.compile.target import Target, cuda_target
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.cpu.memory import HostBuffer
from nbgrad.devices.device import Routine, Script
from nbgrad.devices.simulator.memory import Elements
from nbgrad.devices.simulator.threads import KernelError, Simulation
from nbgrad.devices.simulator.traffic import Traffic
from nbgrad.devices.stepwise import Bytes, Stepwise

#: An A100's limits and instructions. With few multiprocessors, a classroom's sizes get the tiles that large ones would.
SIMULATED = replace(cuda_target(80, 2), name="python", dialect="python")


class SimulatorDevice:
    """Runs the loops that were lowered for `target`, which may be any GPU's."""

    name = "PYTHON"
    is_timed, has_values, toolchain = False, True, None

    def __init__(self, target: Target = SIMULATED) -> None:
        self.target = target
        #: For each kernel, the accesses of its latest timed launch.
        self.traffic: WeakKeyDictionary[CompiledKernel, list[Traffic]] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"<device {self.name}>"

    def describe(self) -> str:
        return "a GPU simulated in NumPy, which checks for races, and for stray and uninitialised reads"

    def allocate(self, nbytes: int) -> Buffer:
        return HostBuffer(nbytes)

    def build(self, kernel: CompiledKernel) -> CompiledKernel:
        return kernel  # it runs the loops themselves

    def load(self, script: Script, threads: int) -> Routine:
        return Stepwise(script, self._launch)

    def synchronize(self) -> None:
        pass

    def _launch(self, kernel: CompiledKernel, arrays: list[Bytes], scalars: list[Number], counts: bool) -> int:
        procedure = kernel.lowered
        assert kernel.target.gpu
        memory = {STATUS: Elements(STATUS, np.zeros(1, np.int64), is_written=True)}
        for array, data in zip(procedure.arrays, arrays, strict=False):
            is_updated = array in kernel.formula.prefilled
            values = data[: array.nbytes].view(array.dtype.numpy)
            memory[array] = Elements(array, values, is_written=is_updated or array.memory is Memory.INPUT)
        names = (variable.argument(Scalar).name for variable in procedure.variables)
        variables = dict(zip(names, scalars, strict=True))
        traffic: dict[tuple[Array, str], Traffic] = {}
        simulation = Simulation(procedure, memory, variables, not kernel.target.gpu.lanes, traffic if counts else None)
        for phase in procedure.phases:
            try:
                simulation.run(phase)
            except KernelError as problem:
                if not memory[STATUS].values[0]:  # whatever follows a stray index is its fault
                    raise _in_users_terms(problem, kernel.formula) from None
            if status := int(memory[STATUS].values[0]):
                return status
        if counts:
            self.traffic[kernel] = list(traffic.values())
        return 0


class NumberedSimulator(SimulatorDevice):
    """`PYTHON`, `PYTHON:1` and so on."""

    def __init__(self, name: str, number: int) -> None:
        super().__init__()
        self.name = name


def _in_users_terms(problem: KernelError, kernel: Kernel) -> KernelError:
    """The simulator quotes lowered loops. For a hand-written kernel, add the user's lines that use the same array."""
    named = set(re.findall(r"(\w+)\[", str(problem).partition("\n")[0]))
    lines = dict.fromkeys(line for name, line in (kernel.uses if isinstance(kernel, Custom) else ()) if name in named)
    if not any(lines):
        return problem
    heading = f"Those lines are the lowered loops'. In your function, these use {' and '.join(sorted(named))}:"
    return KernelError(f"{problem}\n{heading}{''.join(list(lines)[:8])}")
