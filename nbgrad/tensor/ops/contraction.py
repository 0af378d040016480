"""Sums of products over labelled axes. Matmul, einsum and convolution are all this: one reduction over one multiply."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from nbgrad.compile.ir.combiner import SUM
from nbgrad.compile.ir.dtype import DType
from nbgrad.compile.ir.graph import Contraction, Reduction
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import Size
from nbgrad.tensor import primitives
from nbgrad.tensor.composite import composite
from nbgrad.tensor.dtypes import DTypeLike, accumulator, promote, to_dtype
from nbgrad.tensor.tensor import Tensor, value_in
from nbgrad.tensor.value import Mark

#: A name for each axis of a tensor. Axes with the same name have the same size, and run together.
Labels = Sequence[Hashable]


def contraction_dtypes(operands: Sequence[Tensor | None], asked: DTypeLike | None = None) -> tuple[DType, DType]:
    """The dtype in which to multiply and sum these operands, and the dtype of the result."""
    for operand in operands:
        if operand is not None and not isinstance(operand, Tensor):
            raise TypeError(f"an operand must be a tensor, not {type(operand).__name__}")
    common = functools.reduce(promote, [operand.dtype for operand in operands if operand is not None])
    result = common if asked is None else to_dtype(asked)
    return accumulator(promote(common, result)), result


def arrange(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    """x with its axes in `order`, where a label that it lacks is an axis of size 1."""
    shape = value_in(x).shape
    axes = [labels.index(label) for label in order if label in labels]
    if axes != sorted(axes):
        x = primitives.permute(x, axes)
    if len(axes) == len(order):
        return x
    return primitives.reshape(x, [shape[labels.index(label)] if label in labels else 1 for label in order])


def sum_of_products(a: Tensor, left: Labels, b: Tensor, right: Labels, result: Labels) -> Tensor:
    """Σ a[left]·b[right] over the labels that `result` lacks, in the operands' one dtype."""
    sizes: dict[Hashable, Size] = dict(zip((*left, *right), value_in(a).shape + value_in(b).shape, strict=True))
    order = [*result, *[label for label in sizes if label not in result]]
    products = primitives.elementwise(Op.MUL, a.dtype, arrange(a, left, order), arrange(b, right, order))
    are_reused = all(any(sizes[label] != 1 for label in order if label not in own) for own in (left, right))
    return primitives.reduce(SUM, products, range(len(result), len(order)), Contraction if are_reused else Reduction)


def _as_stored(x: Tensor, labels: str) -> str:
    """x's labels from before it was transposed. A gradient made in that order lies in memory as its weight does."""
    value = value_in(x)
    while value.op is Op.CAST or value.op is Mark.COPY:
        value = value.inputs[0]
    return "".join(labels[value.arg.index(axis)] for axis in range(len(labels))) if value.op is Op.PERMUTE else labels


def _matmul_gradient(
    gradient: Tensor, _: Tensor, a: Tensor, b: Tensor, *, left: str, right: str, result: str
) -> tuple[Tensor, Tensor]:
    """Two more matmuls. Those of the primitives would share one expanded tensor as large as all the products."""
    of_a, of_b = _as_stored(a, left), _as_stored(b, right)
    return (
        arrange(matmul(gradient, b, left=result, right=right, result=of_a), of_a, left),
        arrange(matmul(a, gradient, left=left, right=result, result=of_b), of_b, right),
    )


@composite("matmul", _matmul_gradient)
def matmul(a: Tensor, b: Tensor, *, left: str, right: str, result: str) -> Tensor:
    """`sum_of_products` with a letter for each label, which is in at least two of the three lists."""
    return sum_of_products(a, left, b, right, result)


def contract(a: Tensor, left: Labels, b: Tensor, right: Labels, result: Labels) -> Tensor:
    """`matmul`, with labels of any kind."""
    letters = {label: chr(ord("i") + number) for number, label in enumerate(dict.fromkeys([*left, *right]))}
    left, right, result = ("".join(map(letters.__getitem__, labels)) for labels in (left, right, result))
    return matmul(a, b, left=left, right=right, result=result)
