"""Softmax and its kin, and the other ways to rescale a tensor along some axes.

Their forward formulas are the plain ones that the compiler fuses into one kernel. A narrow float is rounded once.
"""

# mypy: disable-error-code="misc"
from __future__ import annotations

import math

from nbgrad.compile.ir.combiner import MAXIMUM
from nbgrad.tensor.arguments import Axes, to_axes
from nbgrad.tensor.composite import composite
from nbgrad.tensor.dtypes import DTypeLike, accumulator, floating, to_dtype
from nbgrad.tensor.ops.reductions import reduce
from nbgrad.tensor.ops.statistics import root
from nbgrad.tensor.primitives import with_gradient
from nbgrad.tensor.promotion import narrowed, result_type, to_tensor, widened
from nbgrad.tensor.tensor import Tensor, family


def _as_asked(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    if dtype is None:
        return x
    if not to_dtype(dtype).is_float:
        raise RuntimeError(f"probabilities need a float dtype, not {to_dtype(dtype).name}")
    return x.cast(dtype)


def _norm(x: Tensor, p: float, axes: Axes) -> Tensor:
    if p == 2:
        return root((x * x).sum(axes, keepdim=True))
    if p == 0:
        return (x != 0).sum(axes, keepdim=True, dtype=x.dtype)
    if math.isinf(p):
        return x.abs().max(axes, keepdim=True) if p > 0 else x.abs().min(axes, keepdim=True)
    if p == 1:
        return x.abs().sum(axes, keepdim=True)
    return _power_of_magnitude(_power_of_magnitude(x, p).sum(axes, keepdim=True), 1 / p)


def _power_of_magnitude(x: Tensor, p: float) -> Tensor:
    """|x|ᵖ, with no gradient at 0, where it may be infinitely steep."""
    is_zero = x == 0
    return is_zero.where(0 if p > 0 else math.inf, is_zero.where(1, x.abs()) ** p)


@composite("softmax", lambda g, y, x, axes: (y * (g - (g * y).sum(axes, True)),))
def _softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    powers = (x - reduce(MAXIMUM, x, axes, True)).exp()
    return powers * (1 / powers.sum(axes, keepdim=True))


@composite("layer_norm")
def _layer_norm(x: Tensor, eps: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    scale = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()

    def gradient(g: Tensor, y: Tensor, x: Tensor, scale: Tensor) -> tuple[Tensor, None]:
        return scale * (g - g.mean(axes, keepdim=True) - y * (g * y).mean(axes, keepdim=True)), None

    return with_gradient(centred * scale, (x, scale), gradient)


@composite("rms_norm")
def rms_norm(x: Tensor, eps: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """x, divided by the root of its mean square along some axes."""
    return x * ((x * x).mean(axes, keepdim=True) + eps).rsqrt()


@family
class Normalization:
    def softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """eˣ, scaled to sum to 1 along an axis. The tensor is first cast to `dtype`, if that is given.

        >>> Tensor([1000.0, -math.inf, 1000.0]).softmax().tolist()
        [0.5, 0.0, 0.5]
        """
        given = _as_asked(self, dtype)
        return narrowed(_softmax(widened(given), axes=to_axes(axis, self.ndim)), given)

    def softmin(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The softmax of -x.

        >>> Tensor([0.0, 1000.0]).softmin().tolist()
        [1.0, 0.0]
        """
        given = _as_asked(self, dtype)
        return narrowed((-widened(given)).softmax(axis), given)

    def log_softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The logarithm of the softmax, which stays finite where the softmax is too small to hold.

        >>> Tensor([0.0, 1000.0]).log_softmax().tolist()
        [-1000.0, 0.0]
        """
        given, axes = _as_asked(self, dtype), to_axes(axis, self.ndim)
        x = widened(given)
        shifted = x - reduce(MAXIMUM, x, axes, True)
        logs = shifted - shifted.exp().sum(axes, keepdim=True).log()
        return narrowed(with_gradient(logs, (x,), lambda g, y, x: (g - y.exp() * g.sum(axes, True),)), given)

    def logsumexp(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """log(Σ eˣ), without overflow.

        >>> Tensor([0.0, 1000.0]).logsumexp().item()
        1000.0
        """
        x, axes = widened(self), to_axes(axis, self.ndim)
        maximum = reduce(MAXIMUM, x, axes, True)
        maximum = maximum.isinf().where(0, maximum)
        total = (x - maximum).exp().sum(axes, keepdim=True).log() + maximum
        total = with_gradient(total, (x,), lambda g, y, x: (g * (x - y).exp(),))
        return narrowed(total if keepdim else total.squeeze(axes), self)

    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-05) -> Tensor:
        """Shifted and scaled to have mean 0 and variance 1 along some axes. `eps` is added to the variance.

        >>> Tensor([[1.0, 3.0], [0.0, 8.0]]).layernorm(eps=0).tolist()
        [[-1.0, 1.0], [-1.0, 1.0]]
        """
        x = widened(self)
        return narrowed(_layer_norm(x, to_tensor(eps, x, x.dtype), axes=to_axes(axis, self.ndim)), self)

    def batchnorm(
        self: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, axis: Axes = 1
    ) -> Tensor:
        """(x - `mean`)·`invstd`·`weight` + `bias`, where those four have one element for each channel along `axis`.

        >>> Tensor([[1.0, 8.0]]).batchnorm(None, None, Tensor([0.0, 2.0]), Tensor([2.0, 0.5])).tolist()
        [[2.0, 3.0]]
        """
        axes = to_axes(axis, self.ndim)
        shape = [size if along in axes else 1 for along, size in enumerate(self.shape)]
        dtype = floating(result_type(*[x for x in (self, weight, bias, mean, invstd) if x is not None]))

        def channels(values: Tensor) -> Tensor:
            is_placed = values.ndim == self.ndim and values.ndim > len(axes)
            return (values if is_placed else values.reshape(shape)).cast(accumulator(dtype))

        scale = channels(invstd) if weight is None else channels(invstd) * channels(weight)
        scaled = (self.cast(accumulator(dtype)) - channels(mean)) * scale
        return (scaled if bias is None else scaled + channels(bias)).cast(dtype)

    def normalize(self: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
        """Divided by its `p`-norm along an axis, or by `eps` if that is greater.

        >>> Tensor([[1.0, -3.0], [0.0, 0.0]]).normalize(p=1).tolist()
        [[0.25, -0.75], [0.0, 0.0]]
        """
        x = widened(self)
        return narrowed(x / _norm(x, p, dim).clamp(eps), self)
