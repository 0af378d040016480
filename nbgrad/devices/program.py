"""A graph compiled for a device, and the running of it."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbgrad.compile.interpret.graph import measuring, name_values
from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import Number
from nbgrad.compile.ir.graph import Allowed, Graph
from nbgrad.compile.ir.node import Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size
from nbgrad.compile.memory import nbytes_of, plan_memory
from nbgrad.compile.opts.text import show_opts
from nbgrad.compile.rules.checks import decode_status
from nbgrad.compile.schedule import Call, Schedule
from nbgrad.compile.target import Options
from nbgrad.devices import settings
from nbgrad.devices.buffer import Buffer
from nbgrad.devices.counters import GlobalCounters
from nbgrad.devices.debug import print_launch
from nbgrad.devices.device import Copy, Device, Dispatch, Fault, Job, Routine, Script
from nbgrad.devices.loading import load
from nbgrad.devices.observers import Launched, current_observers
from nbgrad.devices.pins import pins
from nbgrad.devices.raw.routine import raw_launch_of
from nbgrad.devices.site import Site

if TYPE_CHECKING:
    from nbgrad.devices.sharding.group import Group

Sites = Callable[[], Sequence[Site]]


def _with_collector_paused(work: Callable[[], Schedule]) -> Schedule:
    """Compiling makes many objects and few cycles, so the collector would spend much of the time for nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if was_enabled:
            gc.enable()


class Program:
    """A compiled graph. `stored` holds the positions whose values the schedule stores anyway, outputs included."""

    #: The devices that run it together, if there are several.
    group: Group | None = None

    def __init__(self, graph: Graph, device: Device, options: Options, threads: int) -> None:
        from nbgrad.compile.pipeline import compile_graph  # the passes would be a third of `import nbgrad`

        start = time.perf_counter()
        self.graph, self.device, self.options, self.threads = graph, device, options, threads
        self.schedule = _with_collector_paused(lambda: compile_graph(graph, device.target, options))
        self.stored = frozenset(self.schedule.homes)
        self.inputs = 1 + max((node.argument(int) for node in graph.nodes if node.op is Op.INPUT), default=-1)
        kernels = [call.kernel for call in self.schedule.calls]
        self.totals: tuple[Size, Size] = sum(one.flops for one in kernels), sum(one.bytes for one in kernels)
        self.compile_seconds = time.perf_counter() - start
        #: The kernels that no cache had, once the program is built.
        self.built: int | None = None
        self.has_run = False

    def build(self) -> None:
        """Have the device turn each kernel's source into code. Nothing does this until the program is to run."""
        if self.built is None:
            start = time.perf_counter()
            kernels = dict.fromkeys(call.kernel for call in self.schedule.calls)
            self.built = sum(not self.device.build(kernel) for kernel in kernels if not raw_launch_of(kernel))
            self.compile_seconds += time.perf_counter() - start

    def tuned(self, scalars: Sequence[Number]) -> Program:
        """This program or, where pins or a search have other opts for its kernels, one that is given those."""
        options, device = self.options, self.device
        if not options.optimise or not (options.beam or pins.opts):
            return self
        from nbgrad.devices.search import best_opts

        given, values = dict(options.opts), dict(zip(self.graph.variables, scalars, strict=True))
        for number, call in enumerate(self.schedule.calls):
            kernel, opts = call.kernel, pins.opts.get((call.kernel.formula, device.name))
            if opts is None and options.beam and number not in given:
                opts = best_opts(kernel, device, self.threads, options.beam, call.scalars(values))
            if opts is not None and opts != kernel.opts:
                given.setdefault(number, show_opts(opts))
        if given == dict(options.opts):
            return self
        return self.with_options(replace(options, opts=tuple(sorted(given.items())), beam=0), self.threads)

    def with_options(self, options: Options, threads: int) -> Program:
        """The same graph, compiled again for the same device or devices."""
        return Program(self.graph, self.device, options, threads)

    def plan(self, keep: frozenset[int], donated: frozenset[int]) -> Plan:
        """Plan memory so that the stored positions in `keep` outlive the run. Inputs in `donated` may be reused."""
        return Plan(self, tuple(dict.fromkeys([*self.graph.outputs, *sorted(keep)])), donated)

    def measure(self, sizes: Iterable[Size], scalars: Sequence[Number]) -> tuple[int, ...]:
        """The values that sizes have in a launch with these scalars."""
        return measuring(name_values(self.graph.variables, scalars))(sizes)


