"""What the actions share: finding an axis by name, replacing axes, and refusing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nbgrad.compile.ir.kernel import Kernel, Loop, Mode, Stage
from nbgrad.compile.ir.node import Axis, Node
from nbgrad.compile.ir.rewrite import Substitution
from nbgrad.compile.rules.algebra import simplify


class IllegalOpt(ValueError):
    """An opt that cannot be read, or that would change what a kernel computes."""


def find_loop(kernel: Kernel, name: str) -> tuple[Stage, Loop]:
    """The loop with this name, and its stage."""
    for stage in kernel.stages:
        for loop in stage.loops:
            if loop.axis.name == name:
                return stage, loop
    names = [axis.name for stage in kernel.stages for axis in stage.axes]
    raise IllegalOpt(
        f"there is no axis {name}. " + (f"The axes are {', '.join(names)}." if names else "This kernel has none.")
    )


def find_serial_loop(kernel: Kernel, name: str) -> tuple[Stage, Axis]:
    stage, loop = find_loop(kernel, name)
    if loop.mode is not Mode.SERIAL:
        state = {Mode.UNROLLED: "unrolled", Mode.VECTOR: "vectorized", Mode.MATRIX: "tensorized"}.get(
            loop.mode, f"bound to {loop.mode.value}"
        )
        raise IllegalOpt(f"{name} is already {state}. Do this before that.")
    return stage, loop.axis


def replace_axes(stage: Stage, values: Mapping[Axis, Node], loops: Mapping[Axis, tuple[Loop, ...]]) -> Stage:
    """A stage in which some axes have these values, and their loops have given way to these loops."""
    changed = stage.map(Substitution(values, simplify))
    within = loops[stage.within][-1].axis if stage.within and loops.get(stage.within) else stage.within
    return replace(
        changed, loops=tuple(new for old in stage.loops for new in loops.get(old.axis, (old,))), within=within
    )


def replace_everywhere(kernel: Kernel, values: Mapping[Axis, Node], loops: Mapping[Axis, tuple[Loop, ...]]) -> Kernel:
    """`replace_axes` in the stage that owns them, and in those that are placed inside it."""
    touched = [not values.keys().isdisjoint(kernel.loops_around(stage.within) + stage.axes) for stage in kernel.stages]
    stages = (
        replace_axes(stage, values, loops) if touch else stage
        for stage, touch in zip(kernel.stages, touched, strict=True)
    )
    return replace(kernel, stages=tuple(stages))


def bare_name(axis: Axis) -> str:
    """An axis's name without its stage's."""
    return axis.name.rpartition(".")[2]
