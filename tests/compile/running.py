"""Runs a `Case` on the CPU, in buffers with fences around them, and compares results with the interpreter's."""

import math
import os
from dataclasses import replace

import numpy as np

from nbgrad.compile.interpret.errors import distance
from nbgrad.compile.interpret.graph import run_graph
from nbgrad.compile.interpret.sampling import Sampler
from nbgrad.compile.ir.op import Op
from nbgrad.compile.target import Options
from nbgrad.devices.cpu.device import CpuDevice
from nbgrad.runtime.build import build_schedule
from nbgrad.runtime.executable import Executable
from nbgrad.runtime.launch import run as run_launch

_FENCE, _JUNK = 512, 0xA5


def seeds(count):
    """The first few seeds. NBGRAD_TEST_SEEDS=100:5000 gives a longer run."""
    return range(*map(int, os.environ.get("NBGRAD_TEST_SEEDS", str(count)).split(":")))


class FencedBuffer:
    def __init__(self, nbytes):
        self.memory = np.full(nbytes + 2 * _FENCE + 64, _JUNK, np.uint8)
        self.start = _FENCE + -self.memory.ctypes.data % 64
        self.nbytes, self.address = nbytes, self.memory.ctypes.data + self.start

    def write(self, values):
        np.ndarray(values.shape, values.dtype, self.memory, self.start)[...] = values

    def read(self, dtype, shape):
        return np.ndarray(shape, dtype, self.memory, self.start).copy()

    @property
    def is_intact(self):
        return (self.memory[: self.start] == _JUNK).all() and (self.memory[self.start + self.nbytes :] == _JUNK).all()


class FencedDevice(CpuDevice):
    def __init__(self):
        self.buffers = []

    def allocate(self, nbytes):
        self.buffers.append(FencedBuffer(nbytes))
        return self.buffers[-1]


def compiled(case, threads=2, **options):
    return Executable(case.graph, FencedDevice(), Options(**options), threads)


def with_last_kernel(program, kernel):
    """A program whose last launch is of another kernel, which nothing remembers."""
    *others, call = program.schedule.calls
    program.schedule = replace(program.schedule, calls=(*others, replace(call, compile=lambda *_: kernel)))
    program.binary = build_schedule(program.schedule, program.device, prefix=None, key=None)
    return program


def filled(program, case):
    buffers = [program.device.allocate(values.nbytes) for values in case.inputs[: program.graph.inputs]]
    for buffer, values in zip(buffers, case.inputs, strict=False):
        buffer.write(values)
    return buffers


def outputs(program, case, donate=False):
    """Run on any device. An input that was not donated must stay as it was."""
    inputs = filled(program, case)
    plan = program.plan(frozenset(), frozenset(range(len(inputs)) if donate else ()))
    launch = plan.prepare(inputs, case.scalars)
    run_launch(launch, len, tuple)
    for buffer, values in zip(() if donate else inputs, case.inputs, strict=False):
        assert buffer.read(values.dtype, values.shape).tobytes() == values.tobytes(), "an input was overwritten"
    results = dict(zip(plan.positions, launch.results, strict=True))
    wanted = zip(case.graph.outputs, case.graph.results, strict=True)
    return [results[position].read(node.dtype.numpy, case.measure(node.shape)) for position, node in wanted]


def run(program, case, donate=False):
    """The outputs, from a device with fences. Nothing may be written outside a buffer."""
    found = outputs(program, case, donate)
    assert all(buffer.is_intact for buffer in program.device.buffers), "a byte outside a buffer was written"
    return found


class Expected:
    """The graph interpreter's results, each element with the most that rounding could move it."""

    def __init__(self, case):
        inputs = {node: case.inputs[node.arg] for node in case.graph.nodes if node.op is Op.INPUT}
        sampler = Sampler(inputs, case.values)
        self.values = run_graph(case.graph, case.inputs, case.scalars)
        self.estimates = [sampler(node, np.arange(math.prod(case.measure(node.shape)))) for node in case.graph.results]
        self.check([estimate.value for estimate in self.estimates], "the sampling interpreter")

    def check(self, results, what=""):
        for number, (result, values, estimate) in enumerate(zip(results, self.values, self.estimates, strict=True)):
            found, wanted = result.reshape(-1)[: values.size], values.reshape(-1)
            assert found.dtype == wanted.dtype
            wrong = np.flatnonzero(~(distance(found, wanted) <= estimate.slack))[:5]
            assert not wrong.size, (
                f"{what}: output {number} has {found[wrong]} at {wrong}, for {wanted[wrong]} ± {estimate.slack[wrong]}"
            )
