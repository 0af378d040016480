"""The Kernel level, and its checker. A kernel is a list of *stages*, each a formula over named axes:

    total[i] = sum(k, a[i, k])
    out[i, j] = a[i, j] / total[i]

A stage has at most one reduction, its `Fold`. It also lists its loops, outermost first, and those are what opts change.
A stage may be *placed* within a loop of a later one, its *host*, and then runs once for each iteration of that loop.
One that is not placed is a *root*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

from nbgrad.compile.ir.combiner import SUM, Combiner
from nbgrad.compile.ir.dtype import INDEX, INT64, DType
from nbgrad.compile.ir.graph import InvalidProgram, has_valid_dtype
from nbgrad.compile.ir.indices import simplify_index
from nbgrad.compile.ir.instructions import MATRICES, Instruction, show_matrices
from nbgrad.compile.ir.linear import LinearForm, linear_form
from nbgrad.compile.ir.node import TRUE, ZERO, Axis, Node, Role, Scalar, in_order, points, walk
from nbgrad.compile.ir.op import GRAPH_ONLY, Op
from nbgrad.compile.ir.size import Shape, Symbolic, capacity

Transform = Callable[[Node], Node]
Index = tuple[Node, ...]


class Memory(Enum):
    __hash__ = object.__hash__

    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"  # lasts for one launch, or for one iteration of the loop that its stage is placed in
    SHARED = "shared"  # scratch that all of a block's threads can reach
    ACCUMULATOR = "accumulator"  # a reduction's running values
    STATUS = "status"


class Array(NamedTuple):
    """Dense, row-major storage. A load outside it gives some value and does no harm; lowering sees to that."""

    name: str
    dtype: DType
    shape: Shape
    memory: Memory

    def load(self, *index: Node) -> Node:
        return Node(Op.LOAD, self.dtype, index, self)

    def address(self, index: tuple[Node, ...]) -> Node:
        """How many elements lie before this one."""
        address, is_simple = _row_major(self.shape, index)
        return address if is_simple else simplify_index(address)

    @property
    def nbytes(self) -> int:
        return capacity(self.shape) * self.dtype.itemsize


@lru_cache(maxsize=4096)
def _row_major(shape: Shape, index: tuple[Node, ...]) -> tuple[Node, bool]:
    """An address, and whether it is a sum of multiples of axes, which no rule could simplify."""
    address = LinearForm({})
    for position, size in zip(index, shape, strict=False):
        address = address.scaled(size) if isinstance(size, int) else address.times(linear_form(size.node))
        address = address.plus(linear_form(position))
    return address.node, all(type(term.arg) is Axis and term.bounds.high > 0 for term in address.terms)


#: Every launch has this word. It stays 0 unless a check fails: see `rules.checks`.
STATUS = Array("status", INT64, (), Memory.STATUS)


class Write(NamedTuple):
    """array[index] = value. In vector code, `lanes` elements from there on, or at offsets, where `mask` holds."""

    array: Array
    position: tuple[Node, ...]
    value: Node
    mask: Node = TRUE
    lanes: int = 1

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.position, self.value, self.mask)

    def map(self, change: Transform) -> Write:
        return Write(self.array, tuple(map(change, self.position)), change(self.value), change(self.mask), self.lanes)


class Mode(Enum):
    """How a loop runs."""

    __hash__ = object.__hash__

    SERIAL = "range"
    UNROLLED = "unrolled"
    VECTOR = "vector"
    CORES = "cores"
    BLOCKS = "blocks"
    THREADS = "threads"
    MATRIX = "matrix"

    @property
    def makes_tasks(self) -> bool:
        """Whether its iterations are handed out by the launch, and so share nothing but the kernel's arguments."""
        return self is Mode.CORES or self is Mode.BLOCKS


class Loop(NamedTuple):
    axis: Axis
    mode: Mode = Mode.SERIAL
    opens_block: bool = False  # a reducing loop that starts a sum of its own


class Tail(Enum):
    """What becomes of the last, partial tile of a split."""

    PEEL = "peel"  # whole tiles run a copy of the code that has no test
    MASK = "mask"  # every tile tests
    PAD = "pad"  # the reduction runs on whole tiles, and only its result is tested


class Guard(NamedTuple):
    """Iterations where the condition fails do not happen."""

    condition: Node
    tail: Tail = Tail.PEEL
    #: It leaves out terms of a reduction, and never the write, even once algebra has removed its reducing axes.
    limits_terms: bool = False


