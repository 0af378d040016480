"""Runs one kernel alone, on made-up data, to time it and to compare one version of it with another."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from nbgrad.compile.interpret.elementwise import convert
from nbgrad.compile.interpret.tolerance import allowance, usual_tolerance
from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.kernel import Array
from nbgrad.compile.ir.size import capacity
from nbgrad.compile.memory import Place
from nbgrad.compile.schedule import CompiledKernel
from nbgrad.devices.device import Device, Dispatch, Fault, Script
from nbgrad.runtime.build import build_kernel

#: A timing is the best of at most this many runs, within about this many seconds.
_RUNS, _SECONDS = 20, 0.03


class Trial:
    """Data for one formula. `scalars` are for the kernel's own variables, and must be those of a real launch."""

    def __init__(self, reference: CompiledKernel, device: Device, threads: int, scalars: Sequence[Number]) -> None:
        self.device, self.threads, self.formula = device, threads, reference.formula
        self.values = dict(zip(reference.loops.variables, scalars, strict=True))
        arrays = (*self.formula.inputs, *self.formula.outputs)
        self.buffers = [device.allocate(array.nbytes) for array in arrays]
        self._binary = lru_cache(maxsize=8)(partial(build_kernel, device=device))
        # Integers may be indices, and only 0 is sure to be in range.
        for most in (2, 0):
            for buffer, array in zip(self.buffers, self.formula.inputs, strict=False):
                buffer.write(_sample(array, most))
            self.expected = self.results(reference)
            if self.expected is not None:
                break

    def _run(self, kernel: CompiledKernel, runs: int) -> float | None:
        buffers = [*self.buffers, *(self.device.allocate(array.nbytes) for array in kernel.workspace)]
        variables = kernel.loops.variables
        dispatch = Dispatch(self._binary(kernel), tuple(map(Place, range(len(buffers)))), tuple(range(len(variables))))
        script = Script((dispatch,), len(buffers), tuple(variable.dtype for variable in variables), None)
        routine, scalars = self.device.load(script, self.threads), [self.values[variable] for variable in variables]
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS
        while not times or (len(times) < runs and time.perf_counter() < deadline):
            if isinstance(seconds := routine.job(buffers, scalars).run_timed(), Fault):
                return None
            times.append(seconds[0])
        return min(times)

    def seconds(self, kernel: CompiledKernel) -> float:
        """With the data warm in the caches."""
        seconds = self._run(kernel, _RUNS)
        return float("inf") if seconds is None else seconds

    def results(self, kernel: CompiledKernel) -> list[NDArray[np.generic]] | None:
        """What a kernel writes over outputs that start the same each time, or None if one of its checks fails."""
        outputs = list(zip(self.buffers[len(self.formula.inputs) :], self.formula.outputs, strict=True))
        for buffer, array in outputs:
            buffer.write(np.broadcast_to(array.dtype.numpy.type(1), (capacity(array.shape),)))
        if self._run(kernel, 1) is None:
            return None
        return [buffer.read(array.dtype.numpy, (capacity(array.shape),)) for buffer, array in outputs]

    def agrees(self, kernel: CompiledKernel) -> bool:
        """Whether a kernel gives the reference's results, but for the rounding of sums in another order."""
        try:
            results = self.results(kernel)
        except (RuntimeError, MemoryError):  # only the driver knows some limits, such as a kernel's most threads
            return False
        if results is None or self.expected is None:
            return False
        return all(map(_is_close, results, self.expected, self.formula.outputs))


def _sample(array: Array, most: int) -> NDArray[np.generic]:
    """Positive floats, so that roots and logarithms are finite and sums do not cancel."""
    random, count = np.random.default_rng(list(array.name.encode())), capacity(array.shape)
    if array.dtype.is_float:
        return convert(random.random(count, np.float32) + np.float32(0.25), array.dtype)
    return random.integers(0, most + 1, count, np.uint8).astype(array.dtype.numpy)


def _is_close(result: NDArray[np.generic], expected: NDArray[np.generic], array: Array) -> bool:
    if not array.dtype.is_float:
        return bool(np.array_equal(result, expected))
    ours, right = result.astype(np.float64), expected.astype(np.float64)
    allowed = allowance(right, usual_tolerance(array.dtype))
    return bool(np.isclose(ours, right, rtol=0, atol=allowed, equal_nan=True).all())
