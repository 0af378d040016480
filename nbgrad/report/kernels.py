"""One launch of one kernel, as a report shows it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from statistics import median
from typing import NamedTuple

from nbgrad.compile.ir.log import RewriteLog
from nbgrad.compile.memory import nbytes_of
from nbgrad.compile.opts.apply import show_opts
from nbgrad.compile.render.dialects import assembly_of
from nbgrad.compile.render.sass import machine_code
from nbgrad.compile.schedule import Call
from nbgrad.devices.simulator.device import SimulatorDevice
from nbgrad.devices.simulator.traffic import Traffic
from nbgrad.report.descriptions import Description
from nbgrad.report.diagnosis import diagnose
from nbgrad.report.diagnosis.findings import Diagnosis, Profile
from nbgrad.report.origins import SourceLine
from nbgrad.report.roofline import Speed
from nbgrad.report.run import CannotRun, RecordedLaunch, Run
from nbgrad.report.timing import Timing

_assembly, _machine_code = lru_cache(maxsize=64)(assembly_of), lru_cache(maxsize=64)(machine_code)


class LaunchShape(NamedTuple):
    """One of a kernel's launches on a GPU."""

    blocks: int
    threads: int  # in each block
    grid: tuple[int, int, int]  # the blocks along each axis
    shared_bytes: int  # for each block


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class KernelLaunch:
    """A kernel at every level, with where it came from and how long it took.

    >>> from nbgrad import Tensor, capture
    >>> x = Tensor([1.0, 2.0, 3.0])
    >>> with capture() as report:
    ...     total = (x * x).sum().realize()
    >>> kernel = report.kernels[0]
    >>> kernel.device, kernel.flops, kernel.bytes, kernel.tensors
    ('CPU', 6, 16, {'a': 'x', 'out': 'total'})
    """

    launch: RecordedLaunch
    step: int  # its place in its schedule

    @property
    def run(self) -> Run:
        return self.launch.run

    @property
    def call(self) -> Call:
        return self.run.schedule.calls[self.step]

    @property
    def name(self) -> str:
        """What it does in the user's words, such as `conv2d_relu`, `linear_weight_grad` or `adam_update`."""
        return self.description.name

    @property
    def layer(self) -> str:
        """The path to the layer that it belongs to, such as `net.conv2`, or nothing."""
        return self.description.layer

    @property
    def description(self) -> Description:
        return self.run.descriptions[self.step]

    @property
    def device(self) -> str:
        return self.run.setup.device.name

    @property
    def formula(self) -> str:
        return str(self.call.kernel.formula)

    @property
    def opts(self) -> str:
        """The opts that shaped its loops, as `--opt` reads them."""
        return show_opts(self.call.kernel.opts)

    @property
    def loops(self) -> str:
        return str(self.call.kernel.loops)

    @property
    def source(self) -> str:
        return self.call.kernel.source.text

    @property
    def assembly(self) -> str:
        kernel = self.call.kernel
        return "" if kernel.binary.is_raw else _assembly(self.source, kernel.target)  # raw source compiles in a child

    @property
    def machine_code(self) -> str:
        """The SASS that its PTX becomes, for an NVIDIA GPU, where NVIDIA's disassembler is installed."""
        kernel = self.call.kernel
        return "" if kernel.binary.is_raw else _machine_code(self.source, kernel.target)

    @property
    def traffic(self) -> list[Traffic]:
        """Where the simulator ran it, what its reads and writes of each array would cost on a GPU."""
        run, kernel = self.run, self.call.kernel
        if not isinstance(device := run.setup.device, SimulatorDevice):
            return []
        if kernel not in device.traffic and run.executable is not None:
            with suppress(CannotRun):  # it was compiled again, with other opts, and nothing times the simulator
                run.launch_again()
        return device.traffic.get(kernel, [])

    @property
    def flops(self) -> int:
        """The arithmetic operations in its formula. A function such as exp counts as one."""
        flops = self.call.kernel.flops
        return flops if isinstance(flops, int) else self.run.measure([flops], self.launch.scalars)[0]

    @property
    def bytes(self) -> int:
        """The least that it must read and write."""
        nbytes = self.call.kernel.bytes
        return nbytes if isinstance(nbytes, int) else self.run.measure([nbytes], self.launch.scalars)[0]

    @property
    def stored_bytes(self) -> int:
        """The size of its results."""
        return sum(map(nbytes_of, self.call.outputs))

    @property
    def seconds(self) -> float | None:
        """Its run time: the median, if it was repeated, and None if its code was only shown."""
        return median(samples) if (samples := self.samples) else None

    @property
    def samples(self) -> list[float]:
        measured = self.run.repeats or ([self.launch.seconds] if self.launch.seconds else [])
        if not self.run.schedule.boundaries:
            return [seconds.kernels[self.step] for seconds in measured]
        return [x.kernels[self.step] / x.trips[self.step] for x in measured if x.trips[self.step]]

    @property
    def trips(self) -> int:
        """How often it ran, which only a loop makes other than once. Its work and its time are those of one trip."""
        if not self.run.schedule.boundaries:
            return 1
        if seconds := self.launch.seconds or next(iter(self.run.repeats), None):
            return seconds.trips[self.step]
        return self.run.measure([self.run.schedule.trips(self.step)], self.launch.scalars)[0]

    @property
    def lines(self) -> tuple[SourceLine, ...]:
        """The user's lines that it carries out, each with its `filename`, `number` and `text`."""
        return self.run.origins.lines(self.call.positions)

    @property
    def reason(self) -> str:
        """Why the kernel ends where it does."""
        sentences = dict.fromkeys(map(self.run.origins.explain, self.call.reasons))
        return " ".join(sentences) or "It checks indices, and stores nothing."

    @property
    def tensors(self) -> dict[str, str]:
        """For each array in its formula, which of the user's tensors that is."""
        formula, origins = self.call.kernel.formula, self.run.origins
        pairs = zip((*formula.inputs, *formula.outputs), self.call.arguments, strict=True)
        return {array.name: origins.name(node) or origins.mention(node) for array, node in pairs}

    @property
    def launches(self) -> list[LaunchShape]:
        """On a GPU, the grids that it is launched as, one after another. On a CPU there are none."""
        return [LaunchShape(prod(x.blocks), x.threads, x.blocks, x.shared_bytes) for x in self.call.kernel.grids]

    @property
    def diagnosis(self) -> Diagnosis:
        """What bounds its speed, the evidence for that, and what to try."""
        return self.diagnosed_at(self.seconds)

    def diagnosed_at(self, seconds: float | None) -> Diagnosis:
        """Its diagnosis for a given time or, with None, from its code alone."""
        setup = self.run.setup
        speed = None if seconds is None else Speed.of(self.flops, self.bytes, seconds, setup.device, setup.threads)
        threads = setup.threads if setup.is_runnable else setup.target.cores
        kernel, inputs = self.call.kernel, self.call.inputs
        return diagnose(Profile(kernel, lambda: self.assembly, threads, seconds, speed, self.tensors, inputs))

    def rewrite_log(self) -> RewriteLog:
        """Compile the kernel again, and log each rewrite."""
        return self.run.rewrite_log_of(frozenset({self.step}))

    def __repr__(self) -> str:
        return f"<kernel {self.name} on {self.device}>"


