"""Turns a schedule's formulas into binaries.

Each formula is looked for in the cache. One that is missing is lowered in Python, and its source is then built by the
device on another thread. LLVM and NVRTC release Python's global lock, so the next kernel is lowered meanwhile.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from nbgrad.compile.binary import KernelBinary, ScheduleBinary
from nbgrad.devices.background import Task, start_thread
from nbgrad.devices.device import Device
from nbgrad.runtime import cache

if TYPE_CHECKING:
    from nbgrad.compile.schedule import CompiledKernel, Schedule

Item = TypeVar("Item")

#: A longer wait than this shows a progress bar.
PATIENCE_SECONDS = 2.0
#: A build takes the global lock back dozens of times. At Python's usual 5 ms each, it would fall behind the lowering.
_SWITCH_SECONDS = 5e-5


def build_kernel(kernel: CompiledKernel, device: Device) -> KernelBinary:
    return kernel.binary if kernel.binary.is_raw else replace(kernel.binary, code=device.build(kernel))


def build_schedule(schedule: Schedule, device: Device, prefix: str | None, key: str | None) -> ScheduleBinary:
    """The schedule with code for a device. With a `prefix` its kernels are cached, and with a `key` so is the whole."""
    calls = schedule.distinct_calls
    keys = [prefix and cache.key_of(prefix, call.formula, call.opts, call.without) for call in calls]
    kernels = {number: found for number, own in enumerate(keys) if own and (found := cache.load_kernel(own))}
    missing = [number for number in range(len(calls)) if number not in kernels]
    # Small kernels go first and last, so that neither thread waits long for the other.
    missing.sort(key=lambda number: len(calls[number].formula.stages))
    missing = missing[::2] + missing[1::2][::-1]
    tasks: dict[int, Task[KernelBinary]] = {}
    with ExitStack() as stack:
        start = stack.enter_context(_Builder()).start if prefix and len(missing) > 1 else Task.run
        for number in _with_progress(missing):
            tasks[number] = Task(partial(build_kernel, calls[number].kernel, device))
            start(tasks[number])
        for number, task in tasks.items():
            kernels[number] = task.outcome()
            if own := keys[number]:
                cache.store_kernel(own, kernels[number])
    binary = schedule.flattened([kernels[number] for number in range(len(calls))])
    if key is not None:
        cache.store_schedule(key, binary, {kernels[number]: own for number, own in enumerate(keys) if own})
    return binary


class _Builder:
    """A thread that runs tasks in order, until the block ends. Any that it has not begun by then are dropped."""

    def __enter__(self) -> _Builder:
        self._tasks: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._is_open, self._usual_interval = True, sys.getswitchinterval()
        start_thread("nbgrad builder", self._serve)
        sys.setswitchinterval(_SWITCH_SECONDS)
        return self

    def start(self, task: Task[Any]) -> None:
        self._tasks.put(task)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None and self._is_open:
            task.run()

    def __exit__(self, *exception: object) -> None:
        sys.setswitchinterval(self._usual_interval)
        self._is_open = False
        self._tasks.put(None)


def _with_progress(kernels: Sequence[Item]) -> Iterator[Item]:
    """tqdm is imported only once it is needed, since that takes longer than compiling a small program."""
    deadline = time.perf_counter() + PATIENCE_SECONDS
    for done, kernel in enumerate(kernels):
        if time.perf_counter() > deadline:
            from tqdm.auto import tqdm

            yield from tqdm(kernels[done:], "compiling", len(kernels), leave=False, initial=done, unit=" kernels")
            return
        yield kernel
