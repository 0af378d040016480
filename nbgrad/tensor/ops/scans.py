"""Running totals along an axis. Each element of a result includes the element at its own position."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import math

from nbgrad.compile.ir.combiner import MAXIMUM, MINIMUM, PRODUCT, SUM
from nbgrad.compile.ir.dtype import FLOAT32
from nbgrad.compile.ir.size import largest
from nbgrad.tensor.arguments import to_axis
from nbgrad.tensor.autograd.vjp import reaches, shift
from nbgrad.tensor.dtypes import DTypeLike, total_dtype
from nbgrad.tensor.ops.reductions import summing_dtype
from nbgrad.tensor.primitives import pad, scan, strided, with_gradient
from nbgrad.tensor.promotion import narrowed, widened
from nbgrad.tensor.tensor import Tensor, family, value_in

_LONGEST_RUN = 1024
_BLOCK = 256


def _running_sum(x: Tensor, axis: int) -> Tensor:
    """A long run of floats is summed in blocks, or the total would grow until each new term is lost in its rounding."""
    if not (x.dtype.is_float and x.ndim and largest(value_in(x).shape[axis]) > _LONGEST_RUN):
        return scan(SUM, x, axis)
    shape = x.shape
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    count = (size + _BLOCK - 1) // _BLOCK
    padded = pad(x, [(0, count * _BLOCK - size if other == axis else 0) for other in range(x.ndim)])
    within = scan(SUM, padded.reshape(*before, count, _BLOCK, *after), axis + 1)
    totals = within[(*[slice(None)] * (axis + 1), slice(-1, None))]
    running = within + shift(_running_sum(totals, axis), axis, 1, 0)
    return strided(running.flatten(axis, axis + 1), (0,) * x.ndim, (1,) * x.ndim, shape).clone()


@family
class Scans:
    def cumsum(self: Tensor, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
        """The running sum, in the dtype that `sum` would give.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        x = self if dtype is None else self.cast(dtype)
        result, axis = total_dtype(x.dtype) if dtype is None else x.dtype, to_axis(axis, x.ndim)
        return _running_sum(x.cast(summing_dtype(x, axis, result)), axis).cast(result)

    def cumprod(self: Tensor, axis: int, dtype: DTypeLike | None = None) -> Tensor:
        """The running product, in the dtype that `prod` would give.

        >>> Tensor([2, 3, 4]).cumprod(0).tolist()
        [2, 6, 24]
        """
        x = self.cast(total_dtype(self.dtype) if dtype is None else dtype)
        return scan(PRODUCT, x.cast(FLOAT32) if x.dtype.is_narrow_float else x, to_axis(axis, x.ndim)).cast(x.dtype)

    def cummax(self: Tensor, axis: int = 0) -> Tensor:
        """The greatest value so far, or NaN from the first NaN on.

        >>> Tensor([1, 3, 2]).cummax().tolist()
        [1, 3, 3]
        """
        return scan(MAXIMUM, self, to_axis(axis, self.ndim))

    def cummin(self: Tensor, axis: int = 0) -> Tensor:
        """The least value so far, or NaN from the first NaN on.

        >>> Tensor([2, 3, 1]).cummin().tolist()
        [2, 2, 1]
        """
        return scan(MINIMUM, self, to_axis(axis, self.ndim))

    def logcumsumexp(self: Tensor, axis: int = 0) -> Tensor:
        """log(cumsum(eˣ)), which neither overflows nor loses the small early terms. It takes log₂ n passes.

        >>> Tensor([-1000.0, 0.0, 1000.0]).logcumsumexp().tolist()
        [-1000.0, 0.0, 1000.0]
        """
        along = to_axis(axis, self.ndim)
        totals = x = widened(self)
        for reach in reaches(x, along):
            totals = totals.logaddexp(shift(totals, along, reach, -math.inf)).contiguous()

        def gradient(g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
            # Element i gets Σⱼ g[j]·exp(x[i] - y[j]) over j ≥ i. As y never falls, no factor here is above 1.
            for reach in reaches(x, along):
                g = (g + (y - shift(y, along, -reach, math.inf)).exp() * shift(g, along, -reach, 0)).contiguous()
            return (g * (x - y).exp(),)

        return narrowed(with_gradient(totals, (x,), gradient), self)
