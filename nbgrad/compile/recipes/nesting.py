"""Moves a stage inside its readers' loops, as far as computes nothing twice and keeps its values in the cache."""

from __future__ import annotations

import math
from dataclasses import replace

from nbgrad.compile.ir.kernel import Kernel, Mode, Stage
from nbgrad.compile.ir.node import Axis, points
from nbgrad.compile.recipes.contraction import best_tiling
from nbgrad.compile.recipes.draft import WORTH_SHARING, Draft
from nbgrad.compile.recipes.pointwise import best_vector_axis
from nbgrad.compile.recipes.reduction import best_reduction_axis
from nbgrad.compile.recipes.strides import lanes_for

#: Tails and halos may add this much to a stage's cost.
_TOLERATED = 1.35


def nest(draft: Draft, name: str) -> None:
    stage = draft.stage(name)
    # A few values for each of a reader's rows lose their vectors, but that is little beside the rows themselves.
    rows = sum(points(reader.axes) for reader in draft.kernel.readers_of(stage) if not reader.factors)
    allowed = _TOLERATED * _cost(draft, name) + rows / 64
    best = None
    for axis in _candidates(draft.kernel, stage):
        trial = replace(draft)
        if not trial.attempt("place", name, axis):
            continue
        placed = trial.stage(name)
        cost = _cost(trial, name) * points(trial.kernel.loops_around(axis))
        if cost > allowed or (cost >= WORTH_SHARING and _leaves_cores_idle(trial, axis)):
            break
        best = trial
        if 4 * points(placed.axes) <= draft.target.level1_bytes // 2 or best_tiling(trial, name):
            break
    if best is not None:
        draft.adopt(best)


def _leaves_cores_idle(draft: Draft, within: Axis) -> bool:
    """Whether the loops around a place make too few tasks, as those of a small reader do, to keep the cores busy."""
    kernel = draft.kernel
    bound = [axis for axis in kernel.loops_around(within) if axis in kernel.owner(axis).axes_in.get(Mode.CORES, ())]
    return points(bound) < draft.target.cores


def _cost(draft: Draft, name: str) -> float:
    stage = draft.stage(name)
    lanes = lanes_for(stage, draft.target)
    if stage.fold:
        tiling = best_tiling(draft, name)
        return min(best_reduction_axis(stage, lanes)[1], tiling.cost if tiling else math.inf)
    return best_vector_axis(stage, lanes)[1] * points(stage.axes)


def _candidates(kernel: Kernel, stage: Stage) -> list[Axis]:
    """The plain loops that a stage's readers share, outermost first, up to one that would repeat its work."""
    readers = kernel.readers_of(stage)
    chains = [(*kernel.loops_around(reader.within), *reader.axes) for reader in readers]
    loads = [load for reader in readers for load in reader.loads if load.arg in stage.arrays_written]
    modes = {loop.axis: loop.mode for stage in kernel.stages for loop in stage.loops}
    found: list[Axis] = []
    for axis, *others in zip(*chains, strict=False):
        is_repeated = axis.limit > 1 and any(axis not in load.axes for load in loads)
        if set(others) - {axis} or is_repeated or modes[axis] in (Mode.VECTOR, Mode.UNROLLED):
            return [] if modes[axis] is Mode.CORES else found
        found = [axis] if modes[axis] is Mode.CORES else [*found, axis]
    return found
