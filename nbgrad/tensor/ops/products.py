"""Matrix products."""

# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nbgrad.tensor import primitives
from nbgrad.tensor.dtypes import DTypeLike
from nbgrad.tensor.ops.arithmetic import assign_result
from nbgrad.tensor.ops.contraction import contraction_dtypes, matmul
from nbgrad.tensor.tensor import Tensor, family


def _labelled(x: Tensor, batch: tuple[int, ...], matrix: str) -> tuple[Tensor, str]:
    """An operand and its labels, less the batch axes along which it is broadcast: its gradient sums over those."""
    shape = x.shape
    if len(shape) <= 2:
        return x, matrix if len(shape) == 2 else "k"
    kept = [axis for axis in range(2 - len(shape), 0) if shape[axis - 2] == batch[axis]]
    if len(kept) < len(shape) - 2:
        x = primitives.reshape(x, (*[shape[axis - 2] for axis in kept], *shape[-2:]))
    return x, _batch_labels(kept) + matrix


def _batch_labels(axes: Iterable[int]) -> str:
    """A for the last batch axis, B for the one before, and on into letters that are not i, j or k."""
    return "".join([chr(ord("A") - axis - 1 if axis >= -26 else 256 - axis) for axis in axes])


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, in the operands' one dtype."""
    first, second = a.shape, b.shape
    if not first or not second:
        raise RuntimeError(f"cannot multiply the shapes {first} and {second} as matrices: one has no axes")
    columns, rows = first[-1], second[-min(len(second), 2)]
    if columns != rows:
        raise RuntimeError(f"cannot multiply the shapes {first} and {second}: {columns} columns meet {rows} rows")
    batch = primitives.broadcast_shape(first[:-2], second[:-2]) if len(second) > 2 else first[:-2]
    (a, left), (b, right) = _labelled(a, batch, "ik"), _labelled(b, batch, "kj")
    result = _batch_labels(range(-len(batch), 0)) + "i" * (len(first) > 1) + "j" * (len(second) > 1)
    return matmul(a, b, left=left, right=right, result=result)


@family
class Products:
    def matmul(self: Tensor, x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
        """The matrix product over the last two axes. Earlier axes broadcast, and a vector is a row or a column.

        Sums are made in 32 bits at least. The result has the operands' dtype, unless `dtype` gives another.

        >>> Tensor([[1, 2], [3, 4]]).matmul(Tensor([10, 1])).tolist()
        [12, 34]
        """
        wide, result = contraction_dtypes((self, x), dtype)
        return _multiply(self.cast(wide), x.cast(wide)).cast(result)

    def dot(self: Tensor, w: Tensor, dtype: DTypeLike | None = None) -> Tensor:
        """Another name for `matmul`.

        >>> Tensor([1, 2]).dot(Tensor([3, 4])).item()
        11
        """
        return self.matmul(w, dtype)

    def linear(self: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """`self @ weight + bias`, with no transpose. A 1-d weight scales each feature.

        >>> Tensor([[1, 2]]).linear(Tensor([[1, 0], [1, 1]]), Tensor([10, 20])).tolist()
        [[13, 22]]
        """
        wide, result = contraction_dtypes((self, weight, bias), dtype)
        x, weight = self.cast(wide), weight.cast(wide)
        total = x * weight if weight.ndim == 1 else _multiply(x, weight)
        return (total if bias is None else total + bias.cast(wide)).cast(result)

    def __matmul__(self: Tensor, x: Tensor) -> Tensor:
        return self.matmul(Tensor(x, self.device) if isinstance(x, np.ndarray) else x)

    def __rmatmul__(self: Tensor, x: Tensor) -> Tensor:
        return Tensor(x, self.device).matmul(self)

    def __imatmul__(self: Tensor, x: Tensor) -> Tensor:
        product = self @ x
        return assign_result(self, product) if product.shape == self.shape else product