@dataclass(frozen=True, eq=False)
class Row:
    """A row of a report's table: the launches of one kernel from the same lines. `number` is the first one's."""

    number: int
    launches: list[KernelLaunch]
    _diagnoses: dict[bool, Diagnosis] = field(default_factory=dict)

    def diagnosis(self, timed: bool) -> Diagnosis:
        if timed not in self._diagnoses:
            self._diagnoses[timed] = self.kernel.diagnosed_at((self.median or self.kernel.seconds) if timed else None)
        return self._diagnoses[timed]

    @property
    def kernel(self) -> KernelLaunch:
        return self.launches[0]

    @cached_property
    def count(self) -> int:
        """How often the kernel ran, with each trip of a loop."""
        return sum(kernel.trips for kernel in self.launches)

    @cached_property
    def flops(self) -> int:
        return sum(kernel.flops * kernel.trips for kernel in self.launches)

    @cached_property
    def bytes(self) -> int:
        return sum(kernel.bytes * kernel.trips for kernel in self.launches)

    @cached_property
    def seconds(self) -> float:
        """The time of all its launches together, or 0 if they were not run."""
        return seconds_of(self.launches)

    @cached_property
    def median(self) -> float | None:
        """The time of a typical launch, if they all do the same work. Its speed and diagnosis come from this."""
        is_uniform = len({(kernel.flops, kernel.bytes) for kernel in self.launches}) == 1
        return self.timing.median if self.timing and is_uniform else None

    @cached_property
    def timing(self) -> Timing | None:
        """The time of one launch."""
        distinct = {_measurement(kernel): kernel for kernel in self.launches}
        samples = [sample for kernel in distinct.values() for sample in kernel.samples]
        return Timing.of(samples) if samples else None


def seconds_of(launches: Iterable[KernelLaunch]) -> float:
    """The time of some launches together. A median is found once for all those that share their samples."""
    medians: dict[object, float] = {}
    total = 0.0
    for kernel in launches:
        if (key := _measurement(kernel)) not in medians:
            medians[key] = kernel.seconds or 0.0
        total += medians[key] * kernel.trips
    return total


def _measurement(kernel: KernelLaunch) -> object:
    """A key that is equal for launches with the same samples: those of a repeated run share its repeats."""
    return (kernel.run, kernel.step) if kernel.run.repeats else kernel
