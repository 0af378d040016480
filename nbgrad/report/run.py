"""A run: an executable that the user's code launched, with all that is needed to compile and time it again.

A run holds buffers, and never tensors or their values. A buffer is donated only if nothing else refers to its value, so
holding one of those would change the memory plan of later launches. A run never writes to its buffers: when it launches
again, the results go to scratch outputs.
"""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Literal, NamedTuple

from nbgrad.compile.interpret.graph import measuring, name_values
from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.log import RewriteLog, logging_rewrites
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.size import Size
from nbgrad.compile.memory import MemoryPlan, nbytes_of
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.pipeline import compile_graph
from nbgrad.compile.target import Options, Target
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.device import Device, Dispatch, Fault, Times, copy_to
from nbgrad.devices.sharding.link import Span
from nbgrad.devices.sharding.shards import Shards
from nbgrad.report.descriptions import Descriptions
from nbgrad.report.origins import Provenance, UserScope
from nbgrad.runtime.executable import Executable, Plan, with_collector_paused
from nbgrad.runtime.guest import GuestExecutable
from nbgrad.runtime.observers import Launched, Timeline
from nbgrad.runtime.pins import pins

OptsSource = Literal["recipe", "given", "pinned", "searched", "none"]


class CannotRun(RuntimeError):
    """A recorded executable cannot be launched again."""


class Setup(NamedTuple):
    """How a graph is compiled and launched. If `target` is not the device's own, its code can be shown but not run.

    `options` are as the user asked. They lack the opts of pins and searches, which would not suit another device.
    """

    device: Device
    target: Target
    options: Options
    threads: int

    @property
    def is_runnable(self) -> bool:
        return self.target == self.device.target


class Seconds(NamedTuple):
    """How long one launch took: each of its kernels, and all of its copies together.

    For a launch on several devices, `kernels`, `copies` and `exchanges` are those of this process's first device, and
    `spans` has the steps of every device.
    """

    kernels: tuple[float, ...]
    copies: float
    exchanges: tuple[float, ...] = ()
    spans: Sequence[Span] = ()
    trips: tuple[int, ...] = ()  # if there are loops, how often each kernel ran. Its time is that of them all

    @property
    def elapsed(self) -> float:
        if not self.spans:
            return sum(self.kernels) + self.copies
        return max(span.start + span.seconds for span in self.spans) - min(span.start for span in self.spans)

    def as_spans(self, run: Run, start: float) -> list[Span]:
        """The launch's steps on a timeline that begins at `start`.

        A launch on one device records only durations, so its steps are placed back to back.
        """
        if self.spans:
            shift, spans, counts = start - min(span.start for span in self.spans), [], Counter[str]()
            for span in self.spans:
                if span.kind == "run" and self.kernels:  # another rank may have fused its kernels in another way
                    step = min(counts[span.lane], len(self.kernels) - 1)
                    counts[span.lane] += 1
                    span = span._replace(number=step, name=run.descriptions[step].name)
                spans.append(span._replace(start=span.start + shift))
            return spans
        steps = [("copy", "copy", self.copies)] if self.copies else []
        steps += [("run", run.descriptions[step].name, took) for step, took in enumerate(self.kernels)]
        starts = accumulate((took for _, _, took in steps), initial=start)
        return [
            Span(run.setup.device.name, kind, number, name, began, took)
            for number, ((kind, name, took), began) in enumerate(zip(steps, starts, strict=False))
        ]

    @staticmethod
    def of(plan: Plan, seconds: Sequence[float]) -> Seconds:
        """Sort the time of each of a plan's commands into kernels, copies and exchanges."""
        timed = list(zip(plan.script.commands, seconds, strict=True))
        copies = sum(took for command, took in timed if not isinstance(command, Dispatch))
        found = Seconds(tuple(took for command, took in timed if isinstance(command, Dispatch)), copies)
        if isinstance(seconds, Times):
            return found._replace(trips=tuple(map(seconds.counts.__getitem__, plan.steps)))
        if not isinstance(seconds, Timeline):
            return found
        own = (span.seconds for span in seconds.spans if span.kind == "exchange" and span.lane == seconds.own)
        return found._replace(exchanges=tuple(own), spans=seconds.spans)


