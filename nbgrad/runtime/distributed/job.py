"""One run of a sharded plan. The devices run their segments at the same time, and synchronise at each exchange.

A check's result is all-reduced like any other, so a bad index stops every device at the same command.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.size import Symbolic
from nbgrad.compile.memory import nbytes_of
from nbgrad.compile.sharding.exchanges import Exchange
from nbgrad.devices.background import Task
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.cpu.memory import HostBuffer
from nbgrad.devices.cpu.workers import finish_background_work
from nbgrad.devices.device import Dispatch, Fault, Job, PythonJob, Routine, copy_on_device
from nbgrad.devices.interrupts import interrupts_deferred
from nbgrad.devices.sharding.group import DeviceGroup
from nbgrad.devices.sharding.link import HostArray, Link, Span
from nbgrad.devices.sharding.threads import ThreadLink
from nbgrad.runtime.distributed.collectives import take_part
from nbgrad.runtime.executable import Executable, Plan
from nbgrad.runtime.observers import Timeline


class Segment(NamedTuple):
    """The commands between two exchanges."""

    start: int  # the number of the first
    routine: Routine
    commits: bool


class Lane:
    """One device's share of a launch: its segments and exchanges, and its buffers. It is one row of a timeline."""

    def __init__(self, index: int, plan: Plan, steps: Sequence[Segment | Exchange], buffers: list[Buffer]) -> None:
        self.index, self.plan, self.steps, self.buffers = index, plan, steps, buffers
        self.device = plan.executable.device
        self.scalars: list[Number] = []
        self.jobs: dict[int, Job] = {}
        self.copies: list[tuple[Buffer, Buffer]] = []
        self.spans: list[Span] = []
        #: If it is set, this gets a copy of each exchange's results.
        self.received: dict[Node, Buffer] | None = None

    def copy_at_end(self, source: Buffer) -> Buffer:
        self.copies.append((source, self.device.allocate(source.nbytes)))
        return self.copies[-1][1]

    def make_ready(self, scalars: Sequence[Number]) -> None:
        """Do what may run out of memory, before any device waits for this one."""
        self.scalars = [*scalars[:-1], self.index]
        passed = [*self.scalars, *self.plan.executable.binary.literals]
        segments = (step for step in self.steps if isinstance(step, Segment))
        self.jobs = {segment.start: segment.routine.job(self.buffers, passed) for segment in segments}

    def run(self, group: DeviceGroup, link: Link, may_commit: Callable[[], bool], is_timed: bool) -> Fault | None:
        exchanges = 0
        for step in self.steps:
            began = time.perf_counter()
            if isinstance(step, Exchange):
                if group.has_values:
                    self._exchange(step, group, link)
                if is_timed:
                    name, took = step.collective.name, time.perf_counter() - began
                    self.spans.append(Span(group.labels[self.index], "exchange", exchanges, name, began, took))
                exchanges += 1
                continue
            if step.commits and not may_commit():
                raise threading.BrokenBarrierError
            outcome = self.jobs[step.start].run_timed() if is_timed else self.jobs[step.start].run()
            if isinstance(outcome, Fault):
                return outcome._replace(command=outcome.command + step.start)
            for number, took in enumerate(outcome or (), step.start):
                command = self.plan.script.commands[number]
                kind, name = ("run", command.kernel.name) if isinstance(command, Dispatch) else ("copy", "copy")
                self.spans.append(Span(group.labels[self.index], kind, number, name, began, took))
                began += took
        for source, destination in self.copies:
            copy_on_device(self.device, source, destination)
        return None

    def _exchange(self, exchange: Exchange, group: DeviceGroup, link: Link) -> None:
        """A device with memory of its own exchanges through the host's."""
        executable = self.plan.executable
        places, numbers = self.plan.memory.places, executable.schedule.numbers
        sources, results, uploads = [], [], []
        for stored, node in zip(exchange.inputs, exchange.outputs, strict=True):
            (number, offset), shape = places[numbers[stored]], shape_now(executable, node.inputs[0], self.scalars)
            buffer = self.buffers[number]
            read = partial(_view, buffer) if isinstance(buffer, HostBuffer) else buffer.read
            sources.append(read(node.dtype.numpy, shape, offset))
            (number, offset), shape = places[numbers[node]], shape_now(executable, node, self.scalars)
            if isinstance(buffer := self.buffers[number], HostBuffer):
                results.append(_view(buffer, node.dtype.numpy, shape, offset))
            else:
                results.append(np.empty(shape, node.dtype.numpy))
                uploads.append((results[-1], buffer, offset))
        with np.errstate(all="ignore"):
            take_part(link, self.index, group.size, exchange.collective, sources, results)
        if self.received is not None:
            for node, values in zip(exchange.outputs, results, strict=True):
                self.received[node] = self.device.allocate(nbytes_of(node))
                self.received[node].write(values)
        for values, buffer, offset in uploads:
            (staging := self.device.allocate(values.nbytes)).write(values)
            copy_on_device(self.device, staging, buffer, offset)


