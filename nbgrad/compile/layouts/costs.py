"""The cost model that chooses between the direct form of a 3×3 convolution and Winograd's.

Costs are in the time of one FMA on one lane.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbgrad.compile.ir.size import Size, capacity, ceiling_division
from nbgrad.compile.layouts.winograd import TILES
from nbgrad.compile.target import Target

#: For each element: transforming a tile's, fetching a weight's from main memory, and preparing a weight's anew.
_TRANSFORM, _FETCH, _PREPARE = 10, 8, 25
#: Winograd's form takes longer to compile, so it has to save this much.
_LEAST_SAVING = 4e6
#: The words by which a search chooses in place of the model, each with its tile.
ALGORITHMS = {"direct": None} | {f"winograd{tile}": tile for tile in TILES}


def best_tile(
    n: Size, counts: Sequence[Size], inputs: Size, outputs: Size, is_kept: bool, target: Target, chosen: str | None
) -> int | None:
    """The side of the cheapest tile, or None for the direct form. `is_kept` says that the prologue has the weights."""
    if not isinstance(inputs, int) or not isinstance(outputs, int) or inputs % (target.vector_bytes // 4):
        return None
    if chosen:
        return ALGORITHMS[chosen]
    weights, each_weight = inputs * outputs, _FETCH + _PREPARE * (not is_kept)
    costs: dict[int | None, float] = {None: 9 * weights * (capacity([n, *counts]) + each_weight) - _LEAST_SAVING}
    for tile in TILES:
        tiles = capacity([n, *(ceiling_division(count, tile) for count in counts)])
        each_point = weights * (tiles + each_weight) + tiles * (inputs + outputs) * _TRANSFORM
        costs[tile] = (tile + 2) ** 2 * each_point
    return min(costs, key=costs.__getitem__)


def integer_tiles_pay(n: Size, counts: Sequence[Size], inputs: int, outputs: int) -> bool:
    """Whether F(2×2, 3×3) is cheaper for integers. Their products are quicker, so its transforms count for more."""
    weights, tiles = inputs * outputs, capacity([n, *(ceiling_division(count, 2) for count in counts)])
    each_point = weights * (tiles + _FETCH) + tiles * (inputs + outputs) * 2.5 * _TRANSFORM
    return 16 * each_point < 9 * weights * (capacity([n, *counts]) + _FETCH / 2) - _LEAST_SAVING