class Fold(NamedTuple):
    """A stage's one reduction: `values`, combined over its reducing axes. The writes read the result as `parts`."""

    combiner: Combiner
    values: tuple[Node, ...]
    in_attention: bool = False  # see `ir.graph.AttentionMaximum`

    @property
    def parts(self) -> tuple[Node, ...]:
        return tuple(Node(Op.PART, value.dtype, (), number) for number, value in enumerate(self.values))

    @property
    def identity(self) -> tuple[Node, ...]:
        return self.combiner.identity([value.dtype for value in self.values])


@dataclass(frozen=True)
class Stage:
    """For each point of its loops, all of its writes at once. `within` is the loop of a later stage that it runs in."""

    name: str
    loops: tuple[Loop, ...]
    writes: tuple[Write, ...]
    fold: Fold | None = None
    guards: tuple[Guard, ...] = ()
    within: Axis | None = None
    buffers: int = 1  # with more, it runs ahead of that loop: see `lower.pipelining`

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple([loop.axis for loop in self.loops])

    @cached_property
    def axes_in(self) -> dict[Mode, tuple[Axis, ...]]:
        """Its axes, by how their loops run."""
        found: dict[Mode, tuple[Axis, ...]] = {}
        for loop in self.loops:
            found[loop.mode] = (*found.get(loop.mode, ()), loop.axis)
        return found

    @cached_property
    def outer_axes(self) -> frozenset[Axis]:
        """The axes of other stages that it depends on."""
        return frozenset().union(*[node.axes for node in self.expressions]).difference(self.axes)

    def axes_that_are(self, role: Role) -> tuple[Axis, ...]:
        return tuple(loop.axis for loop in self.loops if loop.axis.role is role)

    def axes_of(self, guard: Guard) -> frozenset[Axis]:
        """The axes inside which a guard acts. Those of one that limits terms always include a reducing axis."""
        axes, reducing = guard.condition.axes, self.axes_that_are(Role.REDUCING)
        return axes.union(reducing[:1]) if guard.limits_terms and axes.isdisjoint(reducing) else axes

    @property
    def guards_of_writes(self) -> tuple[Guard, ...]:
        """Those that decide whether an element is written. The others decide whether a term counts."""
        reducing = self.axes_that_are(Role.REDUCING)
        return tuple(guard for guard in self.guards if self.axes_of(guard).isdisjoint(reducing))

    @property
    def threads(self) -> tuple[Axis, ...]:
        """The axes that are bound to threads. Neighbouring threads differ in the last."""
        return self.axes_in.get(Mode.THREADS, ())

    @property
    def tile(self) -> tuple[Axis, ...]:
        """The row, column and term that a matrix instruction covers, if the stage has one."""
        return self.axes_in.get(Mode.MATRIX, ())

    @property
    def needs_whole_warps(self) -> bool:
        """Whether it sums with a matrix instruction that has been spread over a warp's threads."""
        return any(term.op is Op.MMA for term in self.terms)

    @property
    def shuffled_axes(self) -> list[Axis]:
        """The reducing axes that `shuffle` has made: one of threads, and then perhaps a vector."""
        shared = Mode.THREADS, Mode.VECTOR
        return [axis for axis, mode, _ in self.loops if axis.role is Role.REDUCING and mode in shared]

    @property
    def terms(self) -> tuple[Node, ...]:
        """What is computed for each term of the reduction."""
        return self.fold.values if self.fold else ()

    @cached_property
    def is_fallback(self) -> bool:
        """Whether its reduction runs only where the data call for it, which is seldom: see `ir.graph.Fallback`."""
        return any(guard.limits_terms and loads_in((guard.condition,)) for guard in self.guards)

    @property
    def factors(self) -> tuple[Node, ...]:
        """The two operands, if it sums products."""
        is_sum = self.fold is not None and self.fold.combiner is SUM and not self.is_fallback
        return self.terms[0].inputs if is_sum and self.terms[0].op is Op.MUL else ()

    @property
    def terms_summed(self) -> int:
        """How many terms each of its results has, at most."""
        return points(self.axes_that_are(Role.REDUCING))

    @property
    def results(self) -> tuple[Node, ...]:
        """What is computed for each element written."""
        masks = (write.mask for write in self.writes if write.mask is not TRUE)
        return (*(node for write in self.writes for node in (*write.position, write.value)), *masks)

    @cached_property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.terms, *self.results, *(guard.condition for guard in self.guards))

    @cached_property
    def loads(self) -> list[Node]:
        return loads_in(self.expressions)

    @property
    def writes_scratch(self) -> bool:
        return all(write.array.memory in (Memory.SCRATCH, Memory.SHARED) for write in self.writes)

    @cached_property
    def arrays_read(self) -> frozenset[Array]:
        return frozenset([load.argument(Array) for load in self.loads])

    @cached_property
    def arrays_written(self) -> frozenset[Array]:
        return frozenset([write.array for write in self.writes])

    def map(self, change: Transform) -> Stage:
        """The stage with every expression changed."""
        guards = tuple(guard._replace(condition=change(guard.condition)) for guard in self.guards)
        return replace(
            self,
            writes=tuple(write.map(change) for write in self.writes),
            fold=self.fold and self.fold._replace(values=tuple(map(change, self.fold.values))),
            guards=tuple(guard for guard in guards if guard.condition is not TRUE),
        )


