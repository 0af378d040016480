"""Adds a call of a custom kernel to the graph, with the vector-Jacobian product (VJP) that its `grad_fxn` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.compile.ir.custom import Custom, Result
from nbgrad.compile.ir.op import Op
from nbgrad.compile.ir.size import capacity
from nbgrad.tensor import primitives
from nbgrad.tensor.dtypes import promote
from nbgrad.tensor.tensor import Tensor, handle
from nbgrad.tensor.value import Value

#: `grad_fxn(*gradients, *outputs, *inputs)` gives a gradient, or None, for each input.
GradientFunction = Callable[..., Any]


def call(
    kernel: Custom, outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad_fxn: GradientFunction | None = None
) -> list[Tensor]:
    """The outputs after the kernel. The tensors, which match its arrays in shape and dtype, do not change."""
    operands = [*inputs, *(outputs[number] for number in kernel.kept)]
    results = [
        primitives.record(Op.CUSTOM, array.dtype, array.shape, operands, Result(kernel, number))
        if operands
        else handle(Value(Op.CUSTOM, array.dtype, array.shape, (), Result(kernel, number), outputs[0].device))
        for number, array in enumerate(kernel.outputs)
    ]
    rule = _Backward(kernel, grad_fxn)
    if len(results) == 1:
        return [primitives.with_gradient(results[0], operands, rule.of_sole_output)]
    if not rule.places:
        return [primitives.with_gradient(result, results, _no_gradients) for result in results]
    # The outputs are joined into one vector, which is never computed. The backward pass sums their gradients into that
    # vector's gradient, and so calls `grad_fxn` once.
    # Each output also names the others, so that the launch that realises one realises them all.
    dtype = functools.reduce(promote, [results[number].dtype for number in rule.places])
    joined = primitives.concatenate([results[number].flatten().cast(dtype) for number in rule.places], 0)
    shared = primitives.with_gradient(joined, [*results, *operands], rule.of_joined)
    return [
        primitives.with_gradient(result, [shared], functools.partial(rule.of_part, number))
        for number, result in enumerate(results)
    ]


def _no_gradients(gradient: Tensor, result: Tensor, *operands: Tensor) -> list[None]:
    return [None] * len(operands)


class _Backward:
    """The VJP rules of one call.

    A kernel with one output needs only `of_sole_output`. With several, `of_part` pads each output's gradient to its
    place in the joined vector, and `of_joined` splits their sum again for `grad_fxn`.
    """

    def __init__(self, kernel: Custom, grad_fxn: GradientFunction | None) -> None:
        self.kernel, self.grad_fxn = kernel, grad_fxn
        #: Where each float output's gradient lies in the vector of them all.
        self.places: dict[int, slice] = {}
        self.length = 0
        for number, array in enumerate(kernel.outputs):
            if array.dtype.is_float:
                start, self.length = self.length, self.length + capacity(array.shape)
                self.places[number] = slice(start, self.length)

    def of_part(self, number: int, gradient: Tensor, result: Tensor, joined: Tensor) -> list[Tensor]:
        place = self.places[number]
        return [primitives.pad(gradient.flatten(), [(place.start, self.length - place.stop)])]

    def of_sole_output(self, gradient: Tensor, result: Tensor, *operands: Tensor) -> list[Tensor | None]:
        return self.gradients([gradient], [result], operands)

    def of_joined(self, gradient: Tensor, _: Tensor, *tensors: Tensor) -> list[Tensor | None]:
        count = len(self.kernel.outputs)
        parts = [
            gradient[self.places[number]].reshape(result.shape).cast(result.dtype) if number in self.places else None
            for number, result in enumerate(tensors[:count])
        ]
        return [*[None] * count, *self.gradients(parts, tensors[:count], tensors[count:])]

    def gradients(
        self, parts: Sequence[Tensor | None], results: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Call `grad_fxn` with the outputs' gradients, check what it returns, and give a gradient for each operand."""
        kernel = self.kernel
        outputs, inputs = [array.name for array in kernel.outputs], [array.name for array in kernel.inputs]
        signature = f"grad_fxn({', '.join([*(f'{name}_grad' for name in outputs), *outputs, *inputs])})"
        wanted = f"a gradient, or None, for each of its inputs ({', '.join(inputs)})"
        if self.grad_fxn is None:
            raise RuntimeError(
                f"cannot differentiate through the kernel {kernel.name}: it has no grad_fxn. "
                f"Give it a {signature} that returns {wanted}, or detach() its result."
            )
        found = self.grad_fxn(*parts, *results, *operands[: len(inputs)])
        found = list(found) if isinstance(found, list | tuple) else [found]
        if len(found) == len(inputs):
            found = [None] * len(outputs) + found
        if len(found) != len(outputs) + len(inputs):
            raise RuntimeError(f"the grad_fxn of {kernel.name} must return {wanted}, but it returned {len(found)}.")
        for array, gradient in zip((*kernel.outputs, *kernel.inputs), found, strict=True):
            if gradient is not None and not (isinstance(gradient, Tensor) and gradient.shape == array.shape):
                given = f"of shape {gradient.shape}" if isinstance(gradient, Tensor) else f"a {type(gradient).__name__}"
                raise RuntimeError(
                    f"the grad_fxn of {kernel.name} must give {array.name} a tensor of shape {array.shape}, or None, "
                    f"but what it gave is {given}."
                )
        return [*found[len(outputs) :], *(found[number] for number in kernel.kept)]
