"""Sorting. It is stable, and NaN is the greatest value.

Each element becomes one int64, its order above and its position below, so no two are equal and sorting those numbers
also gives the permutation. Short lines are sorted by counting, and long ones by a bitonic network.
The first few of a long line are found one at a time.
"""

# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbgrad.compile.ir.dtype import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from nbgrad.compile.ir.size import largest
from nbgrad.tensor import primitives
from nbgrad.tensor.arguments import aliases, to_axis
from nbgrad.tensor.composite import composite
from nbgrad.tensor.ops.indexing import on_axis
from nbgrad.tensor.ops.scattering import along
from nbgrad.tensor.symbolic import to_size
from nbgrad.tensor.tensor import Tensor, family

#: Up to this length, comparing all pairs in two kernels costs less than the network's many launches.
_LONGEST_COUNTED = 64
_LOW_HALF = 2**32 - 1


class Sorted(NamedTuple):
    """Values in order, and the position that each came from."""

    values: Tensor
    indices: Tensor


def _keys(x: Tensor) -> Tensor:
    """Signed integers of 32 or 64 bits that are ordered as x is."""
    signed = INT64 if x.dtype.bits == 64 else INT32
    if x.dtype.is_float:
        x = x.cast(FLOAT64 if signed is INT64 else FLOAT32)
        bits = x.bitcast(signed)  # a sign and a magnitude, so that -0 comes out equal to 0
        return (x != x).where(signed.highest, (bits < 0).where(-(bits & signed.highest), bits))
    return x.bitcast(signed) ^ signed.lowest if x.dtype in (UINT32, UINT64) else x.cast(signed)


def _by_counting(numbers: Tensor) -> Tensor:
    """Columns of distinct numbers, sorted. Each belongs after as many as are smaller."""
    ranks = (numbers[:, None] < numbers).sum(0, dtype="int32").contiguous()
    places = primitives.positions(numbers.shape, 0, numbers.device)
    return (ranks[:, None] == places).where(numbers[:, None], 0).sum(0, dtype=numbers.dtype)


def _by_network(numbers: Tensor, flips: Sequence[Tensor]) -> Tensor:
    """Columns of distinct numbers, sorted by a bitonic network.

    In each step row i meets row i ^ flip, and the earlier takes the smaller number. Rows past the end would hold the
    greatest numbers and never move, so they need not exist. `flip` is data, which makes every step the same kernel.
    """
    length, halvings = numbers.shape[0], flips[::2]
    row = primitives.iota(length, INT32, numbers.device)
    for level, mirror in enumerate(flips[1::2]):
        for flip in (mirror, *reversed(halvings[:level])):
            partner = ((row ^ flip) < length).where(row ^ flip, row)
            other = primitives.gather(numbers, [partner])
            numbers = ((other < numbers) == (row < partner)[:, None]).where(other, numbers).contiguous()
    return numbers


def _flips(longest: int, device: str) -> list[Tensor]:
    """A power of two and a mask for each level of the network."""
    levels = range(max(longest - 1, 0).bit_length())
    return [Tensor(flip, device, INT32) for level in levels for flip in (1 << level, (2 << level) - 1)]


def _by_selection(numbers: Tensor, count: int) -> Tensor:
    """The `count` smallest of each column of distinct numbers. Each is the least that exceeds the one before."""
    found = [numbers.min(0).contiguous()]
    while len(found) < count:
        found.append((numbers > found[-1]).where(numbers, INT64.highest).min(0).contiguous())
    return Tensor.stack(found)


@composite("sort")
def _order(keys: Tensor, *flips: Tensor, count: int | None) -> Tensor:
    """The permutation that sorts each column of a matrix of `_keys`. Rows after the first `count` may be left out."""
    if keys.dtype is INT64:  # by the low half, and then by the high half, which keeps that order among its ties
        first = _order(((keys & _LOW_HALF) + INT32.lowest).cast(INT32), *flips, count=None)
        second = _order((primitives.gather(keys, along(first, 0)) >> 32).cast(INT32), *flips, count=count)
        return primitives.gather(first, along(second, 0))
    numbers = ((keys.cast(INT64) << 32) | primitives.positions(keys.shape, 0, keys.device)).contiguous()
    if largest(to_size(keys.shape[0])) <= _LONGEST_COUNTED:
        numbers = _by_counting(numbers)
    else:
        numbers = _by_selection(numbers, count) if count else _by_network(numbers, flips)
    return (numbers & _LOW_HALF).cast(INT32)


def _sorted_positions(x: Tensor, axis: int, descending: bool, count: int | None = None) -> Tensor:
    """`argsort`, of which only the first `count` positions are needed."""
    if x.ndim == 0 or x.numel() == 0:
        return x.zeros_like(dtype=INT32)
    if x.shape[axis] > INT32.highest:
        raise RuntimeError(f"cannot sort an axis of size {x.shape[axis]}: its positions do not fit in int32")
    # With the sorted axis first, neighbours in memory take the same steps, and so vectorise.
    keys = _keys(x.detach()).transpose(axis, 0)
    columns = keys.flatten(1) if keys.ndim > 1 else keys[:, None]
    longest = largest(to_size(keys.shape[0]))
    count = count if count and count <= longest.bit_length() ** 2 // 2 else None  # about the network's number of steps
    has_network = longest > _LONGEST_COUNTED and (count is None or keys.dtype is INT64)
    order = _order(~columns if descending else columns, *_flips(longest if has_network else 0, x.device), count=count)
    return order.reshape(order.shape[0], *keys.shape[1:]).transpose(axis, 0).clone()


def _picked(x: Tensor, indices: Tensor, dim: int) -> Sorted:
    return Sorted(primitives.gather(x, along(indices, to_axis(dim, x.ndim))) if x.ndim else x.clone(), indices)


@family
class Sorting:
    def argsort(self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
        """The positions that put the values in order along an axis. Equal values keep their order, always.

        >>> Tensor([3, 1, 3, 2]).argsort(descending=True).tolist()
        [0, 2, 3, 1]
        """
        return _sorted_positions(self, to_axis(dim, self.ndim), descending)

    def sort(self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Sorted:
        """The values in order along an axis, and their positions. Equal values keep their order, and NaN is greatest.

        >>> values, indices = Tensor([2.0, float("nan"), 1.0]).sort()
        >>> values.tolist(), indices.tolist()
        ([1.0, 2.0, nan], [2, 0, 1])
        """
        return _picked(self, self.argsort(dim, descending), dim)

    @aliases(sorted="sorted_")
    def topk(self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True) -> Sorted:
        """The `k` largest or smallest values along an axis, and their positions. They always come in order.

        >>> values, indices = Tensor([1, 9, 4, 7]).topk(2)
        >>> values.tolist(), indices.tolist()
        ([9, 7], [1, 3])
        """
        axis = to_axis(dim, self.ndim)
        size = self.shape[axis] if self.ndim else 1
        if not 0 <= k <= size:
            raise RuntimeError(f"cannot take the top {k} from an axis of size {size}")
        indices = _sorted_positions(self, axis, largest, k if isinstance(k, int) else None)
        return _picked(self, on_axis(indices, axis, slice(k)) if self.ndim else indices, axis)
