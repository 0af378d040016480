"""The recipe for sums of products: matmul, batched matmul, convolution and all of their gradients.

One operand is read as vectors, along a *column* axis that only it has. The other is broadcast, from a few positions of
a *row* axis that only it has. Their products fill a tile of registers. A panel of the vector operand is packed, so as
to stay in the second-level cache while the rows go by.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from nbgrad.compile.ir.kernel import Array, Memory, Stage, loads_in
from nbgrad.compile.ir.node import Axis, Node, Role, points
from nbgrad.compile.ir.op import Op
from nbgrad.compile.recipes.draft import Draft, pieces, share, tasks_wanted
from nbgrad.compile.recipes.pointwise import pointwise
from nbgrad.compile.recipes.strides import (
    arithmetic_cost,
    fitted,
    lanes_for,
    reading_cost,
    stores_of,
    stride,
    walk_as_one,
    writing_cost,
)
from nbgrad.compile.target import Target

#: FMAs in flight that hide their latency, on two ports of four cycles, with a little to spare.
_IN_FLIGHT = 10
_MOST_VECTORS, _MOST_ROWS = 4, 16
#: The widest panel, in columns.
_PANEL_COLUMNS = 256
_MOST_PARTS = 64
_FEW_PASSES = 28
_SHORT_SUM = 4
_NARROW = 128
#: The cost of packing one element of a broadcast operand. Other cores read it, so it passes through the last cache.
_GATHERING = 4
#: Where part of a tile may not exist, each of its vectors is written by way of memory, and a window's term is clamped.
_TESTING, _CLAMPING = 3, 0.5
_FEW_TERMS = 64
#: Tiles waste a good part of a line that is shorter than this.
_SHORT_LINE = 48
#: An operand that is large and hardly reused is read this many rows at a time, and this far along them.
_STREAMS, _STREAMED_COLUMNS = 16, 1024


class Tiling(NamedTuple):
    """A tile is `vectors` vectors along `column`, by `rows` positions of `row` and all of those of `whole`."""

    cost: float
    vector_operand: Node
    scalar_operand: Node
    column: Axis
    lanes: int
    vectors: int
    row: Axis
    rows: int
    whole: tuple[Axis, ...]
    packs: bool


def merge_rows(draft: Draft, name: str) -> None:
    """Join the axes of an image whose channels are last, so that a tile can run on from one line into the next."""
    while len(parallel := (stage := draft.stage(name)).axes_that_are(Role.PARALLEL)) > 2:
        vector = max(stage.factors, key=lambda operand: parallel[-1] in operand.axes)
        pairs = [pair for pair in pairwise(parallel) if vector.axes.isdisjoint(pair)]
        pairs = [(a, b) for a, b in pairs if b.extent in range(_SHORT_LINE) or walk_as_one(stage, a, b)]
        is_last = vector.op is Op.LOAD and stride(vector, parallel[-1]) == 1
        if not pairs or not is_last or not draft.attempt("merge", *pairs[-1]):
            return


def merge_terms(draft: Draft, name: str) -> None:
    """Join the axes of a sum that walk memory as one, such as a batch's and its sequences'."""
    while True:
        stage = draft.stage(name)
        pairs = [pair for pair in pairwise(stage.axes_that_are(Role.REDUCING)) if walk_as_one(stage, *pair)]
        if not pairs or not draft.attempt("merge", *pairs[-1]):
            return


def best_tiling(draft: Draft, name: str, broadcast: Node | None = None) -> Tiling | None:
    """The cheapest tile for a stage, or the cheapest that has `broadcast` as its scalar operand."""
    stage = draft.stage(name)
    return _cheapest(stage, draft.target, draft.kernel.loops_around(stage.within), broadcast)


@lru_cache(maxsize=64)
def _cheapest(stage: Stage, target: Target, around: tuple[Axis, ...], broadcast: Node | None) -> Tiling | None:
    operands, parallel = stage.factors, stage.axes_that_are(Role.PARALLEL)
    if not operands:
        return None
    choices = [
        (vector, scalar, column)
        for scalar, vector in (operands, operands[::-1])
        if broadcast is None or scalar is broadcast
        for column in reversed(parallel)
        if column in vector.axes and column not in scalar.axes
    ]
    # An operand that is in several panels was packed to be read along their rows, however the result lies.
    in_panels = [
        (vector, scalar, column)
        for vector, scalar, column in choices
        if len(vector.axes.intersection(parallel) - scalar.axes) > 1
        and _is_packed_already(stage, vector, column, lanes_for(stage, target))
    ]
    tilings = (tiling for choice in in_panels or choices for tiling in _tilings(stage, target, around, *choice))
    return min(tilings, key=lambda tiling: tiling.cost, default=None)


def _tilings(
    stage: Stage, target: Target, around: tuple[Axis, ...], vector: Node, scalar: Node, column: Axis
) -> Iterator[Tiling]:
    parallel, terms = stage.axes_that_are(Role.PARALLEL), points(stage.axes_that_are(Role.REDUCING))
    rows = [axis for axis in parallel if axis in scalar.axes and axis not in vector.axes]
    lanes = fitted(lanes_for(stage, target), column)
    direct, packing = reading_cost([vector], column, lanes), _packing_cost(stage, vector, column, lanes)
    packing /= points(axis for axis in around if axis not in vector.axes)  # it is done once for all of those
    # A packed operand is also dense and aligned, which pays once it is read a few times.
    packs = (direct - 0.2) * points(rows) / 6 > packing + 1 and not _is_packed_already(stage, vector, column, lanes)
    load, broadcast = 0 if packs else direct - 0.5, reading_cost([scalar], None, 1) - 0.5
    in_flight = _IN_FLIGHT if terms > _FEW_TERMS else _IN_FLIGHT - 1.5  # one short sum overlaps with the next
    for at, row in reversed(list(enumerate(rows))):
        inside = tuple(rows[at + 1 :])
        has_halo = any(row in guard.condition.axes for guard in stage.guards)
        clamping = _CLAMPING if has_halo and _slides(stage, scalar, row) else 0
        gathering = _GATHERING * points(scalar.axes.difference(around)) if _is_far_apart(scalar, stage, row) else 0
        can_join = inside and points(inside) < _MOST_ROWS and all(isinstance(axis.extent, int) for axis in inside)
        for whole in ((), inside) if can_join else ((),):
            finish = _finishing_cost(stage, column, (row, *whole)[-1], lanes)
            for count in range(1, min(_MOST_VECTORS, pieces(column.limit, lanes)) + 1):
                strips = pieces(column.limit, count * lanes) * points(parallel) / column.limit / points(rows)
                most = min((target.registers - count - 1) // count, _MOST_ROWS) // points(whole)
                for height in range(1, min(most, row.limit) + 1):
                    broadcasts = height * points(whole)
                    step = max(broadcasts * count, in_flight, 1.1 * (broadcasts + count)) + 0.1 * (broadcasts + count)
                    step += 0.5 + count * load + broadcasts * (broadcast + clamping)
                    step += _crowding(scalar, row, height, target)
                    tiles = strips * pieces(row.limit, height) * points(rows) / row.limit / points(whole)
                    testing = _TESTING if has_halo or row.limit % height or column.limit % (count * lanes) else 0
                    cost = tiles * (terms * step + broadcasts * count * (finish + testing) + 20)
                    cost += strips * count * terms * packing if packs else 0
                    cost += gathering
                    yield Tiling(cost, vector, scalar, column, lanes, count, row, height, whole, packs)


def _slides(stage: Stage, scalar: Node, row: Axis) -> bool:
    """Whether the broadcast operand is a window that moves along the rows."""
    reducing, positions = stage.axes_that_are(Role.REDUCING), [at for x in loads_in((scalar,)) for at in x.inputs]
    return any(row in at.axes and not at.axes.isdisjoint(reducing) for at in positions)


def _finishing_cost(stage: Stage, column: Axis, row: Axis, lanes: int) -> float:
    """The cost of the epilogue for one vector of a tile. One that lies across the output's rows has to be turned."""
    store = stores_of(stage)[0]
    if stride(store, column) == 1:
        return 1 + writing_cost(stage, column, lanes)
    if stride(store, row) == 1:
        return lanes * (1.5 + writing_cost(stage, row, lanes) / 8)
    return lanes * (2 + writing_cost(stage, None, 1))


