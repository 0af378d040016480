"""How a stage moves through memory along each axis, and what that makes a vector cost.

Costs are in the time of one vector FMA, which is about two simple instructions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from nbgrad.compile.fusion.costs import COSTS
from nbgrad.compile.ir.dtype import FLOAT64, INDEX
from nbgrad.compile.ir.kernel import Array, Mode, Stage, loads_in
from nbgrad.compile.ir.linear import linear_form
from nbgrad.compile.ir.node import ZERO, Axis, Node, constant, walk
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.rewrite import Substitution
from nbgrad.compile.recipes.draft import Draft, power_above
from nbgrad.compile.rules.algebra import simplify
from nbgrad.compile.target import Target


def address_of(access: Node) -> Node:
    return access.argument(Array).address(access.inputs)


@lru_cache(maxsize=4096)
def stride(access: Node, axis: Axis) -> int | None:
    """The distance between the elements that a load reads at neighbouring positions, if it is constant."""
    return linear_form(address_of(access)).stride(axis) if axis in access.axes else 0


def first_step(access: Node, axis: Axis) -> int | None:
    """How far an access moves at the first step along an axis. Unlike its stride, a merged axis has one too."""
    if (step := stride(access, axis)) is not None:
        return step
    if any(axis in load.axes for load in loads_in(access.inputs)):
        return None  # data decides
    origin = dict.fromkeys(access.axes, ZERO)
    here, there = (Substitution(at, simplify)(address_of(access)) for at in (origin, origin | {axis: constant(1)}))
    distance = linear_form(there - here)
    return None if distance.terms else distance.offset


def stores_of(stage: Stage) -> list[Node]:
    """A stage's writes, each as the load of what it writes."""
    return [write.array.load(*write.position) for write in stage.writes]


def fitted(lanes: int, axis: Axis) -> int:
    """No more lanes than the power of two that covers an axis."""
    return min(lanes, power_above(axis.limit))


def lanes_for(stage: Stage, target: Target) -> int:
    is_double = any(node.dtype is FLOAT64 for node in walk(stage.terms or stage.results))
    return max(target.vector_bytes // (8 if is_double else 4), 1)


def arithmetic_cost(roots: Iterable[Node], inside: Axis | None = None) -> float:
    """The cost of some expressions, or of the part of them that cannot be hoisted out of the loop `inside`."""
    varying = (node for node in walk(roots) if inside is None or inside in node.axes)
    return sum(COSTS[node.op] for node in varying if node.dtype is not INDEX) / 2


def access_cost(access: Node, axis: Axis | None, lanes: int) -> float:
    """A vector along `axis` is one instruction, a few with a shuffle, or one for each lane."""
    if axis is None:
        return 0.5
    step = stride(access, axis)
    if step is None and access.argument(Array).shape == (lanes,):  # a table in one register
        return 1.5
    return 0.5 if step in (0, 1) else 1.5 if step in (-1, 2) else fitted(lanes, axis) * (1 if step else 1.5)


def reading_cost(roots: Sequence[Node], axis: Axis | None, lanes: int) -> float:
    """One evaluation of some expressions, as a vector along `axis` or, with None, as scalars."""
    arithmetic, loads = _arithmetic_and_loads(tuple(roots))
    return arithmetic + sum(access_cost(load, axis, lanes) for load in loads)


@lru_cache(maxsize=16)  # each axis in turn is tried as the vector's
def _arithmetic_and_loads(roots: tuple[Node, ...]) -> tuple[float, list[Node]]:
    return arithmetic_cost(roots), loads_in(roots)


def writing_cost(stage: Stage, axis: Axis | None, lanes: int) -> float:
    """One evaluation of a stage's writes."""
    stores = sum(1 if not axis or stride(store, axis) == 1 else 1.5 * fitted(lanes, axis) for store in stores_of(stage))
    return stores + reading_cost(stage.results, axis, lanes)


def merge_short_axes(draft: Draft, name: str, lanes: int) -> None:
    """Join neighbouring loops that walk memory as one, where the inner alone would waste lanes or be very short."""
    while True:
        stage = draft.stage(name)
        serial = [loop.axis for loop in stage.loops if loop.mode is Mode.SERIAL]
        for outer, inner in reversed(list(pairwise(serial))):
            is_short = inner.limit < 4 * lanes or (inner.limit % lanes and inner.limit < 32 * lanes)
            if is_short and walk_as_one(stage, outer, inner) and draft.attempt("merge", outer, inner):
                break
        else:
            return


def walk_as_one(stage: Stage, outer: Axis, inner: Axis) -> bool:
    if outer.role is not inner.role or not isinstance(inner.extent, int):
        return False
    accesses = [*stage.loads, *stores_of(stage)]
    values = (*stage.terms, *(write.value for write in stage.writes), *(guard.condition for guard in stage.guards))
    others = walk(values, stop=lambda node: node.op is Op.LOAD or node.dtype is INDEX)
    for index in [*map(address_of, accesses), *(node for node in others if node.dtype is INDEX)]:
        form = linear_form(index)
        far, near = form.stride(outer), form.stride(inner)
        if far is None or near is None or far != near * inner.extent:
            return False
    return True
