"""Limiting gradients before a step. Both ways stay lazy, so they join the step's schedule and work inside `jit`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from nbgrad.tensor import Tensor
from nbgrad.tensor.atomic import atomically
from nbgrad.tensor.promotion import widened


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else {id(x): x for x in parameters}.values()
    return [tensor.grad for tensor in tensors if tensor.grad is not None and tensor.numel()]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients down so that their norm, taken as one vector, is at most `max_norm`. Returns the old norm.

    >>> w = Tensor([1.0, 1.0], requires_grad=True)
    >>> _ = (w * Tensor([30.0, 40.0])).sum().backward()
    >>> clip_grad_norm_([w], 5).item(), [round(slope, 4) for slope in w.grad.tolist()]
    (50.0, [3.0, 4.0])
    """
    power = float(norm_type)
    if not (max_norm >= 0 and power > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type more than 0, not {max_norm} and {norm_type}")
    gradients = _gradients(parameters)
    if not gradients:
        return Tensor(0.0)
    with Tensor.no_grad():
        sizes = [widened(gradient).abs() for gradient in gradients]
        if power == math.inf:
            norm = Tensor.stack([size.max() for size in sizes]).max()
        else:
            norm = Tensor.stack([(size**power).sum() for size in sizes]).sum() ** (1 / power)
        factor = (max_norm / (norm + 1e-6)).minimum(1)
        atomically(lambda: [gradient.assign(widened(gradient) * factor) for gradient in gradients])
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of the gradients to ±`clip_value`.

    >>> w = Tensor([1.0, 1.0], requires_grad=True)
    >>> _ = (w * Tensor([-30.0, 0.5])).sum().backward()
    >>> clip_grad_value_([w], 2)
    >>> w.grad.tolist()
    [-2.0, 0.5]
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_value must be at least 0, not {clip_value}")
    with Tensor.no_grad():
        atomically(lambda: [x.assign(x.clamp(-clip_value, clip_value)) for x in _gradients(parameters)])