class Plan:
    """A program with its memory planned. `positions` are those that a launch gives results for."""

    def __init__(self, program: Program, positions: tuple[int, ...], donated: frozenset[int]) -> None:
        schedule = program.schedule
        if any(raw_launch_of(call.kernel) for call in schedule.calls):
            donated = frozenset()  # raw source can fail at any point, and the inputs must outlive that
        self.program, self.positions, self.donated = program, positions, donated
        results = [schedule.homes[position] for position in positions]
        self.memory = memory = plan_memory(schedule, program.inputs, results, donated)
        self.result_buffers = [memory.places[node].buffer for node in results]
        #: For each command, the call that it is, or that it makes ready for.
        self.calls: list[Call] = []
        self.script = self._write_script()
        self._routine: Routine | None = None
        self._tuned: Plan | None = None
        self._pins_seen = -1
        # Most small schedules have no use for an arena, and every microsecond of their launch counts.
        self._allocate, self._sizes = program.device.allocate, memory.allocations
        self._no_arena = [] if self._sizes[-1] else [self._allocate(0)]
        self._sizes = self._sizes[: len(self._sizes) - len(self._no_arena)]

    def _write_script(self) -> Script:
        memory, variables = self.memory, self.program.graph.variables
        # The launch's own scalars come first, and then each literal with its variable.
        numbers: dict[tuple[Node, Any], int] = {(variable, None): number for number, variable in enumerate(variables)}
        commands: list[Dispatch | Copy] = []
        first_overwrite = None
        for number, (call, workspace) in enumerate(zip(self.program.schedule.calls, memory.workspaces, strict=True)):
            for output, base in call.starts.items():
                if memory.places[base] != memory.places[output]:
                    commands.append(Copy(memory.places[base], memory.places[output], nbytes_of(base)))
            if number == memory.first_overwrite:
                first_overwrite = len(commands)
            places = (*(memory.places[node] for node in call.arguments), *workspace)
            pairs = zip(call.kernel.loops.variables, call.passed, strict=True)
            keys = [(given, None) if isinstance(given, Node) else (variable, given) for variable, given in pairs]
            commands.append(Dispatch(call.kernel, places, tuple(numbers.setdefault(key, len(numbers)) for key in keys)))
            self.calls += [call] * (len(commands) - len(self.calls))
        buffers = self.program.inputs + len(memory.allocations)
        dtypes, literals = tuple(variable.dtype for variable, _ in numbers), [value for _, value in numbers]
        return Script(tuple(commands), buffers, dtypes, first_overwrite, tuple(literals[len(variables) :]))

    def prepare(self, inputs: Sequence[Buffer], scalars: Sequence[Number]) -> Launch:
        """Allocate the results, and change nothing yet."""
        if self._pins_seen != pins.changes:
            program = self.program.tuned(scalars)
            self._tuned = None if program is self.program else Plan(program, self.positions, self.donated)
            self._pins_seen = pins.changes
        if self._tuned is not None:
            return self._tuned.prepare(inputs, scalars)
        buffers = [*inputs, *map(self._allocate, self._sizes), *self._no_arena]
        if self._routine is None:
            self.program.build()
            self._routine = load(self.program.device, self.script, self.program.threads)
        launch = Launch()
        launch.plan, launch.inputs, launch.scalars = self, inputs, scalars
        launch.results = list(map(buffers.__getitem__, self.result_buffers))
        launch.job = self._routine.job(buffers, scalars)
        return launch


class Launch:
    """One run of a plan.

    `results` has a buffer for each of the plan's positions. Two may be the same buffer, and one may be an input's:
    either because the value is that input's, or because the input was donated and is overwritten.
    """

    __slots__ = ("inputs", "job", "plan", "results", "scalars")

    plan: Plan
    inputs: Sequence[Buffer]
    scalars: Sequence[Number]
    results: list[Buffer]
    job: Job

    @property
    def committed(self) -> bool:
        """Whether the results are certain to be written, even if `run` was interrupted."""
        return self.job.committed

    def run(self, sites: Sites) -> None:
        """Run the schedule. `sites` says where each position came from, and is called only for a report or an error."""
        plan, observers, debug = self.plan, current_observers(), settings.current().debug
        program = plan.program
        outcome = self.job.run_timed() if observers or debug >= 2 else self.job.run()
        if type(outcome) is Fault:
            raise self._index_error(outcome, sites)
        flops, nbytes = program.totals
        if type(flops) is not int or type(nbytes) is not int:
            flops, nbytes = program.measure(program.totals, self.scalars)
        GlobalCounters.kernel_count += len(program.schedule.calls)
        GlobalCounters.global_ops += flops
        GlobalCounters.global_mem += nbytes
        if outcome is not None:
            launched = Launched(plan, self.inputs, self.scalars, sites, outcome, not program.has_run)
            if debug >= 2:
                print_launch(launched, debug)
            for observer in observers:
                observer(launched)
        program.has_run = True

    def _index_error(self, fault: Fault, sites: Sites) -> IndexError | RuntimeError:
        program = self.plan.program
        number, index = decode_status(fault.status)
        call = self.plan.calls[fault.command]
        if isinstance(call.kernel.formula, Custom):
            return IndexError(call.kernel.formula.checks[number].replace("{index}", index, 1))
        check = call.faults[number]
        allowed = check.argument(Allowed)
        _, size = program.measure(allowed[:2], self.scalars)
        known, positions = sites(), sorted(program.schedule.origins.get(check, ()))
        site = known[positions[0]] if positions and known else None
        where = f" ({site.method} on {site.place})" if site and site.line else ""
        if allowed.problem:
            return RuntimeError(allowed.problem + where)
        return IndexError(f"index {index} is out of range for an axis of size {size}{where}")
