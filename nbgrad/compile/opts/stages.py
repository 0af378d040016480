"""The actions that make and move stages.

`stage` makes one from an operand or an accumulator, `unpack` from an operand's bytes, and `factor` from a reduction.
`place` moves one into a loop of a later stage, or inlines it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nbgrad.compile.ir.dtype import INDEX
from nbgrad.compile.ir.indices import simplify_index
from nbgrad.compile.ir.kernel import Array, Fold, Guard, Index, Kernel, Loop, Memory, Mode, Stage, Tail, Write, loads_in
from nbgrad.compile.ir.linear import LinearForm, linear_form
from nbgrad.compile.ir.node import TRUE, ZERO, Axis, Node, Role, all_of, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import NO_RULES, Rewriter, Substitution, load_rewriter
from nbgrad.compile.ir.size import Shape, index_of, largest, product
from nbgrad.compile.opts.axes import (
    IllegalOpt,
    bare_name,
    find_loop,
    find_serial_loop,
    rename_axes,
    replace_everywhere,
    split,
    unused_name,
    with_qualified_axes,
)
from nbgrad.compile.rules.algebra import simplify
from nbgrad.compile.rules.elements import name_axes

#: Up to this many partial results are joined with no loop, which lets lowering do it as a tree of vectors.
FEW_PARTIALS = 128


def stage(kernel: Kernel, name: str, *axes: str) -> Kernel:
    """stage(b, j0, k, j1):  … b[k, j0·64 + j1] …  →  b_tile[j0, k, j1] = b[k, j0·64 + j1];  … b_tile[j0, k, j1] …

    Packing: an operand is copied into the order in which the loops read it, so that they read neighbouring elements.
    With axes, the largest expression around the array that depends on no others is laid out in their order. With
    none, an input is copied as it is, and a stage's accumulator is parted from its epilogue.
    A scan is parted from its writes in the same way, inside any loops over blocks or cores.
    Halide: `in`. TVM: `cache_read`, or `cache_write` for an accumulator.
    """
    if not axes and any(other.name == name and other.fold for other in kernel.stages):
        return _stage_accumulator(kernel, kernel.stage_named(name))
    if not axes and any(other.name == name and scanned_axis(other) for other in kernel.stages):
        return _stage_scan(kernel, kernel.stage_named(name))
    array = _array_to_copy(kernel, name)
    return _stage_operand(kernel, array, _layout(kernel, axes)) if axes else _stage_copy(kernel, array)


def unpack(kernel: Kernel, name: str, *axes: str) -> Kernel:
    """unpack(b, k, j):  … float(b[k, j] & 15) …  →  b_tile[k, j] = b[k, j] & 15;  … float(b_tile[k, j]) …

    `stage`, for only as much of the expression as is in bytes. A vector holds four times as many of those as of
    floats, and the reader widens them as it loads.
    """
    if (array := _array_to_copy(kernel, name)).dtype.itemsize != 1:
        raise IllegalOpt(f"{name} holds {array.dtype.name}, and not bytes. stage({name}, …) copies any dtype.")
    return _stage_operand(kernel, array, _layout(kernel, axes), in_bytes=True)


def _array_to_copy(kernel: Kernel, name: str) -> Array:
    arrays = {array.name: array for other in kernel.stages for array in other.arrays_read}
    if name not in arrays:
        raise IllegalOpt(f"nothing reads an array {name}. The arrays are {', '.join(sorted(arrays)) or 'none'}.")
    if arrays[name].memory in (Memory.OUTPUT, Memory.STATUS):
        raise IllegalOpt(f"{name} changes while it is read, so a copy of it would be out of date.")
    return arrays[name]


def _layout(kernel: Kernel, axes: Sequence[str]) -> list[Axis]:
    if len(set(axes)) != len(axes):
        raise IllegalOpt("each axis may be named once.")
    return [find_loop(kernel, axis)[1].axis for axis in axes]


def _fresh_name(kernel: Kernel, name: str) -> str:
    return unused_name(name, {stage.name for stage in kernel.stages})


def _scratch(name: str, value: Node, axes: Sequence[Axis]) -> Array:
    return Array(name, value.dtype, tuple(axis.limit for axis in axes), Memory.SCRATCH)


def _scratch_for_fold(name: str, fold: Fold, axes: Sequence[Axis]) -> list[Array]:
    return [_scratch(name + (f"_{number}" if number else ""), value, axes) for number, value in enumerate(fold.values)]


def _stage_copy(kernel: Kernel, array: Array) -> Kernel:
    # Where a merged loop reads a[…, ij // n, ij % n], the copy has one axis for those two, so that it can be placed.
    loads = [load for other in kernel.stages for load in other.loads if load.arg == array]
    runs: list[list[int]] = []
    for at in range(len(array.shape)):
        if at and all(load.inputs[at].op is Op.MOD for load in loads):
            runs[-1].append(at)
        else:
            runs.append([at])
    parts = [array._replace(shape=tuple(array.shape[at] for at in run)) for run in runs]
    shape = tuple(product(part.shape) for part in parts)
    copy = Array(_fresh_name(kernel, f"{array.name}_tile"), array.dtype, shape, Memory.SCRATCH)
    axes, index = name_axes(shape, Role.PARALLEL)
    digits = [digit for at, part in zip(index, parts, strict=True) for digit in _digits(at, part.shape)]
    producer = with_qualified_axes(Stage(copy.name, tuple(map(Loop, axes)), (Write(copy, index, array.load(*digits)),)))

    def from_copy(load: Node) -> Node | None:
        if load.arg != array:
            return None
        return copy.load(
            *(part.address(load.inputs[run[0] : run[-1] + 1]) for run, part in zip(runs, parts, strict=True))
        )

    rewrite = load_rewriter(from_copy)
    first = next(other for other in kernel.stages if array in other.arrays_read)
    kernel = replace(kernel, stages=tuple(other.map(rewrite) for other in kernel.stages))
    return kernel.with_stage(first, producer, kernel.stage_named(first.name))


def _digits(number: Node, shape: Shape) -> list[Node]:
    """The index of the element with this row-major number."""
    quotients = [number // index_of(product(shape[at + 1 :])) for at in range(len(shape))]
    return [simplify_index(x % index_of(shape[at]) if at else x) for at, x in enumerate(quotients)]


def _stage_operand(kernel: Kernel, array: Array, layout: list[Axis], in_bytes: bool = False) -> Kernel:
    readers = [other for other in kernel.stages if array in other.arrays_read]
    reader = next(
        (other for other in readers if set(layout) <= {*kernel.loops_around(other.within), *other.axes}), None
    )
    if reader is None:
        raise IllegalOpt(f"no stage reads {array.name} inside all of those loops.")
    around = kernel.loops_around(reader.within)
    operand = _largest_operand(reader, array, frozenset((*layout, *around)), in_bytes)
    reduced = [axis.name for axis in layout if axis in reader.axes_that_are(Role.REDUCING)]
    if reduced and operand in walk(reader.results):
        raise IllegalOpt(f"{array.name} is read after the reduction over {reduced[0]} has ended. Leave that out.")
    tile = _scratch(_fresh_name(kernel, f"{array.name}_tile"), operand, layout)
    index = tuple(axis.node for axis in layout)
    visible = {*layout, *operand.axes}
    enclosing = (reader, *kernel.hosts(reader))
    guards = [guard for host in enclosing for guard in host.guards if guard.condition.axes <= visible]
    # A padded tile is read whole, so what lies past the end is filled with zeros.
    padding = [guard.condition for guard in guards if guard.tail is Tail.PAD and not _is_padded(kernel, operand)]
    write = Write(tile, index, all_of(padding).where(operand, 0) if padding else operand)
    is_tested = operand in walk(guard.condition for guard in reader.guards)  # so it is read even where a guard fails
    unpadded = tuple(guard for guard in guards if guard.tail is not Tail.PAD and not is_tested)
    draft = Stage(tile.name, tuple(map(Loop, layout)), (write,), None, unpadded)
    copies = {axis: Axis(f"{tile.name}.{_name_among(axis, layout)}", axis.extent) for axis in layout}
    producer = rename_axes(draft, copies)
    needed = {axis for node in producer.expressions for axis in node.axes}
    sources = [other for other in kernel.stages if not other.arrays_written.isdisjoint(producer.arrays_read)]
    needed |= {source.within for source in sources if source.within}
    # Nothing can come between the loops that make tasks, so inside one of them is inside them all.
    tasks = {loop.axis for other in kernel.stages for loop in other.loops if loop.mode.makes_tasks}.intersection(around)
    needed |= set() if tasks.isdisjoint(needed) else tasks
    producer = replace(producer, within=next((axis for axis in reversed(around) if axis in needed), None))
    return kernel.with_stage(reader, producer, reader.map(Rewriter(NO_RULES, {operand: tile.load(*index)})))


def _is_padded(kernel: Kernel, operand: Node) -> bool:
    """Whether a value is an element of a copy that has whole tiles already."""
    writers = [other for other in kernel.stages if operand.op is Op.LOAD and operand.arg in other.arrays_written]
    if len(writers) != 1 or writers[0].guards:
        return False
    sizes = zip(operand.inputs, operand.argument(Array).shape, strict=True)
    return all(at.op is Op.RANGE and at.argument(Axis).limit == size for at, size in sizes)


def _name_among(axis: Axis, axes: list[Axis]) -> str:
    """Its bare name, unless another of these has that, or splitting one of the two could give the other's."""
    pairs = (sorted((bare_name(axis), bare_name(other)), key=len) for other in axes if other != axis)
    clashes = any(long.startswith(short) and set(long[len(short) :]) <= {"0", "1"} for short, long in pairs)
    return axis.name.replace(".", "_") if clashes else bare_name(axis)