class Run:
    """One schedule with its setup and its latest inputs. `repeats` has the times of the launches made to measure it."""

    def __init__(self, launched: Launched, scope: UserScope) -> None:
        plan, executable = launched.plan, launched.plan.executable
        self.setup = Setup(executable.device, executable.device.target, executable.asked, executable.threads)
        self.executable: Executable | None = executable
        #: If several devices ran it, `setup` has the first local one, and the schedule and the memory are each one's.
        self.group, self._first_executable = executable.group, executable
        self.schedule = executable.schedule
        self.origins = Provenance(executable.schedule, launched.origins(), scope)
        self.kept, self.donated = plan.positions, plan.donated
        local = (buffer.parts[0] if isinstance(buffer, Shards) else buffer for buffer in launched.inputs)
        self.input_bytes = [buffer.nbytes for buffer in local]
        #: Those of the latest launch. The inputs are None once the report has let go of them.
        self.inputs: Sequence[Buffer] | None = launched.inputs
        self.scalars = launched.scalars
        #: None if a cache had the whole executable.
        self.compile_seconds = executable.compile_seconds if launched.is_first else None
        self.repeats: list[Seconds] = []
        self._scratch_plan: Plan | None = None
        self._pins_seen = 0
        self._pinned = self._steps_pinned_now()

    def _steps_pinned_now(self) -> frozenset[int]:
        if not pins.opts or not self.setup.is_runnable:
            return frozenset()
        device, options, calls = self.setup.device, self.setup.options, enumerate(self.schedule.calls)
        return frozenset(step for step, call in calls if pins.find(call.formula, device, options) is not None)

    def opts_source(self, step: int) -> OptsSource:
        """Who chose a kernel's opts. It is "none" under `--noopt`, and for a hand-written one that has none."""
        options = self.setup.options
        if isinstance((call := self.schedule.calls[step]).formula, Custom) and not call.opts:
            return "none"
        if step in dict(options.opts):
            return "given"
        if step in self._pinned:
            return "pinned"
        if not options.optimise:
            return "none"
        return "searched" if options.beam and self.setup.is_runnable and self.setup.device.is_timed else "recipe"

    def under(self, setup: Setup) -> Run:
        """A copy of this run, with the same graph and inputs, that is compiled under another setup."""
        other = copy.copy(self)
        other.repeats = []
        if setup == self.setup:
            other.compile_seconds = None
            return other
        if self.group and setup.device is not self.setup.device:
            raise CannotRun(f"work on {self.group.name} cannot move to {setup.device.name}. Shard its tensors there.")
        start, graph = time.perf_counter(), self.schedule.graph
        other.setup, other._scratch_plan = setup, None
        if setup.device is not self.setup.device and self.inputs is not None:
            other.inputs = [copy_to(setup.device, buffer) for buffer in self.inputs]
        if setup.is_runnable:
            if self.group:
                executable = self._first_executable.with_options(setup.options, setup.threads)
            else:
                executable = Executable(graph, setup.device, setup.options, setup.threads)
            other.executable = executable.tuned(self.scalars, other.inputs, self.kept)
            other.setup = setup._replace(options=other.executable.asked)  # with any choices of a search
            _ = other.executable.binary
            other.schedule = other.executable.schedule
        else:
            other.executable, other.schedule = None, compile_graph(graph, setup.target, setup.options)
        for cached in ("memory", "rewrite_log", "descriptions"):
            vars(other).pop(cached, None)
        other._pinned = other._steps_pinned_now()
        other.origins = Provenance(other.schedule, self.origins.recorded, self.origins.scope)
        other.compile_seconds = time.perf_counter() - start
        return other

    @cached_property
    def descriptions(self) -> Descriptions:
        return Descriptions(self.origins)

    @cached_property
    def memory(self) -> MemoryPlan[Node]:
        """The memory plan of the user's launch, by node."""
        homes = self.schedule.homes
        results = [homes[position] for position in self.kept if position in homes]
        return self.schedule.plan_memory(results, self.donated, len(self.input_bytes))

    @property
    def has_values(self) -> bool:
        """Whether a launch gives results that can be read."""
        return self.executable is not None and self.setup.device.has_values

    @property
    def can_launch(self) -> bool:
        return self.executable is not None and self.inputs is not None and self.setup.device.is_timed

    @property
    def _exact_options(self) -> Options:
        """Options that give these very kernels, whatever has been pinned or searched for since."""
        opts = tuple(enumerate(show_opts(call.kernel.opts) for call in self.schedule.calls))
        return replace(self.setup.options, opts=opts, beam=0)

    @property
    def scratch_plan(self) -> Plan:
        """A plan for these same kernels that donates no input, so that it can be launched any number of times."""
        if (executable := self.executable) is None:
            raise CannotRun(f"code for {self.setup.target.name} is shown, not run.")
        if self._scratch_plan is None or self._pins_seen != pins.changes:
            if pins.opts or executable.options.beam or isinstance(executable, GuestExecutable):
                executable = executable.with_options(self._exact_options, executable.threads)
            self._scratch_plan = executable.plan(frozenset(self.kept).intersection(executable.binary.homes))
            self._pins_seen = pins.changes
        return self._scratch_plan

    @property
    def scratch_bytes(self) -> int:
        """The size of the results of a launch of the `scratch_plan`."""
        return sum(map(nbytes_of, {self.schedule.homes[at] for at in self.kept if at in self.schedule.homes}))

    def held_inputs(self) -> Sequence[Buffer]:
        if self.inputs is None:
            raise CannotRun("this report has let go of its inputs. Run the cell that made it again.")
        return self.inputs

    def launch_again(self) -> tuple[Seconds, list[Buffer]]:
        """Time one more launch, which no counter or observer sees, and give its scratch results."""
        launch = self.scratch_plan.prepare(self.held_inputs(), self.scalars)
        outcome = launch.job.run_timed()
        if isinstance(outcome, Fault):
            raise CannotRun("its indices have been overwritten since it ran, and are now out of range.")
        return Seconds.of(launch.plan, outcome), launch.results

    def measure(self, sizes: Iterable[Size], scalars: Sequence[Number]) -> tuple[int, ...]:
        """The values that symbolic sizes have in a launch with these scalars."""
        return measuring(name_values(self.schedule.graph.variables, scalars))(sizes)

    @cached_property
    def rewrite_log(self) -> RewriteLog:
        """Every rewrite from graph to source. The graph is compiled again, since the launch may have used the cache.

        A kernel that several layers share is logged once.
        """
        first = {call.kernel.source: step for step, call in reversed(list(enumerate(self.schedule.calls)))}
        return self.rewrite_log_of(frozenset(first.values()))

    def rewrite_log_of(self, steps: frozenset[int]) -> RewriteLog:
        """Compile the graph again, logging the graph's rewrites and those of the kernels at these steps."""
        with logging_rewrites(only=steps) as log:
            with_collector_paused(partial(compile_graph, self.schedule.graph, self.setup.target, self._exact_options))
        return log


class RecordedLaunch(NamedTuple):
    """One launch of a run. `seconds` is None if it was not timed, as after compiling again under another setup."""

    run: Run
    scalars: Sequence[Number]
    finished: float  # since the report began
    seconds: Seconds | None
