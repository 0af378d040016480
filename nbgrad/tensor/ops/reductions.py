"""Sums, products and extremes over axes. `axis` is one axis, several, or None for all."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import math

from nbgrad.compile.ir.combiner import ARGMAX, ARGMIN, MAXIMUM, MINIMUM, PRODUCT, SUM, Combiner
from nbgrad.compile.ir.dtype import FLOAT32, INT32, INT64, DType
from nbgrad.compile.ir.size import capacity
from nbgrad.tensor import primitives
from nbgrad.tensor.arguments import Axes, to_axes, to_axis
from nbgrad.tensor.dtypes import DTypeLike, accumulator, floating, to_dtype, total_dtype
from nbgrad.tensor.tensor import Tensor, family, value_in


def reduce(combiner: Combiner, x: Tensor, axis: Axes, keepdim: bool) -> Tensor:
    """x combined over the user's axes, in x's own dtype."""
    shape = value_in(x).shape
    axes = to_axes(axis, len(shape))
    result = primitives.reduce(combiner, x, axes)
    return primitives.reshape(result, [1 if i in axes else size for i, size in enumerate(shape)]) if keepdim else result


def summing_dtype(x: Tensor, axis: Axes, result: DType) -> DType:
    """The dtype in which to sum x for this result. Short sums of small integers are exact in 32 bits, and faster."""
    if result is INT64 and x.dtype.itemsize < 4:
        shape = value_in(x).shape
        if capacity(shape[along] for along in to_axes(axis, len(shape))) * (int(x.dtype.highest) + 1) < 2**31:
            return INT32
    return accumulator(result)


def _extreme(combiner: Combiner, x: Tensor, axis: Axes, keepdim: bool) -> Tensor:
    if any(x.shape[along] == 0 for along in to_axes(axis, x.ndim)):
        error = RuntimeError if axis is None else IndexError
        raise error(f"an empty axis of the shape {x.shape} has no {combiner.name}")
    return reduce(combiner, x, axis, keepdim)


def _position(combiner: Combiner, x: Tensor, axis: int | None, keepdim: bool) -> Tensor:
    if axis is not None and x.ndim:
        return _extreme(combiner, x, to_axis(axis, x.ndim), keepdim)
    position = _extreme(combiner, x.flatten(), to_axis(axis or 0, 1), False)
    return position.reshape((1,) * x.ndim) if keepdim else position


@family
class Reductions:
    def sum(self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
        """The sum. That of integers or bools is int64. Floats are summed in 32 bits at least, and keep their dtype.

        >>> Tensor([[1, 2], [3, 4]]).sum(axis=1).tolist()
        [3, 7]
        """
        x = self if dtype is None else self.cast(dtype)
        result = total_dtype(x.dtype) if dtype is None else x.dtype
        total = reduce(SUM, primitives.cast(x, summing_dtype(x, axis, result)), axis, keepdim)
        return primitives.cast(total, result)

    def prod(self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
        """The product. That of integers or bools is int64.

        >>> Tensor([[1, 2], [3, 4]]).prod(axis=0).tolist()
        [3, 8]
        """
        x = self.cast(total_dtype(self.dtype) if dtype is None else dtype)
        return reduce(PRODUCT, x.cast(FLOAT32) if x.dtype.is_narrow_float else x, axis, keepdim).cast(x.dtype)

    def mean(self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
        """The mean. That of bools or integers is a float, and that of nothing is NaN.

        >>> Tensor([[1, 2], [3, 4]]).mean(axis=1).tolist()
        [1.5, 3.5]
        """
        result = floating(self.dtype) if dtype is None else to_dtype(dtype)
        count = math.prod(self.shape[along] for along in to_axes(axis, self.ndim))
        return (reduce(SUM, self.cast(accumulator(floating(result))), axis, keepdim) / count).cast(result)

    def max(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The greatest value, or NaN if there is one. Ties share the gradient evenly.

        >>> Tensor([[1, 5], [3, 4]]).max(axis=0).tolist()
        [3, 5]
        """
        return _extreme(MAXIMUM, self, axis, keepdim)

    def min(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The least value, or NaN if there is one. Ties share the gradient evenly.

        >>> Tensor([[1, 5], [3, 4]]).min().item()
        1
        """
        return _extreme(MINIMUM, self, axis, keepdim)

    def argmax(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first greatest value, or of the first NaN. With no axis, in the flattened tensor.

        >>> Tensor([[1, 5], [4, 4]]).argmax(axis=1).tolist()
        [1, 0]
        """
        return _position(ARGMAX, self, axis, keepdim)

    def argmin(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first least value, or of the first NaN. With no axis, in the flattened tensor.

        >>> Tensor([[7, 5], [2, 4]]).argmin().item()
        2
        """
        return _position(ARGMIN, self, axis, keepdim)