def _largest_operand(reader: Stage, array: Array, allowed: frozenset[Axis], in_bytes: bool) -> Node:
    usable: set[Node] = set()  # it can be computed ahead of the stage
    holding: list[Node] = []
    for node in walk(reader.expressions):
        changes = node.op is Op.PART or (node.op is Op.LOAD and node.arg in reader.arrays_written)
        is_bound = node.op is Op.DOT  # to the reader's vector, whose width its instruction has
        if not changes and not is_bound and node.axes <= allowed and usable.issuperset(node.inputs):
            usable.add(node)
            is_load = node.op is Op.LOAD and node.arg == array
            if (is_load and not holding) or (holding and holding[-1] in node.inputs and node.dtype is not INDEX):
                holding.append(node)
    if not holding:
        load = next(load for load in reader.loads if load.arg == array)
        missing = ", ".join(sorted(axis.name for axis in load.axes - allowed))
        raise IllegalOpt(
            f"{load!r} also depends on {missing or 'what this stage writes'}. Name every axis that it uses."
        )
    return [node for node in holding if node.dtype.itemsize == 1 or not in_bytes][-1]


def _stage_accumulator(kernel: Kernel, whole: Stage) -> Kernel:
    assert whole.fold
    if any(other.within in whole.axes for other in kernel.stages):
        raise IllegalOpt(f"other stages are placed inside {whole.name}. Do this before placing them.")
    name, layout = _fresh_name(kernel, f"{whole.name}_total"), whole.axes_that_are(Role.PARALLEL)
    arrays, index = _scratch_for_fold(name, whole.fold, layout), tuple(axis.node for axis in layout)
    writes = tuple(Write(array, index, part) for array, part in zip(arrays, whole.fold.parts, strict=True))
    producer = with_qualified_axes(replace(whole, name=name, writes=writes))
    loops = tuple(loop for loop in whole.loops if loop.axis in layout)
    epilogue = replace(whole, loops=loops, fold=None, guards=whole.guards_of_writes)
    loads = {part: array.load(*index) for array, part in zip(arrays, whole.fold.parts, strict=True)}
    return kernel.with_stage(whole, producer, epilogue.map(Rewriter(NO_RULES, loads)))


