"""What the compiler delivers: a `Schedule` of `Call`s, each of which launches a `CompiledKernel`.

These hold the IR at every level, for reports to show. `Schedule.flattened` gives the same as the records of `binary`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from textwrap import indent
from typing import Any

from nbgrad.compile.binary import BinaryBoundary, BinaryCall, Check, KernelBinary, Phase, ScheduleBinary, Source
from nbgrad.compile.fusion.costs import COSTS
from nbgrad.compile.fusion.regions import Boundary
from nbgrad.compile.fusion.stages import Reason
from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import INDEX, Number
from nbgrad.compile.ir.graph import Allowed, Graph
from nbgrad.compile.ir.grid import Grid, grid_of, iterations_of
from nbgrad.compile.ir.kernel import STATUS, Array, Kernel, Memory, Stage, loads_in
from nbgrad.compile.ir.loops import Procedure, task_loop
from nbgrad.compile.ir.node import Axis, Node, Role, walk
from nbgrad.compile.ir.op import ELEMENTWISE, Op
from nbgrad.compile.ir.regions import ENDLESS, inside_bodies
from nbgrad.compile.ir.sharding import Split
from nbgrad.compile.ir.size import Size, capacity, product
from nbgrad.compile.memory import MemoryPlan, nbytes_of, plan_memory
from nbgrad.compile.opts.apply import Opt
from nbgrad.compile.recipes.stacks import stacked_axis
from nbgrad.compile.render.c_values import passed_as
from nbgrad.compile.render.wgsl import may_be_cut_short
from nbgrad.compile.sharding.exchanges import Exchange
from nbgrad.compile.target import Target


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """One kernel on its way down. Many calls, of many schedules, may share it."""

    target: Target
    formula: Kernel
    opts: tuple[Opt, ...]
    optimised: Kernel  # after the opts
    loops: Procedure  # as the opts shape them, and still fit to read
    source: Source
    lowered: Procedure  # what the source spells

    @cached_property
    def binary(self) -> KernelBinary:
        """The plain record that a launch reads, still without a device's code."""
        if self.target.gpu:
            phases = [
                Phase(grid.blocks, grid.threads, True, shared_bytes=grid.shared_bytes)
                if may_be_cut_short(phase.body, self.target)
                else Phase(grid.blocks, grid.threads, grid.checks, iterations_of(phase.body), grid.shared_bytes)
                for grid, phase in zip(self.grids, self.lowered.phases, strict=True)
            ]
        else:
            checking = {number for number, stage in enumerate(self.optimised.roots) if STATUS in stage.arrays_written}
            phases = [Phase((tasks, 1, 1), checks=number in checking) for number, tasks in enumerate(self.tasks)]
        arrays = [array.nbytes for array in (*self.formula.inputs, *self.formula.outputs, *self.workspace)]
        payload = self.formula.payload if isinstance(self.formula, Custom) else None
        return KernelBinary(
            self.formula.name,
            " ".join(map(str, self.opts)),
            self.source,
            tuple(phases),
            tuple(arrays),
            tuple(array.nbytes for array in self.workspace),
            tuple(x.dtype if x.dtype.is_narrow_float else passed_as(x) for x in self.loops.variables),
            tuple(self.shares),
            self.flops,
            self.bytes,
            self.work,
            self.has_fixed_work,
            payload is not None,
            payload,
        )

    @property
    def tasks(self) -> tuple[int, ...]:
        """On a CPU, how many each phase has."""
        return tuple(loop.axis.limit if (loop := task_loop(phase)) else 1 for phase in self.lowered.phases)

    @cached_property
    def grids(self) -> tuple[Grid, ...]:
        """On a GPU, each phase's launch."""
        return tuple(map(grid_of, self.lowered.phases)) if self.target.gpu else ()

    @cached_property
    def shares(self) -> list[tuple[int, int]]:
        """The (input, output) pairs that may be one buffer."""
        return [
            (which_input, which_output)
            for which_output, result in enumerate(self.formula.outputs)
            for which_input, source in enumerate(self.formula.inputs)
            if _may_share(self.optimised, source, result)
        ]

    @property
    def workspace(self) -> list[Array]:
        """The scratch arrays that its phases share, and that the caller provides."""
        return [array for array in self.loops.arrays if array.memory is Memory.SCRATCH]

    @cached_property
    def flops(self) -> Size:
        """Arithmetic operations in the formula. A function such as exp counts as one."""
        total: Size = 0
        for stage in self.formula.stages:
            results = product(axis.extent for axis in _evaluated_along(stage) if axis.role is not Role.REDUCING)
            terms = product(axis.extent for axis in stage.axes_that_are(Role.REDUCING))
            each_term = 0 if stage.is_fallback else count_operations(stage.terms) + bool(stage.fold)
            total = total + results * (count_operations(stage.results) + terms * each_term)
        return total

    @cached_property
    def bytes(self) -> Size:
        """The least that it must read and write: each array once, or as much of it as the loops reach."""
        reached: dict[Array, list[Size]] = {}
        for stage in self.formula.stages:
            for access in (*stage.loads, *(write.array.load(*write.position) for write in stage.writes)):
                reached.setdefault(access.argument(Array), []).append(product(axis.extent for axis in access.axes))
        total: Size = 0
        for array in (*self.formula.inputs, *self.formula.outputs):
            whole, touched = product(array.shape), sum(reached.get(array, []))
            total = total + (touched if capacity([touched]) <= capacity([whole]) else whole) * array.dtype.itemsize
        return total

    @property
    def has_fixed_work(self) -> bool:
        """Whether every launch takes about as long."""
        return isinstance(self.flops + self.bytes, int)

    @cached_property
    def work(self) -> int:
        """A rough count of additions that would take as long, at the largest sizes."""
        total = 0
        for stage in self.formula.stages:
            arithmetic = sum(COSTS[node.op] for node in walk(stage.terms or stage.results) if node.dtype is not INDEX)
            axes = stage.axes_that_are(Role.PARALLEL) if stage.is_fallback else _evaluated_along(stage)
            total += capacity(axis.extent for axis in axes) * (1 + len(stage.loads) + arithmetic)
        return total


