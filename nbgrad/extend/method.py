"""`Tensor.custom_kernel`, which runs a kernel that the user wrote in Python."""

# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.tensor.tensor import Tensor, family

if TYPE_CHECKING:
    from nbgrad.lang.calling import GradientFunction


@family
class CustomKernels:
    def custom_kernel(
        self: Tensor, *lst: Tensor, fxn: Callable[..., Any], grad_fxn: GradientFunction | None = None
    ) -> list[Tensor]:
        """This tensor and the others, as they are after a kernel that is written with `nbgrad.lang`.

        `fxn` gets a buffer for each. Those that it writes to are its outputs, and come first. They start with the
        values of the tensors given, which themselves do not change.

        `grad_fxn(*gradients, *outputs, *inputs)` gets each output's gradient, and returns each input's, or None.

        >>> from nbgrad import lang
        >>> def add(out, a, b):
        ...     for i in lang.range(out.shape[0]):
        ...         out[i] = a[i] + b[i]
        >>> Tensor.empty(2).custom_kernel(Tensor([1.0, 2.0]), Tensor([10.0, 20.0]), fxn=add)[0].tolist()
        [11.0, 22.0]
        """
        from nbgrad.lang.calling import call
        from nbgrad.lang.tracing import trace
        from nbgrad.tensor.primitives import with_fixed_shape

        for given in lst:
            if not isinstance(given, Tensor):
                raise TypeError(
                    f"custom_kernel takes tensors, and not a {type(given).__name__}. Pass a number that varies as "
                    "Tensor(x). A constant can be a keyword of the function: fxn=functools.partial(f, scale=x)."
                )
        tensors = [with_fixed_shape(x) for x in (self, *lst)]
        kernel = trace(fxn, tensors)
        count = len(kernel.outputs)
        return [*call(kernel, tensors[:count], tensors[count:], grad_fxn), *(self, *lst)[count:]]