def scanned_axis(stage: Stage) -> Axis | None:
    """The axis along which each of a stage's elements is made from the one before it, if it is a scan."""
    ordered, write = stage.axes_that_are(Role.ORDERED), stage.writes[0]
    if len(ordered) != 1 or ordered[0].node not in write.position:
        return None
    previous = _one_step_back(write.array, write.position, ordered[0])
    return ordered[0] if [load for load in stage.loads if load.arg == write.array] == [previous] else None


def _one_step_back(array: Array, index: Index, axis: Axis) -> Node:
    return array.load(*(simplify_index(at - 1) if at is axis.node else at for at in index))


def _stage_scan(kernel: Kernel, whole: Stage) -> Kernel:
    along, (write,) = scanned_axis(whole), whole.writes
    assert along is not None
    tasks = tuple(loop for loop in whole.loops if loop.mode.makes_tasks)
    loops = whole.loops[len(tasks) :]
    layout = [loop.axis for loop in loops]
    if any(other.within in layout for other in kernel.stages):
        raise IllegalOpt(f"other stages are placed inside {whole.name}. Do this before placing them.")
    running, index = _scratch(_fresh_name(kernel, "running"), write.value, layout), tuple(x.node for x in layout)
    previous = {_one_step_back(write.array, write.position, along): _one_step_back(running, index, along)}
    writes = (Write(running, index, Rewriter(NO_RULES, previous)(write.value)),)
    producer = Stage(running.name, loops, writes, None, whole.guards, tasks[-1].axis if tasks else whole.within)
    copy = replace(whole, writes=(write._replace(value=running.load(*index)),))
    copy = rename_axes(copy, {along: along._replace(role=Role.PARALLEL)})
    return kernel.with_stage(whole, with_qualified_axes(producer), copy)