def _evaluated_along(stage: Stage) -> list[Axis]:
    """A stack's formula holds the work of all of its results, so it counts once for them."""
    stacked = None if stage.fold else stacked_axis(stage)
    return [axis for axis in stage.axes if axis != stacked]


def _may_share(kernel: Kernel, source: Array, result: Array) -> bool:
    """Whether each element of `source` is last read before, or by, the very statement that overwrites it."""
    # A compiler of the C family assumes that arrays of different types are apart.
    if source.nbytes != result.nbytes or source.dtype is not result.dtype:
        return False
    writers = [stage for stage in kernel.stages if result in stage.arrays_written]
    begins = kernel.stages.index(writers[0])
    for reader in kernel.stages:
        if source not in reader.arrays_read or kernel.stages.index(kernel.root_of(reader)) < begins:
            continue
        if writers != [reader] or reader.axes_that_are(Role.ORDERED):
            return False
        (write,) = (write for write in reader.writes if write.array == result)
        if any(load.arg == source for load in loads_in(reader.terms)):
            return False
        read = {source.address(load.inputs) for load in reader.loads if load.arg == source}
        if any(address is not result.address(write.position) for address in read):
            return False
    return True


def count_operations(roots: tuple[Node, ...]) -> int:
    counted = (node for node in walk(roots) if node.op in ELEMENTWISE and node.op not in (Op.CAST, Op.BITCAST))
    return sum(node.inputs[-1].dtype is not INDEX for node in counted)


