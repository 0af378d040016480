"""`place`: compute a stage inside one of its reader's loops, or inline it. Bounds inference sizes what it holds."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from nbgrad.compile.ir.indices import simplify_index
from nbgrad.compile.ir.kernel import Array, Guard, Kernel, Loop, Memory, Stage, Tail, Write, loads_in
from nbgrad.compile.ir.linear import LinearForm, linear_form
from nbgrad.compile.ir.node import TRUE, ZERO, Axis, Node
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Rewriter, Rules, Substitution
from nbgrad.compile.ir.size import index_of, largest
from nbgrad.compile.opts.axes import IllegalOpt, find_loop, replace_everywhere
from nbgrad.compile.rules.algebra import simplify


class Span(NamedTuple):
    """The part of one dimension that an iteration needs: `size` elements from `start`."""

    start: Node
    size: int


def place(kernel: Kernel, name: str, axis: str) -> Kernel:
    """for i: t[i] = …;  for i0: for i1: … t[i0·4 + i1]  →  for i0: (for i in range(4): t[i] = …;  for i1: … t[i1])

    `place(t, inline)` puts the stage's formula wherever it was read.
    """
    stages = {stage.name: stage for stage in kernel.stages}
    movable = [stage.name for stage in kernel.stages if stage.writes[0].array.memory is Memory.SCRATCH]
    if name not in movable:
        problem = f"{name} is an output, and is written whole" if name in stages else f"there is no stage {name}"
        raise IllegalOpt(
            f"{problem}. " + (f"These can be placed: {', '.join(movable)}." if movable else "stage(…) makes one.")
        )
    stage = stages[name]
    if any(other is not stage and other.arrays_written & stage.arrays_written for other in kernel.stages):
        raise IllegalOpt(f"{name} is one of several stages that write {stage.writes[0].array.name}.")
    if axis == "inline":
        return _inline(kernel, stage)
    host, loop = find_loop(kernel, axis)
    around = kernel.loops_around(loop.axis)
    if kernel.stages.index(host) <= kernel.stages.index(stage):
        raise IllegalOpt(f"{axis} is not a loop of a stage that comes after {name}.")
    if stage.within is not None and stage.within not in around:
        raise IllegalOpt(f"{name} is already inside {stage.within.name}, and can only move further in.")
    for mode in (own.mode for own in stage.loops if own.mode.makes_tasks):
        raise IllegalOpt(f"{name} is shared among the {mode.value}, so it cannot run inside another loop.")
    loads = [load for other in kernel.stages for load in other.loads if load.arg in stage.arrays_written]
    shape = stage.writes[0].array.shape
    spans = [
        _span([load.inputs[at] for load in loads], frozenset(around), largest(size)) for at, size in enumerate(shape)
    ]
    return _narrow(kernel.with_stage(stage, replace(stage, within=loop.axis)), name, spans)


def _span(positions: list[Node], fixed: frozenset[Axis], size: int) -> Span | None:
    """What these positions cover while the `fixed` axes stand still, or None if that may be everything."""
    starts, lows, highs = set(), [], []
    for position in positions:
        form = linear_form(position)
        still = LinearForm(
            {term: by for term, by in form.terms.items() if term.axes <= fixed and not loads_in((term,))}
        )
        low, high = form.plus(still, -1).bounds
        starts.add(still.node)
        lows.append(low)
        highs.append(high)
    if len(starts) != 1 or ZERO in starts or max(highs) - min(lows) + 1 >= size:
        return None
    return Span(simplify_index(starts.pop() + min(lows)), max(highs) - min(lows) + 1)


def _narrow(kernel: Kernel, name: str, spans: list[Span | None]) -> Kernel:
    """Make a stage compute, and hold, only these spans of its array."""
    stage = kernel.stage_named(name)
    values: dict[Axis, Node] = {}
    loops: dict[Axis, tuple[Loop, ...]] = {}
    guards: list[Guard] = []
    for position, span in zip(stage.writes[0].position, spans, strict=True):
        if span is None:
            continue
        if position.op is not Op.RANGE or Loop(whole := position.argument(Axis)) not in stage.loops:
            raise IllegalOpt(
                f"the axes in {position!r} have been reshaped already. Place a stage first, and then do that."
            )
        part = whole._replace(extent=span.size)
        loops[whole] = (Loop(part),) if span.size > 1 or any(other.within == whole for other in kernel.stages) else ()
        values[whole] = simplify_index(span.start + part.node) if loops[whole] else span.start
        tests = (simplify_index(values[whole] >= 0), simplify_index(values[whole] < index_of(whole.extent)))
        guards += [Guard(test, Tail.PAD if stage.fold else Tail.PEEL) for test in tests if test is not TRUE]
    kernel = replace_everywhere(kernel, values, loops)

    def narrowed(array: Array, index: tuple[Node, ...]) -> tuple[Array, tuple[Node, ...]]:
        kept = [
            (at, size, span)
            for at, size, span in zip(index, array.shape, spans, strict=True)
            if not span or span.size > 1
        ]
        shape = tuple(span.size if span else size for _, size, span in kept)
        return array._replace(shape=shape), tuple(
            simplify_index(at - span.start) if span else at for at, _, span in kept
        )

    def read_narrowed(load: Node) -> Node | None:
        if load.arg not in stage.arrays_written:
            return None
        array, index = narrowed(load.argument(Array), load.inputs)
        return array.load(*index)

    rules = Rules(once=True)
    rules.rule(Op.LOAD)(read_narrowed)
    rewrite = Rewriter(rules, quiet=True)
    placed = kernel.stage_named(name)
    writes = tuple(Write(*narrowed(write.array, write.position), write.value) for write in placed.writes)
    kernel = kernel.with_stage(placed, replace(placed, writes=writes, guards=(*placed.guards, *guards)))
    stages = (one if one.arrays_read.isdisjoint(stage.arrays_written) else one.map(rewrite) for one in kernel.stages)
    return replace(kernel, stages=tuple(stages))


def _inline(kernel: Kernel, stage: Stage) -> Kernel:
    if stage.fold:
        raise IllegalOpt(f"{stage.name} has a reduction, and a stage can have only one. Place it in a loop instead.")
    (array, position, value, _, _), *_ = stage.writes
    plain = [at for at in position if at is not ZERO]
    if any(at.op is not Op.RANGE for at in plain) or any(other.within in stage.axes for other in kernel.stages):
        raise IllegalOpt(f"the loops of {stage.name} have been reshaped already. Inline it first.")

    def recompute(load: Node) -> Node | None:
        if load.arg != array:
            return None
        return Substitution(
            {at.argument(Axis): to for at, to in zip(position, load.inputs, strict=True) if at is not ZERO}, simplify
        )(value)

    rules = Rules(once=True)
    rules.rule(Op.LOAD)(recompute)
    rewrite, tidy = Rewriter(rules, quiet=True), Rewriter(simplify, quiet=True)
    others = (other for other in kernel.stages if other is not stage)
    return replace(
        kernel, stages=tuple(one.map(rewrite).map(tidy) if array in one.arrays_read else one for one in others)
    )