def shape_now(executable: Executable, node: Node, scalars: Sequence[Number]) -> tuple[int, ...]:
    """A node's shape in a launch with these scalars."""
    return executable.measure(node.shape, scalars) if Symbolic in map(type, node.shape) else node.shape  # type: ignore[return-value]


def _view(buffer: HostBuffer, dtype: np.dtype[np.generic], shape: tuple[int, ...], offset: int) -> HostArray:
    return np.ndarray(shape, dtype, buffer.block[0], offset)


class ShardedJob(PythonJob):
    def __init__(
        self, group: DeviceGroup, lanes: list[Lane], scalars: list[Number], random: list[int], purpose: str
    ) -> None:
        """`random` says which of the scalars are the generator's. Ranks must agree on the `purpose`."""
        self.group, self.lanes, self.scalars, self.random, self.purpose = group, lanes, scalars, random, purpose
        self._spans: list[Span] = []
        self._is_abandoned = False
        self._lock = threading.Lock()
        for lane in lanes:
            lane.make_ready(scalars)

    def execute(self, is_timed: bool) -> Fault | list[float]:
        finish_background_work()
        fault = self._among_ranks(is_timed) if self.group.ranks else self._on_threads(is_timed)
        self.committed = fault is None
        if fault or not is_timed:
            return fault or []
        return Timeline(len(self.lanes[0].plan.script.commands), self._spans, self.group.labels[self.lanes[0].index])

    def _may_commit(self) -> bool:
        with self._lock:
            self.committed = not self._is_abandoned
            return self.committed

    def _on_threads(self, is_timed: bool) -> Fault | None:
        link = ThreadLink(self.group.size)

        def work(lane: Lane) -> Fault | None:
            try:
                return lane.run(self.group, link, self._may_commit, is_timed)
            except BaseException:
                link.barrier.abort()
                raise

        tasks = [Task(partial(work, lane)) for lane in self.lanes]
        try:
            self.group.start(tasks)
            for task in tasks:
                task.wait()
        except BaseException:
            with self._lock:
                self._is_abandoned = not self.committed
            if not self._is_abandoned:
                with interrupts_deferred():
                    for task in tasks:
                        task.wait()
                    self.committed = not any(task.error or task.result for task in tasks)
            else:
                link.barrier.abort()
            raise
        problems = [task.error for task in tasks if task.error]
        for problem in sorted(problems, key=lambda problem: isinstance(problem, threading.BrokenBarrierError)):
            raise problem
        self._spans = [span for lane in self.lanes for span in lane.spans]
        return tasks[0].result

    def _among_ranks(self, is_timed: bool) -> Fault | None:
        ranks, (lane,) = self.group.ranks, self.lanes
        assert ranks
        exchanges, self._spans = lane.plan.executable.schedule.exchanges, lane.spans
        if not exchanges and not self.random:  # a rank needs no other for this
            with interrupts_deferred():
                fault = lane.run(self.group, ranks, self._may_commit, is_timed)
                self.committed = fault is None
            return fault
        drawn = [self.scalars[place] for place in self.random]
        with ranks.rendezvous(self.purpose, (drawn, is_timed)) as said:
            if said[0][0] != drawn:  # or a replicated tensor's random numbers would differ between ranks
                for place, number in zip(self.random, said[0][0], strict=True):
                    self.scalars[place] = number
                lane.make_ready(self.scalars)
            fault = lane.run(self.group, ranks, self._may_commit, is_timed)
            self.committed = fault is None
        if fault is None and all(is_timed for _, is_timed in said):
            self._spans = ranks.all_spans(lane.spans)
        return fault
