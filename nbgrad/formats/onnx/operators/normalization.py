"""Softmax and the normalisations. Narrow floats are worked on in float32, and rounded once."""

from __future__ import annotations

from collections.abc import Callable

from nbgrad.compile.ir.combiner import MAXIMUM
from nbgrad.formats.onnx.element_types import dtype_of
from nbgrad.formats.onnx.operators.movement import flatten
from nbgrad.formats.onnx.operators.registry import one_of, operator
from nbgrad.tensor import Tensor, primitives
from nbgrad.tensor.arguments import to_axis
from nbgrad.tensor.dtypes import promote
from nbgrad.tensor.ops.normalization import rms_norm
from nbgrad.tensor.ops.reductions import reduce
from nbgrad.tensor.promotion import to_tensor, widened


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (primitives.positions(x.shape, to_axis(axis, x.ndim), x.device) == x.argmax(axis, True)).cast(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The greatest element's term, 1, stays out of the sum. So a probability near 1 keeps its small logarithm."""
    wide = widened(x)
    shifted = wide - reduce(MAXIMUM, wide, axis, True)
    others = (shifted == 0).where(0, shifted.exp()).sum(axis, True) + ((shifted == 0).sum(axis, True) - 1)
    logs = shifted - others.log1p()
    return primitives.with_gradient(logs, (wide,), lambda g, y, _: (g - y.exp() * g.sum(axis, True),)).cast(x.dtype)


def _define_along_an_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, since=13)
    def along_the_axis(x: Tensor, *, axis: int) -> Tensor:
        return function(x, axis)

    @operator(name)
    def along_the_axes_from(x: Tensor, *, axis: int) -> Tensor:
        if to_axis(axis, x.ndim) == x.ndim - 1:
            return function(x, -1)
        return function(flatten(x, axis=axis), 1).reshape(x.shape)


_define_along_an_axis("Softmax", Tensor.softmax)
_define_along_an_axis("LogSoftmax", log_softmax)
_define_along_an_axis("Hardmax", _hardmax)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return x.cast(promote(widened(x).dtype, dtype_of(stash_type)))


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    axes, wide = range(to_axis(axis, x.ndim), x.ndim), _stashed(x, stash_type)
    y, (variance, mean) = wide.layernorm(axes, epsilon) * scale, wide.var_mean(axes, keepdim=True, correction=0)
    stash = dtype_of(stash_type)
    return (y if bias is None else y + bias).cast(x.dtype), mean.cast(stash), (variance + epsilon).rsqrt().cast(stash)


@operator("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    wide = _stashed(x, stash_type)
    axes = tuple(range(to_axis(axis, x.ndim), x.ndim))
    return (rms_norm(wide, to_tensor(epsilon, wide, wide.dtype), axes=axes) * scale).cast(scale.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    standard = widened(x).layernorm(range(2, x.ndim), epsilon)
    return (standard * _by_channel(scale, x) + _by_channel(bias, x)).cast(x.dtype)


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: bool = False,
) -> tuple[Tensor, ...]:
    one_of("spatial", spatial, 1)
    if not training_mode:
        return (x.batchnorm(scale, bias, mean, (widened(variance) + epsilon).rsqrt()).cast(x.dtype),)
    own_variance, own_mean = widened(x).var_mean((0, *range(2, x.ndim)), correction=0)
    y = x.batchnorm(scale, bias, own_mean, (own_variance + epsilon).rsqrt()).cast(x.dtype)
    pairs = (mean, own_mean), (variance, own_variance)
    return y, *[(old * momentum + new * (1 - momentum)).cast(old.dtype) for old, new in pairs]


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    wide = widened(x)
    total = (wide.abs() ** one_of("p", p, 1, 2)).sum(axis, keepdim=True)
    return (wide / (total == 0).where(1, total) ** (1 / p)).cast(x.dtype)


@operator("LRN")
def local_response_normalization(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = widened(x).square().pad([None, ((size - 1) // 2, size // 2), *[None] * (x.ndim - 2)])
    return (x / (bias + alpha * squares.unfold(1, size, 1).mean(-1)) ** beta).cast(x.dtype)