_LOAD, _LOADS = Op.LOAD, sum(Op.LOAD.bits)


def loads_in(expressions: tuple[Node, ...]) -> list[Node]:
    return [node for node in in_order(expressions, _operands_with_loads) if node.op is _LOAD]


def _operands_with_loads(node: Node) -> list[Node]:
    return [operand for operand in node.inputs if operand.contents & _LOADS]


@dataclass(frozen=True)
class Kernel:
    """Stages in the order that they run. With `updates`, the first output starts as a copy of an earlier tensor."""

    name: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    stages: tuple[Stage, ...]
    updates: bool = False
    streamed: frozenset[Array] = frozenset()  # outputs that are written past the caches
    prefetched: tuple[tuple[Array, int], ...] = ()  # arrays, each with how many bytes ahead it is fetched, or 0
    transient: frozenset[Array] = frozenset()  # the scores, in one of attention's gradients: see `ir.graph.TRANSIENT`

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        from nbgrad.compile.ir.printing.kernel import show_kernel

        return show_kernel(self)

    @property
    def prefilled(self) -> tuple[Array, ...]:
        """The outputs that hold an earlier tensor when it starts."""
        return self.outputs[: self.updates]

    @property
    def attention_maximum(self) -> Stage | None:
        """The stage that finds each query's highest score, if this is attention's forward kernel."""
        return next((stage for stage in self.stages if stage.fold and stage.fold.in_attention), None)

    @property
    def roots(self) -> list[Stage]:
        """The stages that are not inside another. Each finishes, on every core, before the next begins."""
        return [stage for stage in self.stages if stage.within is None]

    @cached_property
    def variables(self) -> tuple[Node, ...]:
        """The scalars that a launch passes, by name."""
        arrays = {array for stage in self.stages for array in stage.arrays_read | stage.arrays_written}
        sizes = [size for array in arrays for size in array.shape]
        sizes += [axis.extent for stage in self.stages for axis in stage.axes]
        roots = [size.node for size in sizes if isinstance(size, Symbolic)]
        roots += [node for stage in self.stages for node in stage.expressions]
        variables = [node for node in walk(roots) if node.op is Op.VARIABLE]
        return tuple(sorted(variables, key=lambda variable: variable.argument(Scalar).name))

    def stage_named(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def owner(self, axis: Axis) -> Stage:
        return self._owners[axis]

    @cached_property
    def _owners(self) -> dict[Axis, Stage]:
        return {axis: stage for stage in reversed(self.stages) for axis in stage.axes}

    def readers_of(self, stage: Stage) -> list[Stage]:
        written = stage.arrays_written
        return [other for other in self.stages if other is not stage and not written.isdisjoint(other.arrays_read)]

    def hosts(self, stage: Stage) -> Iterator[Stage]:
        """The stages that this one runs inside, the nearest first."""
        while stage.within is not None:
            stage = self.owner(stage.within)
            yield stage

    def root_of(self, stage: Stage) -> Stage:
        """The outermost stage that this one runs inside, or else itself."""
        return [stage, *self.hosts(stage)][-1]

    def loops_around(self, axis: Axis | None) -> tuple[Axis, ...]:
        """The loops that are open inside `axis`, from the outermost to itself."""
        if axis is None:
            return ()
        stage = self.owner(axis)
        return self.loops_around(stage.within) + stage.axes[: stage.axes.index(axis) + 1]

    def threads_around(self, stage: Stage) -> tuple[Axis, ...]:
        """The loops over threads that a stage is placed inside."""
        return tuple(axis for axis in self.loops_around(stage.within) if axis in self.owner(axis).threads)

    def has_warps(self, stage: Stage) -> bool:
        """Whether a stage's loops over threads are over warps, because a tensorized stage is placed inside them."""
        inside = (other for other in self.stages if other.tile)
        return any(axis in stage.threads for other in inside for axis in self.threads_around(other))

    def with_stage(self, old: Stage, *new: Stage) -> Kernel:
        at = next(number for number, stage in enumerate(self.stages) if stage.name == old.name)
        return replace(self, stages=(*self.stages[:at], *new, *self.stages[at + 1 :]))


#: The most copies of a statement that unrolling may make.
MOST_UNROLLED = 512


def check_kernel(kernel: Kernel) -> None:
    """Raise InvalidProgram unless the kernel's formulas are well typed and its loops can be built."""
    for stage in kernel.stages:
        _check_formula(stage)
    check_structure(kernel)


def check_structure(kernel: Kernel) -> None:
    """Raise InvalidProgram unless every loop, and every placed stage, is where it can be."""
    everywhere = [axis for stage in kernel.stages for axis in stage.axes]
    _require(len({axis.name for axis in everywhere}) == len(everywhere), "two axes would have the same name")
    written = set(kernel.inputs) | (set(kernel.outputs) if kernel.updates else set())
    passed: set[Axis] = set()
    for stage in kernel.stages:
        passed.update(stage.axes)
        if stage.within and (stage.within in passed or stage.within not in everywhere):
            raise InvalidProgram(f"{stage.name} is placed in a loop that would be gone")
        written |= stage.arrays_written
        _require(stage.arrays_read <= written, f"{stage.name} reads an array that nothing has written yet")
    unrolled = {axis for stage in kernel.stages for axis in stage.axes_in.get(Mode.UNROLLED, ())}
    for stage in kernel.stages:
        _check_loops(kernel, stage, unrolled)
        if stage.within is not None:
            _check_placement(kernel, stage)
        if stage.buffers > 1 and (problem := why_not_ahead(kernel, stage)):
            raise InvalidProgram(f"{stage.name} runs ahead of its loop, but {problem}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidProgram(problem)


def _check_formula(stage: Stage) -> None:
    for node in walk(stage.expressions):
        if node.op in GRAPH_ONLY or node.op in (Op.ELEMENT, Op.FOLD) or node.shape or not has_valid_dtype(node):
            raise InvalidProgram(f"{node!r} cannot stand in the formula of {stage.name}")
    accesses = [(load.argument(Array), load.inputs, load.dtype) for load in stage.loads]
    for array, index, dtype in accesses + [(write.array, write.position, write.value.dtype) for write in stage.writes]:
        fits = len(index) == len(array.shape) and all(position.dtype is INDEX for position in index)
        _require(fits and dtype is array.dtype, f"{stage.name} uses {array.name} with the wrong index or dtype")
    reducing = stage.axes_that_are(Role.REDUCING)
    _require(bool(reducing) == bool(stage.fold), f"{stage.name} must have both a reduction and its axes, or neither")
    _require(all(node.axes.isdisjoint(reducing) for node in stage.results), f"{stage.name} writes inside its reduction")


def _check_loops(kernel: Kernel, stage: Stage, unrolled: set[Axis]) -> None:
    around = kernel.loops_around(stage.within)
    if lost := [axis.name for axis in stage.outer_axes.difference(around)]:
        raise InvalidProgram(f"{stage.name} depends on {min(lost)}, which would no longer be a loop around it")
    for mode, axes in stage.axes_in.items():
        if mode is Mode.VECTOR and axes != stage.axes[-1:]:
            raise InvalidProgram(f"the vector axis {axes[0].name} must be innermost")
        if mode.makes_tasks and (around or axes != stage.axes[: len(axes)]):
            inner = next((x for x, at in zip(axes, stage.axes, strict=False) if around or x != at), axes[0])
            raise InvalidProgram(f"{inner.name} is bound to {mode.value}, so no other kind of loop may be around it")
    if stage.threads and (threads := kernel.threads_around(stage)):
        axis = threads[0]
        raise InvalidProgram(f"{stage.name} would be shared among threads, and also computed by each in {axis.name}")
    if stage.tile:
        matrix_product(stage)
    if (copies := points(axis for axis in (*around, *stage.axes) if axis in unrolled)) > MOST_UNROLLED:
        raise InvalidProgram(f"{stage.name} would be written out {copies} times, and the limit is {MOST_UNROLLED}")


def matrix_product(stage: Stage) -> tuple[Instruction, Node, Node]:
    """A tensorized stage's instruction, and its left and right operands."""
    if len(stage.tile) != 3:
        raise InvalidProgram(f"a matrix instruction has three axes, and {stage.name} would have {len(stage.tile)}")
    _require(stage.tile == stage.axes[-3:], "a matrix instruction's three axes must be the innermost")
    (row, column, term), product = stage.tile, (*stage.terms, ZERO)[0]
    roles = [axis.role for axis in stage.tile]
    _require(roles == [Role.PARALLEL, Role.PARALLEL, Role.REDUCING], f"{term.name} must be the only one summed over")
    _require(product.op is Op.MUL, f"{stage.name} would no longer sum products")
    left, right = product.inputs
    if column in left.axes or row in right.axes:
        left, right = right, left
    if column in left.axes or row in right.axes:
        raise InvalidProgram(
            f"one operand must be the same for every {column.name}, and the other for every {row.name}"
        )
    for axes in (guard.condition.axes for guard in stage.guards):
        _require(term not in axes or axes.isdisjoint((row, column)), f"{term.name} must end alike across the tile")
    if left.op is right.op is Op.CAST:
        dtypes = left.inputs[0].dtype, right.inputs[0].dtype, product.dtype
        if any(dtypes == (matrix.a, matrix.b, matrix.c) for matrix in MATRICES):
            left, right = left.inputs[0], right.inputs[0]
    matrix = find_matrix(left.dtype, right.dtype, term.limit)
    if (row.limit, column.limit) != (matrix.rows, matrix.columns):
        raise InvalidProgram(f"a matrix instruction has {matrix.rows} rows and then {matrix.columns} columns")
    return matrix, left, right


def find_matrix(a: DType, b: DType, depth: int | None) -> Instruction:
    """The matrix instruction for these operands. With no `depth`, it is the deepest."""
    for matrix in MATRICES:
        if matrix.a is a and matrix.b is b and depth in (None, matrix.depth):
            return matrix
    known = show_matrices(MATRICES)
    raise InvalidProgram(f"no matrix instruction takes {a.name} with a depth of {depth}. There are {known}")


def why_not_ahead(kernel: Kernel, stage: Stage) -> str:
    """What keeps a stage from being computed for later iterations of the loop that it is placed in, if anything."""
    if stage.within is None or stage.within not in kernel.owner(stage.within).axes_in.get(Mode.SERIAL, ()):
        return "it is not in a plain loop"
    if stage.fold or any(other.within in stage.axes for other in kernel.stages):
        return "it is more than a copy"
    root = kernel.root_of(stage)
    together = (other for other in kernel.stages if kernel.root_of(other) is root)
    changing = [array.name for other in together for array in other.arrays_written & stage.arrays_read]
    return f"it reads {min(changing)}, which the same launch writes" if changing else ""


def _check_placement(kernel: Kernel, stage: Stage) -> None:
    assert stage.within is not None
    name, within = stage.name, stage.within
    host = kernel.owner(within)
    at = host.axes.index(within)
    if not stage.writes_scratch:
        _check_placed_output(stage, host, host.loops[: at + 1])
    if (mode := host.loops[at].mode) in (Mode.VECTOR, Mode.MATRIX):
        raise InvalidProgram(f"{name} would be computed inside the {mode.value} axis {within.name}")
    if bound := next((loop for loop in host.loops[at + 1 :] if loop.mode.makes_tasks), None):
        raise InvalidProgram(f"{name} would be computed between two axes that are bound to {bound.mode.value}")
    for reader in kernel.readers_of(stage):
        if reader is not host:
            _require(within in kernel.loops_around(reader.within), f"{reader.name} reads {name} outside {within.name}")
    if any(axis.role is Role.REDUCING for axis in host.axes[: at + 1]):
        after = {load.argument(Array) for load in loads_in(host.results)}
        if not after.isdisjoint(stage.arrays_written):
            raise InvalidProgram(f"{host.name} reads {name} after its reduction has left {within.name}")


def _check_placed_output(stage: Stage, host: Stage, around: tuple[Loop, ...]) -> None:
    """An output outlives the loops around its stage, so each of their iterations must do a part of its own."""
    _require(host.within is None, f"{stage.name} is an output, and {host.name} would be inside another stage")
    places = frozenset().union(*(position.axes for position in stage.writes[0].position))
    for axis, mode, _ in (loop for loop in around if loop.axis.limit > 1):
        _require(axis in stage.outer_axes, f"{stage.name} is an output, and each {axis.name} would compute it again")
        if not (mode is Mode.SERIAL or (mode.makes_tasks and axis in places)):
            raise InvalidProgram(f"the iterations of {axis.name} have to take turns, since each writes to {stage.name}")