def _crowding(scalar: Node, row: Axis, height: int, target: Target) -> float:
    """What a tall tile loses when its rows each need an address register, or compete for one set of the cache."""
    step = stride(scalar, row) if scalar.op is Op.LOAD else None
    is_awkward = row.limit % height or step is None or step * scalar.dtype.itemsize % 2048 == 0
    return 0.5 * max(height - 8, 0) if is_awkward else 0


def _packing_cost(stage: Stage, operand: Node, column: Axis, lanes: int) -> float:
    """The cost of packing one vector of an operand, which must have an array to pack."""
    loads = [load for load in loads_in((operand,)) if column in load.axes]
    if not loads:
        return math.inf
    transposes = arithmetic_cost([operand]) <= 6 and all(
        any(stride(load, axis) in (1, -1) for axis in stage.axes) for load in loads
    )
    return 1.5 + min(reading_cost([operand], column, lanes), 7 if transposes else 1000)


def _is_packed_already(stage: Stage, operand: Node, column: Axis, lanes: int) -> bool:
    if operand.op is not Op.LOAD or stride(operand, column) != 1 or column.limit > 64 or column.limit % lanes:
        return False
    return stride(operand, stage.axes_that_are(Role.REDUCING)[-1]) == column.limit


def parts_for(stage: Stage, tiling: Tiling, target: Target) -> int:
    """How many parts to sum the terms in. Several suit few results of very many terms, as a weight's gradient."""
    terms, width = points(stage.axes_that_are(Role.REDUCING)), tiling.vectors * tiling.lanes
    room = _room(tiling, target)
    panels = pieces(points(tiling.vector_operand.axes) // terms, width)
    rows = points(stage.axes) // points(tiling.vector_operand.axes)
    if stage.within is not None or terms < 2 * room or 2 * rows > room or panels > 2 * target.cores:
        return 1
    return min(pieces(pieces(terms, room), 2 * target.cores) * 2 * target.cores, _MOST_PARTS)


def _room(tiling: Tiling, target: Target) -> int:
    """How many terms of one tile's columns fill half of the second-level cache, which is a panel's share."""
    return target.level2_bytes // 2 // (tiling.vectors * tiling.lanes * tiling.vector_operand.dtype.itemsize)


def contraction(draft: Draft, name: str, tiling: Tiling, row_block: int | None = None) -> None:
    """With `row_block`, the loop over blocks of that many rows goes outside the columns, for other stages to join."""
    stage, target = draft.stage(name), draft.target
    parallel, reducing = stage.axes_that_are(Role.PARALLEL), list(stage.axes_that_are(Role.REDUCING))
    vector, scalar, width = tiling.vector_operand, tiling.scalar_operand, tiling.vectors * tiling.lanes
    if row_block is not None:
        draft.attempt("skip", tiling.row, row_block, reducing[-1], _MOST_VECTORS * tiling.lanes)
    is_row = {axis: axis in scalar.axes and axis not in vector.axes for axis in parallel}
    outer = [axis for axis in parallel if not is_row[axis] and axis != tiling.column]
    tiles, columns = draft.split(tiling.column, width, "pad")
    if is_packed := _is_packed_already(stage, vector, tiling.column, tiling.lanes):  # so each panel is one more tile
        tiles = [*(axis for axis in outer if axis not in scalar.axes), *tiles]
        outer = [axis for axis in outer if axis in scalar.axes]
    # Rows past the end of a window would have to be clamped anew for each term.
    rows, height = draft.split(tiling.row, tiling.rows, "clamp" if _slides(stage, scalar, tiling.row) else "pad")
    rows = [*(axis for axis in parallel if is_row[axis] and axis not in (tiling.row, *tiling.whole)), *rows]
    heights = [height, *tiling.whole]

    # A panel is several tiles side by side, or a block of the terms of one.
    room, wanted = _room(tiling, target), tasks_wanted(draft, name, tiling.cost)
    is_fetched = is_packed and stage.within is None and _comes_from_afar(vector, points(rows), target)
    if is_narrow := not tiling.packs and _are_narrow(stage, tiling):
        room = min(room, target.level2_bytes // 4 // (4 * tiling.row.limit + 4 * tiling.column.limit))
    if not (tiling.packs or is_packed or is_narrow) and _is_streamed(vector, reducing, target):
        blocks, reducing = draft.cut(reducing, _STREAMS)
        panels, tiles = draft.cut(tiles, min(_STREAMED_COLUMNS // width, pieces(points(tiles), target.cores)))
    else:
        room //= 4 if is_fetched else 1  # the next panel needs room too
        is_reused = (tiling.packs or is_packed or is_narrow) and points(rows) > 1
        blocks, reducing = draft.cut(reducing, room) if is_reused else ([], reducing)
        # Tasks that share a panel cost nothing if it is packed already, and they write longer rows.
        panels_wanted = 1 if is_packed and not is_fetched and points(rows) >= wanted else wanted
        side_by_side = min(room // points(reducing), _PANEL_COLUMNS // width, points([*outer, *tiles]) // panels_wanted)
        panels, tiles = draft.cut(tiles, side_by_side)

    # Rows are cut into blocks to make tasks, and so that sums which wait in memory between blocks of terms stay few.
    tasks = points([*outer, *panels])
    is_balanced = tasks >= wanted or (tasks % target.cores == 0 and (is_fetched or not is_packed))
    most = points(rows) if is_balanced else max(points(rows) * tasks // wanted, 1)
    most = min(most, room // 2 // tiling.rows // points(tiles)) if blocks else most
    if row_block is None:
        row_blocks, rows = draft.cut(rows, most)
    elif rows:
        others, last = rows[:-1], rows[-1]
        row_blocks, last = draft.split(last, min(row_block // tiling.rows, last.limit))
        row_blocks, rows = [*others, *row_blocks], [last]
    else:
        row_blocks = []
    tasked = [*outer, *panels, *row_blocks] if row_block is None else [*outer, *row_blocks]
    untasked = [] if row_block is None else panels
    draft.order([*tasked, *untasked, *blocks, *rows, *tiles, *reducing, *heights, columns])

    packed = []
    if tiling.packs:
        layout = [*outer, *panels, *blocks, *tiles, *reducing, columns]
        # What several tasks, or several iterations of a host's loops, would each pack is packed once, beforehand.
        around = draft.kernel.loops_around(stage.within)
        is_repeated = bool(row_blocks) or any(axis not in vector.axes and axis.limit > 1 for axis in around)
        is_shared = is_repeated and not _overlaps(vector, [*(axis for axis in around if axis in vector.axes), *layout])
        within = [*around, *tasked, *untasked, *blocks][-1:] if not is_shared else []
        layout = [*around, *layout] if is_shared else layout
        packed.append((_pack(draft, vector, tiling.column, layout), within))
    has_many_tiles = points([*panels, *tiles]) * points([*row_blocks, *rows]) > 16
    is_tall = tiling.rows >= 4 and not tiling.whole
    if row_block is None and has_many_tiles and is_tall and not is_narrow and _is_far_apart(scalar, stage, tiling.row):
        layout = [*outer, *row_blocks, *blocks, *rows, *reducing, height]
        pack = _pack(draft, scalar, tiling.row, layout)
        packed.append((pack, []))
        # A few terms of every row at a time, so that each line of the source is fetched once.
        *others, terms, last = draft.stage(pack).axes
        steps, terms = draft.split(terms, 16)
        others.sort(key=lambda axis: -abs(stride(draft.stage(pack).loads[0], axis) or 0))
        far = [axis for axis in others if abs(stride(draft.stage(pack).loads[0], axis) or 0) > tiling.row.limit]
        draft.order([*far, *steps, *(axis for axis in others if axis not in far), terms, last])
    is_window = is_packed and len(reducing) > 1 and tiling.rows <= 8 and reducing[-1].extent in range(_SHORT_SUM + 1)
    draft.unroll([reducing[-1], *heights] if is_window else heights)
    draft.vectorize(columns, tiling.lanes)
    if wanted > 1:
        hosted = any(within for _, within in packed)
        if hosted or row_block:
            draft.bind(tasked, "cores")
        else:
            share(draft, name, tasked, tiling.cost)
    if stage.within is None and row_block is None and target.dialect == "llvm":
        ends = [x for x in (*loads_in(stage.results), *stores_of(stage)) if {tiling.row, tiling.column} <= x.axes]
        for array in [x.argument(Array) for x in [vector] * (is_fetched and not row_blocks) + ends * (not blocks)]:
            if array.nbytes >= target.level2_bytes // 4:
                draft.attempt("prefetch", array.name)
    for pack, within in packed:
        for axis in within:
            draft.attempt("place", pack, axis)
        pointwise(draft, pack, tiling.cost * points(draft.kernel.loops_around(stage.within)))


def _pack(draft: Draft, operand: Node, along: Axis, layout: list[Axis]) -> str:
    """Stage an operand, laid out by those of `layout` that it depends on."""
    array = next(load.argument(Array) for load in loads_in((operand,)) if along in load.axes)
    stage = draft.kernel.owner(layout[-1])
    current = next(factor for factor in stage.factors if layout[-1] in factor.axes)
    return draft.make_stage("stage", array.name, *(axis for axis in layout if axis in current.axes))


def _overlaps(operand: Node, layout: list[Axis]) -> bool:
    """Whether packing all of an operand at once would take much more memory than its arrays do, as windows would."""
    arrays = {load.argument(Array) for load in loads_in((operand,)) if load.argument(Array).memory is not Memory.STATUS}
    return points(layout) * operand.dtype.itemsize > max(2 * sum(array.nbytes for array in arrays), 1 << 20)


def _comes_from_afar(vector: Node, passes: int, target: Target) -> bool:
    """Whether a packed operand is large, and is passed over so few times that the wait for the first pass shows."""
    array = vector.argument(Array)
    is_large = array.memory is Memory.INPUT and array.nbytes >= target.level2_bytes // 4
    return is_large and passes <= _FEW_PASSES and target.dialect == "llvm"


def _is_streamed(vector: Node, reducing: list[Axis], target: Target) -> bool:
    """Whether going down one strip of an operand would take a little of each of many pages from main memory."""
    is_far = any(abs(stride(load, reducing[-1]) or 0) >= 256 for load in loads_in((vector,)))
    return is_far and points(vector.axes) * vector.dtype.itemsize > target.level2_bytes


def _are_narrow(stage: Stage, tiling: Tiling) -> bool:
    """Whether each term is one short row of both operands, as in a weight's gradient. A block of those is compact."""
    operands, term = (tiling.scalar_operand, tiling.vector_operand), stage.axes_that_are(Role.REDUCING)[-1]
    is_short = all(operand.op is Op.LOAD and 0 < (stride(operand, term) or 0) <= _NARROW for operand in operands)
    return is_short and stride(tiling.scalar_operand, tiling.row) == 1


def _is_far_apart(scalar: Node, stage: Stage, row: Axis) -> bool:
    """Whether each term of the broadcast operand is in another cache line, of which a tile uses little."""
    if scalar.op is not Op.LOAD or _overlaps(scalar, list(scalar.axes)):
        return False
    term = stage.axes_that_are(Role.REDUCING)[-1]
    return stride(scalar, row) == 1 and abs(stride(scalar, term) or 0) >= 64 and term.limit >= 128