def factor(kernel: Kernel, axis: str, amount: int | None = None) -> Kernel:
    """out = sum((k0, k1), x)  →  partial[k1] = sum(k0, x);  out = sum(k1_all, partial[k1_all])

    Each term of a reduction waits for the one before. Partial results are independent, so lanes, cores or threads can
    each take one. The axis becomes a parallel one of the new stage, which takes over every loop from the first reducing
    one in. Halide and TVM: `rfactor`.
    """
    whole, chosen = find_serial_loop(kernel, axis)
    if chosen.role is not Role.REDUCING:
        raise IllegalOpt(f"{axis} is not reduced over.")
    if amount is not None:
        return factor(split(kernel, axis, amount), f"{axis}1")
    if len(whole.axes_that_are(Role.REDUCING)) == 1:
        raise IllegalOpt(
            f"{axis} is the only reducing axis, so nothing would be left to add up. factor({axis}, 16) splits it first."
        )
    if whole.shuffled_axes:
        raise IllegalOpt(f"{whole.name} is shuffled already. Do this before that.")
    first = whole.axes.index(whole.axes_that_are(Role.REDUCING)[0])
    freed = chosen._replace(role=Role.PARALLEL)
    kernel = replace_everywhere(kernel, {chosen: freed.node}, {chosen: (Loop(freed),)})
    whole = kernel.stage_named(whole.name)
    assert whole.fold
    outer, inner = whole.loops[:first], whole.loops[first:]
    kept = [loop for loop in inner if loop.axis.role is Role.PARALLEL]
    name = _fresh_name(kernel, "partial" if whole is kernel.stages[-1] else f"{whole.name}_partial")
    arrays = _scratch_for_fold(name, whole.fold, [loop.axis for loop in kept])
    index = tuple(loop.axis.node for loop in kept)
    writes = tuple(Write(array, index, part) for array, part in zip(arrays, whole.fold.parts, strict=True))
    guards = tuple(guard for guard in whole.guards if not whole.axes_of(guard).isdisjoint(x.axis for x in inner))
    partial = Stage(name, inner, writes, whole.fold, guards, outer[-1].axis if outer else whole.within)

    tile = tuple(loop for loop in kept if loop.axis != freed)
    is_vector = bool(tile) and tile[-1].mode is Mode.VECTOR
    joining = Loop(freed, Mode.UNROLLED if freed.extent in range(FEW_PARTIALS + 1) and not tile else Mode.SERIAL)
    final = replace(
        whole,
        loops=(*outer, *tile[: len(tile) - is_vector], joining, *tile[len(tile) - is_vector :]),
        fold=Fold(whole.fold.combiner, tuple(array.load(*index) for array in arrays)),
        guards=whole.guards_of_writes,
    )
    taken = {axis.name for other in kernel.stages for axis in other.axes}
    names = {axis: axis._replace(name=_unused(f"{axis.name}_all", taken)) for axis, _, _ in kept}
    names[freed] = names[freed]._replace(role=Role.REDUCING)
    return kernel.with_stage(whole, partial, rename_axes(final, names))


