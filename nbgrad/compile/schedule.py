"""What the compiler delivers: kernels, at every level, and the order in which to launch them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from nbgrad.compile.fusion.costs import own_cost
from nbgrad.compile.fusion.stages import Reason
from nbgrad.compile.ir.custom import Custom
from nbgrad.compile.ir.dtype import INDEX, Number
from nbgrad.compile.ir.graph import Graph
from nbgrad.compile.ir.grid import Grid, grid_of
from nbgrad.compile.ir.kernel import Array, Kernel, Memory
from nbgrad.compile.ir.loops import Procedure
from nbgrad.compile.ir.node import Node, Role, walk
from nbgrad.compile.ir.op import ELEMENTWISE, Op
from nbgrad.compile.ir.sharding import Split
from nbgrad.compile.ir.size import Size, capacity, product
from nbgrad.compile.opts.text import Opt
from nbgrad.compile.render.source import Source
from nbgrad.compile.sharding.exchanges import Exchange
from nbgrad.compile.sharing import may_share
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
    tasks: tuple[int, ...]  # for each phase
    lowered: Procedure | None = None  # what the source spells, kept for a GPU

    @cached_property
    def grids(self) -> tuple[Grid, ...]:
        """On a GPU, each phase's launch."""
        return tuple(map(grid_of, self.lowered.phases)) if self.lowered else ()

    @cached_property
    def shares(self) -> list[tuple[int, int]]:
        """The (input, output) pairs that may be one buffer."""
        pairs = (
            (source, result) for result in enumerate(self.formula.outputs) for source in enumerate(self.formula.inputs)
        )
        return [(source[0], result[0]) for source, result in pairs if may_share(self.optimised, source[1], result[1])]

    @property
    def workspace(self) -> list[Array]:
        """The scratch arrays that its phases share, and that the caller provides."""
        return [array for array in self.loops.arrays if array.memory is Memory.SCRATCH]

    @cached_property
    def flops(self) -> Size:
        """Arithmetic operations in the formula. A function such as exp counts as one."""
        total: Size = 0
        for stage in self.formula.stages:
            points = product(axis.extent for axis in stage.axes if axis.role is not Role.REDUCING)
            terms = product(axis.extent for axis in stage.axes_that_are(Role.REDUCING))
            total = total + points * (
                count_operations(stage.results) + terms * (count_operations(stage.terms) + bool(stage.fold))
            )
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
        return sum(
            capacity(axis.extent for axis in stage.axes)
            * (
                1
                + len(stage.loads)
                + sum(own_cost(x) for x in walk(stage.terms or stage.results) if x.dtype is not INDEX)
            )
            for stage in self.formula.stages
        )


def count_operations(roots: tuple[Node, ...]) -> int:
    counted = (node for node in walk(roots) if node.op in ELEMENTWISE and node.op not in (Op.CAST, Op.BITCAST))
    return sum(node.inputs[-1].dtype is not INDEX for node in counted)


@dataclass(frozen=True)
class Call:
    """One launch. Its inputs and outputs are graph nodes, in the order of the kernel's arrays.

    After a custom kernel's own inputs come those that its kept outputs start as.
    """

    kernel: CompiledKernel
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    base: Node | None  # what the first output holds before the kernel updates it
    faults: tuple[Node, ...]  # its checks, by their number in the status word
    reasons: tuple[Reason, ...]  # for storing each output
    positions: frozenset[int]  # the user's operations that it carries out
    #: The values of those of the kernel's variables that are not the graph's: see `fusion.parameters`.
    literals: Mapping[Node, Number | Node] = field(default_factory=dict)

    @property
    def passed(self) -> list[Number | Node]:
        """For each of the kernel's variables, a number or one of the graph's variables."""
        return [self.literals.get(variable, variable) for variable in self.kernel.loops.variables]

    def scalars(self, values: Mapping[Node, Number]) -> list[Number]:
        """What the kernel is passed, given the values of the graph's variables."""
        return [values[given] if isinstance(given, Node) else given for given in self.passed]

    @property
    def arguments(self) -> tuple[Node, ...]:
        """The node that each of the kernel's input and output arrays holds."""
        return *self.inputs[: len(self.kernel.formula.inputs)], *self.outputs

    @property
    def starts(self) -> dict[Node, Node]:
        """For each output that the kernel updates, what it holds before."""
        formula = self.kernel.formula
        if isinstance(formula, Custom):
            bases = zip(formula.kept, self.inputs[len(formula.inputs) :], strict=True)
            return {self.outputs[number]: base for number, base in bases}
        return {} if self.base is None else {self.outputs[0]: self.base}

    @property
    def may_fail_midway(self) -> bool:
        """Whether it checks indices as it writes. A formula's checks all come first."""
        return isinstance(self.kernel.formula, Custom) and bool(self.kernel.formula.checks)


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

    @property
    def last_uses(self) -> dict[Node, int]:
        """The last call that needs each stored node. An exchange counts as the start of the call after it."""
        last = {node: number for number, call in enumerate(self.calls) for node in (*call.outputs, *call.inputs)}
        for exchange in self.exchanges:
            last |= {node: max(last.get(node, 0), exchange.before) for node in (*exchange.outputs, *exchange.inputs)}
        return last

    def __str__(self) -> str:
        steps = [(one.before, f"# {one}") for one in self.exchanges]
        steps += [(at, f"# {call.kernel.formula.name}\n{call.kernel.formula}") for at, call in enumerate(self.calls)]
        return "\n\n".join(text for _, text in sorted(steps, key=lambda step: step[0]))
