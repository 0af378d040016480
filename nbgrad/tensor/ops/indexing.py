"""Indexing with ints, slices, None and `...`, which gives views. Any other index goes to `advanced_indexing`."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from nbgrad.tensor import primitives
from nbgrad.tensor.promotion import OperandLike
from nbgrad.tensor.symbolic import Bound, from_size, to_size
from nbgrad.tensor.tensor import Tensor, family


def is_basic(item: object) -> bool:
    return item is None or item is ... or (isinstance(item, (slice, int, Bound, np.integer)) and type(item) is not bool)


class Indexer:
    """An index that does the indexing itself, as a range of a formula in `nbgrad.lang` does."""

    def read_from(self, tensor: Tensor, items: Sequence[Any]) -> Tensor:
        """`tensor[items]`, where this is one of the items."""
        raise NotImplementedError

    def write_to(self, tensor: Tensor, items: Sequence[Any], value: Any) -> None:
        """`tensor[items] = value`, where this is one of the items, or the value."""
        raise NotImplementedError


def _first_traced(items: Sequence[Any]) -> Indexer | None:
    return next((item for item in items if isinstance(item, Indexer)), None)


def _span(item: slice, size: int) -> tuple[int, int, int]:
    """A slice's first position, its step and its length. This is `slice.indices`, for sizes that may be symbolic."""
    if item.start is item.stop is item.step is None:
        return 0, 1, size
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(given: Any, default: int) -> int:
        if given is None:
            return default
        end = from_size(to_size(given))
        return max(end + size, low) if end < 0 else min(end, high)

    start, stop = clamp(item.start, low if step > 0 else high), clamp(item.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    return start, step, max(distance if step == 1 else (distance + abs(step) - 1) // abs(step), 0)


def without_ellipsis(items: Sequence[Any], used: int, shape: tuple[int, ...]) -> Sequence[Any]:
    """An index with whole slices for the axes that it leaves out. `used` counts its axes, with `...` as one."""
    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = len(shape) - used + len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    place = ellipses[0] if ellipses else len(items)
    return (*items[:place], *[slice(None)] * spare, *items[place + 1 :])


def basic_view(x: Tensor, items: Sequence[Any]) -> Tensor:
    """x[items], where every item `is_basic`."""
    shape = x.shape
    spans: list[tuple[int, int, int]] = []
    result: list[int] = []
    for item in without_ellipsis(items, len([item for item in items if item is not None]), shape):
        if item is None:
            result.append(1)
            continue
        size = shape[len(spans)]
        if isinstance(item, slice):
            spans.append(_span(item, size))
            result.append(spans[-1][2])
        else:
            position = from_size(to_size(item))
            if not -size <= position < size:
                raise IndexError(f"index {position} is out of range for axis {len(spans)} of size {size}")
            spans.append((position + size if position < 0 else position, 1, 1))
    starts, steps, counts = zip(*spans, strict=True) if spans else ((), (), ())
    view = primitives.strided(x, starts, steps, counts)
    return view if {slice, EllipsisType}.issuperset(map(type, items)) else primitives.reshape(view, result)


def on_axis(x: Tensor, axis: int, item: slice) -> Tensor:
    """x sliced along one axis."""
    return basic_view(x, (*[slice(None)] * axis, item))


def _same_view(a: Tensor, b: Tensor) -> bool:
    while a is not b:
        if a._parent is None or b._parent is None or a._step != b._step:
            return False
        a, b = a._parent, b._parent
    return True


@family
class Indexing:
    def __getitem__(self: Tensor, index: Any) -> Tensor:
        """PyTorch's indexing, and NumPy's negative steps.

        Ints, 0-d tensors, slices, None and `...` give a view. Any other tensor, or a list, makes it a copy. A
        position that is out of range raises IndexError, at the latest when the result is computed. A mask is computed
        at once, to count its elements. As in NumPy, uint8 holds positions and a nested list is one array.

        >>> Tensor.arange(6).reshape(2, 3)[-1, ::-1].tolist()
        [5, 4, 3]
        """
        items = index if isinstance(index, tuple) else (index,)
        if all(map(is_basic, items)):
            return basic_view(self, items)
        traced = _first_traced(items)
        return self._read_advanced(items) if traced is None else traced.read_from(self, items)

    def __setitem__(self: Tensor, index: Any, value: OperandLike) -> None:
        """Write to the elements that the index selects. The two sides may overlap.

        Of several writes to one element the last wins. A write through a mask stays lazy, and so works under `jit`,
        if the value is the same for every element selected.

        >>> x = Tensor([1, 2, 3])
        >>> x[1:] = x[:-1]
        >>> x.tolist()
        [1, 1, 2]
        """
        items = index if isinstance(index, tuple) else (index,)
        if (traced := _first_traced((*items, value))) is not None:
            return traced.write_to(self, items, value)
        if not all(map(is_basic, items)):
            return self._write_advanced(items, value)
        view = basic_view(self, items)
        if not (isinstance(value, Tensor) and _same_view(view, value)):  # `x[i] += 1` has already written
            view.assign(value)

    def __len__(self: Tensor) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return int(self.shape[0])

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: Tensor, item: OperandLike) -> bool:
        return bool(self.eq(item).any())