def _unused(name: str, taken: set[str]) -> str:
    return name if name not in taken else _unused(f"{name}_", taken)


class Region(NamedTuple):
    """The part of one dimension that an iteration needs: `size` elements from `start`."""

    start: Node
    size: int


def place(kernel: Kernel, name: str, axis: str) -> Kernel:
    """for i: t[i] = …;  for i0: for i1: … t[i0·4 + i1]  →  for i0: (for i in range(4): t[i] = …;  for i1: … t[i1])

    Each iteration computes just the part of the stage that it reads, which is then still in the cache. Working out
    that part is *bounds inference*. `place(t, inline)` puts the stage's formula wherever it was read.
    Halide and TVM: `compute_at` and `compute_inline`.
    """
    stages = {stage.name: stage for stage in kernel.stages}
    movable = [stage.name for stage in kernel.stages if stage.writes[0].array.memory is Memory.SCRATCH]
    if name not in movable:
        problem = f"{name} is an output, and is written whole" if name in stages else f"there is no stage {name}"
        cure = f"These can be placed: {', '.join(movable)}." if movable else "stage(…) makes one."
        raise IllegalOpt(f"{problem}. {cure}")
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
    if bound := next((own for own in stage.loops if own.mode.makes_tasks), None):
        raise IllegalOpt(f"{name} is shared among the {bound.mode.value}, so it cannot run inside another loop.")
    loads = [load for other in kernel.stages for load in other.loads if load.arg in stage.arrays_written]
    shape = stage.writes[0].array.shape
    fixed = frozenset(around)
    regions = [_region([load.inputs[at] for load in loads], fixed, largest(size)) for at, size in enumerate(shape)]
    return _narrow(kernel.with_stage(stage, replace(stage, within=loop.axis)), name, regions)


def _region(positions: list[Node], fixed: frozenset[Axis], size: int) -> Region | None:
    """Bounds inference: what these positions cover while the `fixed` axes stand still. None if it may be everything."""
    starts, lows, highs = set(), [], []
    for position in positions:
        form = linear_form(position)
        is_still = {term: term.axes <= fixed and not loads_in((term,)) for term in form.terms}
        still = LinearForm({term: stride for term, stride in form.terms.items() if is_still[term]})
        low, high = form.plus(still, -1).bounds
        starts.add(still.node)
        lows.append(low)
        highs.append(high)
    if len(starts) != 1 or ZERO in starts or max(highs) - min(lows) + 1 >= size:
        return None
    return Region(simplify_index(starts.pop() + min(lows)), max(highs) - min(lows) + 1)


