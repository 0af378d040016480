"""The Kernel level's checker. Opts lean on it: what it objects to after an action is why that action is refused."""

from __future__ import annotations

import math

from nbgrad.compile.ir.dtype import BFLOAT16, FLOAT16, INDEX
from nbgrad.compile.ir.graph import InvalidProgram, has_valid_dtype
from nbgrad.compile.ir.kernel import Array, Kernel, Memory, Mode, Stage, loads_in
from nbgrad.compile.ir.matrix import Matrix
from nbgrad.compile.ir.node import ZERO, Axis, Node, Role, walk
from nbgrad.compile.ir.op import GRAPH_ONLY, Op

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
    for axis in sorted(stage.outer_axes.difference(around), key=lambda axis: axis.name):
        raise InvalidProgram(f"{stage.name} depends on {axis.name}, which would no longer be a loop around it")
    for mode, axes in stage.axes_in.items():
        if mode is Mode.VECTOR and axes != stage.axes[-1:]:
            raise InvalidProgram(f"the vector axis {axes[0].name} must be innermost")
        if mode.makes_tasks and (around or axes != stage.axes[: len(axes)]):
            inner = next((x for x, at in zip(axes, stage.axes, strict=False) if around or x != at), axes[0])
            raise InvalidProgram(f"{inner.name} is bound to {mode.value}, so no other kind of loop may be around it")
    for axis in kernel.threads_around(stage) if stage.threads or stage.tile else ():
        raise InvalidProgram(f"{stage.name} would be shared among threads, and also computed by each in {axis.name}")
    if stage.tile:
        matrix_product(stage)
    copies = math.prod(axis.limit for axis in (*around, *stage.axes) if axis in unrolled)
    _require(
        copies <= MOST_UNROLLED, f"{stage.name} would be written out {copies} times, and the limit is {MOST_UNROLLED}"
    )


def matrix_product(stage: Stage) -> tuple[Matrix, Node, Node]:
    """A tensorized stage's instruction, and its left and right operands."""
    _require(
        len(stage.tile) == 3, f"a matrix instruction has three axes, and {stage.name} would have {len(stage.tile)}"
    )
    _require(stage.tile == stage.axes[-3:], "a matrix instruction's three axes must be the innermost")
    (row, column, term), product = stage.tile, (*stage.terms, ZERO)[0]
    roles = [axis.role for axis in stage.tile]
    _require(roles == [Role.PARALLEL, Role.PARALLEL, Role.REDUCING], f"{term.name} must be the only one summed over")
    _require(product.op is Op.MUL, f"{stage.name} would no longer sum products")
    left, right = (
        product.inputs
        if column not in product.inputs[0].axes and row not in product.inputs[1].axes
        else product.inputs[::-1]
    )
    _require(
        column not in left.axes and row not in right.axes,
        f"one operand must be the same for every {column.name}, and the other for every {row.name}",
    )
    for axes in (guard.condition.axes for guard in stage.guards):
        _require(term not in axes or axes.isdisjoint((row, column)), f"{term.name} must end alike across the tile")
    if left.op is right.op is Op.CAST and left.inputs[0].dtype is right.inputs[0].dtype in (FLOAT16, BFLOAT16):
        left, right = left.inputs[0], right.inputs[0]
    return Matrix(row.limit, column.limit, term.limit, left.dtype), left, right


def _check_placement(kernel: Kernel, stage: Stage) -> None:
    assert stage.within is not None
    name, within = stage.name, stage.within
    host = kernel.owner(within)
    at = host.axes.index(within)
    _require(all(array.memory is Memory.SCRATCH for array in stage.arrays_written), f"{name} is an output")
    if (mode := host.loops[at].mode) in (Mode.VECTOR, Mode.MATRIX):
        raise InvalidProgram(f"{name} would be computed inside the {mode.value} axis {within.name}")
    for mode in (loop.mode for loop in host.loops[at + 1 :] if loop.mode.makes_tasks):
        raise InvalidProgram(f"{name} would be computed between two axes that are bound to {mode.value}")
    for reader in kernel.readers_of(stage):
        if reader is not host:
            _require(within in kernel.loops_around(reader.within), f"{reader.name} reads {name} outside {within.name}")
    if any(axis.role is Role.REDUCING for axis in host.axes[: at + 1]):
        after = {load.argument(Array) for load in loads_in(host.results)}
        _require(
            after.isdisjoint(stage.arrays_written),
            f"{host.name} reads {name} after its reduction has left {within.name}",
        )