@dataclass(frozen=True)
class Call:
    """One launch. Its inputs and outputs are graph nodes, in the order of the kernel's arrays.

    After a custom kernel's own inputs come those that its kept outputs start as.
    """

    formula: Kernel
    target: Target
    opts: tuple[Opt, ...] | None  # None leaves them to the recipe
    without: frozenset[str]  # the rules that are switched off
    compile: Callable[..., CompiledKernel]  # of those four
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    reasons: tuple[Reason, ...]  # for storing each output
    attribute: Callable[[], frozenset[int]]  # finds `positions`, which only reports need
    base: Node | None = None  # what the first output holds before the kernel updates it
    faults: tuple[Node, ...] = ()  # its checks, by their number in the status word
    #: The values of those of the kernel's variables that are not the graph's: see `fusion.deduplication`.
    literals: Mapping[Node, Number | Node] = field(default_factory=dict)

    @cached_property
    def kernel(self) -> CompiledKernel:
        """The formula lowered to source. A launch does not ask for this if the cache has the kernel's binary."""
        return self.compile(self.formula, self.target, self.opts, self.without)

    @cached_property
    def positions(self) -> frozenset[int]:
        """The user's operations that it carries out."""
        return self.attribute()

    @property
    def passed(self) -> list[Number | Node]:
        """For each of the kernel's variables, a number or one of the graph's variables."""
        return [self.literals.get(variable, variable) for variable in self.formula.variables]

    def scalars(self, values: Mapping[Node, Number]) -> list[Number]:
        """What the kernel is passed, given the values of the graph's variables. A loop is on its first trip."""
        return [values.get(given, 0) if isinstance(given, Node) else given for given in self.passed]

    @property
    def arguments(self) -> tuple[Node, ...]:
        """The node that each of the kernel's input and output arrays holds."""
        return *self.inputs[: len(self.formula.inputs)], *self.outputs

    @property
    def starts(self) -> dict[Node, Node]:
        """For each output that the kernel updates, what it holds before."""
        formula = self.formula
        if isinstance(formula, Custom):
            bases = zip(formula.kept, self.inputs[len(formula.inputs) :], strict=True)
            return {self.outputs[number]: base for number, base in bases}
        return {} if self.base is None else {self.outputs[0]: self.base}

    @property
    def may_fail_midway(self) -> bool:
        """Whether it checks indices as it writes, or may be stopped in a loop. A formula's checks all come first."""
        return isinstance(custom := self.as_written, Custom) and custom.may_fail_midway

    @property
    def as_written(self) -> Kernel:
        """The formula or, for a hand-written kernel with opts, what its function gives with those settings."""
        return self.kernel.optimised if self.opts and isinstance(self.formula, Custom) else self.formula


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    calls: tuple[Call, ...]
    #: For each position whose value is in a buffer at some time, the input or the call's output that holds it.
    homes: Mapping[int, Node]
    #: The positions that each node of the simplified graph stands for.
    origins: Mapping[Node, frozenset[int]]
    #: On several devices, each runs all of the calls on its own parts, and they take these steps together.
    exchanges: tuple[Exchange, ...] = ()
    #: How each position that has a home is split among them, or None where it is replicated.
    splits: Mapping[int, Split | None] = field(default_factory=dict)
    #: Calls that read only weights. They run before the first launch, and again after a weight is written to.
    prologue: tuple[Call, ...] = ()
    #: Where each region begins and ends. The calls between the two run once for each of its trips.
    boundaries: tuple[Boundary, ...] = ()

    @cached_property
    def steps(self) -> list[Call | Boundary]:
        """The calls, with the boundaries among them."""
        steps: list[Call | Boundary] = [*self.calls]
        for boundary in reversed(self.boundaries):
            steps.insert(boundary.before, boundary)
        return steps

    @cached_property
    def entries(self) -> list[tuple[Boundary, ...]]:
        """For each call, the entries of the regions that it is in, from the outermost."""
        found, entered = [], tuple[Boundary, ...]()
        for step in self.steps:
            if isinstance(step, Call):
                found.append(entered)
            else:
                entered = (*entered, step) if step.is_entry else entered[:-1]
        return found

    def trips(self, step: int) -> Size:
        """How often one launch runs a call. A while_loop's body counts once, since only data can tell how often."""
        return product(entry.region.length for entry in self.entries[step] if entry.region.length != ENDLESS)

    @cached_property
    def prepared(self) -> list[Node]:
        """What the prologue stores for the other calls."""
        read = {node for step in self.steps for node in step.inputs} if self.prologue else set()
        return [node for call in self.prologue for node in call.outputs if node in read]

    @property
    def last_uses(self) -> dict[Node, int]:
        """The last call that needs each stored node. A step between two calls counts as the start of the second."""
        last = {node: number for number, call in enumerate(self.calls) for node in (*call.outputs, *call.inputs)}
        between: list[Exchange | Boundary] = [*self.exchanges, *self.boundaries]
        for step in between:
            last |= {node: max(last.get(node, 0), step.before) for node in (*step.outputs, *step.inputs)}
        return last

    @cached_property
    def _kernel_numbers(self) -> list[int]:
        """For each call, and then each of the prologue's, the number of the first that has the same kernel."""
        first: dict[tuple[int, object], int] = {}
        calls = enumerate(self.calls + self.prologue)
        return [first.setdefault((id(call.formula), call.opts), number) for number, call in calls]

    @cached_property
    def distinct_calls(self) -> list[Call]:
        """The first call of each kernel."""
        calls = self.calls + self.prologue
        return [calls[number] for number in dict.fromkeys(self._kernel_numbers)]

    @cached_property
    def numbers(self) -> dict[Node, int]:
        """The number that each stored node has in the flattened schedule. An input has that of its slot."""
        numbers = {node: node.argument(int) for node in self.graph.nodes if node.op is Op.INPUT}
        fresh = count(self.graph.inputs)
        steps: list[Call | Exchange | Boundary] = [*self.steps, *self.prologue, *self.exchanges]
        for step in steps:
            for node in (*step.inputs, *step.outputs):
                if node not in numbers:
                    numbers[node] = node.argument(int) if node.op is Op.INPUT else next(fresh)
            if isinstance(step, Boundary):
                numbers |= {alias: numbers[node] for alias, node in step.aliases.items()}
        return numbers | {home: home.argument(int) for home in self.homes.values() if home.op is Op.INPUT}

    def flattened(self, kernels: Sequence[KernelBinary] | None = None) -> ScheduleBinary:
        """The schedule as plain data, with a binary for each of the `distinct_calls`."""
        numbers, variables = self.numbers, self.graph.variables
        kernel_at = {first: place for place, first in enumerate(dict.fromkeys(self._kernel_numbers))}
        # The launch's own scalars come first, and then each literal with its variable.
        scalars: dict[tuple[Node, Any], int] = {(variable, None): place for place, variable in enumerate(variables)}
        for boundary in self.boundaries:  # a counter is a literal 0, which the launch changes
            scalars.setdefault((boundary.region.counter, None), len(scalars))

        def numbered(nodes: Iterable[Node]) -> tuple[int, ...]:
            return tuple(map(numbers.__getitem__, nodes))

        calls = []
        for call, first in zip(self.calls + self.prologue, self._kernel_numbers, strict=True):
            pairs = zip(call.formula.variables, call.passed, strict=True)
            keys = [(given, None) if isinstance(given, Node) else (variable, given) for variable, given in pairs]
            passed = tuple(scalars.setdefault(key, len(scalars)) for key in keys)
            starts = tuple((numbers[output], numbers[base]) for output, base in call.starts.items())
            tensors = numbered(call.inputs), numbered(call.outputs), starts
            calls.append(BinaryCall(kernel_at[first], *tensors, passed, self._checks_of(call), call.may_fail_midway))
        steps: list[BinaryCall | BinaryBoundary] = [*calls[: len(self.calls)]]
        for boundary in reversed(self.boundaries):
            moves = tuple((numbers[carry], numbers[value]) for carry, value in boundary.moves.items())
            limit, counter = boundary.limit, scalars[boundary.region.counter, None]
            bounds = boundary.region.length, None if limit is None else numbers[limit]
            tensors = numbered(boundary.inputs), numbered(boundary.outputs), moves
            steps.insert(boundary.before, BinaryBoundary(boundary.is_entry, *tensors, counter, *bounds))
        inside = inside_bodies(self.graph.results) if self.graph.has_loops else ()
        sizes = {number: nbytes_of(node) for node, number in numbers.items()}
        return ScheduleBinary(
            tuple([call.kernel.binary for call in self.distinct_calls] if kernels is None else kernels),
            tuple(steps),
            tuple(
                (exchange.before, numbered(exchange.inputs), numbered(exchange.outputs)) for exchange in self.exchanges
            ),
            self.graph.inputs,
            tuple(sizes.get(number, 0) for number in range(max(sizes, default=-1) + 1)),
            {at: numbers[home] for at, home in self.homes.items() if self.graph.nodes[at] not in inside},
            self.graph.outputs,
            variables,
            tuple(0 if value is None else value for _, value in scalars)[len(variables) :],
            tuple(variable.dtype for variable, _ in scalars),
            self.calls[0].target.alignment if self.calls else 1,
            tuple(calls[len(self.calls) :]),
            numbered(self.prepared),
        )

    def _checks_of(self, call: Call) -> tuple[Check, ...]:
        if isinstance(custom := call.as_written, Custom):
            return tuple(Check(IndexError, message) for message in custom.checks)
        checks = []
        for fault in call.faults:
            _, size, problem = fault.argument(Allowed)
            position = min(self.origins.get(fault, ()), default=None)
            message = problem or "index {index} is out of range for an axis of size {size}"
            checks.append(Check(RuntimeError if problem else IndexError, message, size, position))
        return tuple(checks)

    def plan_memory(
        self, results: Iterable[Node], donated: frozenset[int], inputs: int | None = None
    ) -> MemoryPlan[Node]:
        """The memory plan, by node and not by number, for a launch that may be given more `inputs` than it reads."""
        flat = self.flattened()
        plan = plan_memory(flat, [self.numbers[node] for node in results], donated, inputs)
        held = {*self.last_uses, *self.homes.values()}  # on several devices, parts of the graph's inputs and not those
        held.update(*(boundary.aliases for boundary in self.boundaries))
        places = {node: plan.places[at] for node, at in self.numbers.items() if at in plan.places and node in held}
        return MemoryPlan(
            places, plan.workspaces, plan.copies, plan.allocations, plan.overwritten, plan.first_overwrite
        )

    def __str__(self) -> str:
        steps = [(-1, f"# {call.formula.name}, once\n{call.formula}") for call in self.prologue]
        steps += [(exchange.before, f"# {exchange}") for exchange in self.exchanges]
        depth = 0
        for boundary in self.boundaries:
            depth += 1 if boundary.is_entry else -1
            steps.append((boundary.before, indent(f"# {boundary}", "    " * (depth - boundary.is_entry))))
        for at, (call, entries) in enumerate(zip(self.calls, self.entries, strict=True)):
            steps.append((at, indent(f"# {call.formula.name}\n{call.formula}", "    " * len(entries))))
        return "\n\n".join(text for _, text in sorted(steps, key=lambda step: step[0]))