def _in_whole_panels(position: Node, region: Region) -> tuple[Node, Region]:
    """A region of j0·n + j1 as one of j0, if it covers all of j1 wherever it starts."""
    form, start = linear_form(position), linear_form(region.start)
    if len(form.terms) == 2 and all(term.op is Op.RANGE for term in form.terms):
        inner, outer = sorted(form.terms, key=form.terms.__getitem__)
        width = inner.argument(Axis).limit
        is_aligned = region.size % width == 0 and simplify_index(start.node % width) is ZERO
        if is_aligned and form.node is simplify_index(outer * width + inner):
            return outer, Region(simplify_index(start.node // width), region.size // width)
    return position, region


def _narrow(kernel: Kernel, name: str, regions: list[Region | None]) -> Kernel:
    """Make a stage compute, and hold, only these regions of its array."""
    stage = kernel.stage_named(name)
    values: dict[Axis, Node] = {}
    loops: dict[Axis, tuple[Loop, ...]] = {}
    guards: list[Guard] = []
    for position, region in zip(stage.writes[0].position, regions, strict=True):
        if region is None:
            continue
        position, region = _in_whole_panels(position, region)
        if position.op is not Op.RANGE or Loop(whole := position.argument(Axis)) not in stage.loops:
            raise IllegalOpt(
                f"the axes in {position!r} have been reshaped already. Place a stage first, and then do that."
            )
        part = whole._replace(extent=region.size)
        loops[whole] = (Loop(part),) if region.size > 1 or any(other.within == whole for other in kernel.stages) else ()
        values[whole] = simplify_index(region.start + part.node) if loops[whole] else region.start
        tests = (simplify_index(values[whole] >= 0), simplify_index(values[whole] < index_of(whole.extent)))
        guards += [Guard(test, Tail.PAD if stage.fold else Tail.PEEL) for test in tests if test is not TRUE]
    kernel = replace_everywhere(kernel, values, loops)

    def narrowed(array: Array, index: Index) -> tuple[Array, Index]:
        shape, position = [], []
        for at, size, region in zip(index, array.shape, regions, strict=True):
            if region is None or region.size > 1:
                shape.append(region.size if region else size)
                position.append(simplify_index(at - region.start) if region else at)
        return array._replace(shape=tuple(shape)), tuple(position)

    def read_narrowed(load: Node) -> Node | None:
        if load.arg not in stage.arrays_written:
            return None
        array, index = narrowed(load.argument(Array), load.inputs)
        return array.load(*index)

    rewrite = load_rewriter(read_narrowed)
    placed = kernel.stage_named(name)
    writes = tuple(Write(*narrowed(write.array, write.position), write.value) for write in placed.writes)
    kernel = kernel.with_stage(placed, replace(placed, writes=writes, guards=(*placed.guards, *guards)))
    stages = (
        other if other.arrays_read.isdisjoint(stage.arrays_written) else other.map(rewrite) for other in kernel.stages
    )
    return replace(kernel, stages=tuple(stages))


def _inline(kernel: Kernel, stage: Stage) -> Kernel:
    if stage.fold:
        raise IllegalOpt(f"{stage.name} has a reduction, and a stage can have only one. Place it in a loop instead.")
    if stage.axes_that_are(Role.ORDERED):
        raise IllegalOpt(f"each element of {stage.name} needs the one before. Place it in a loop instead.")
    (array, position, value, _, _), *_ = stage.writes
    plain = [at for at in position if at is not ZERO]
    if any(at.op is not Op.RANGE for at in plain) or any(other.within in stage.axes for other in kernel.stages):
        raise IllegalOpt(f"the loops of {stage.name} have been reshaped already. Inline it first.")

    def recompute(load: Node) -> Node | None:
        if load.arg != array:
            return None
        values = {at.argument(Axis): to for at, to in zip(position, load.inputs, strict=True) if at is not ZERO}
        return Substitution(values, simplify)(value)

    rewrite, simplifier = load_rewriter(recompute), Rewriter(simplify, quiet=True)
    others = (other for other in kernel.stages if other is not stage)
    stages = (other.map(rewrite).map(simplifier) if array in other.arrays_read else other for other in others)
    return replace(kernel, stages=tuple(stages))
