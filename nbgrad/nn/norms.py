"""Layers that rescale their input to a standard spread, each over different axes, then apply a learned scale and shift.

A narrow float is normalised in float32 and rounded once, back to its own dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbgrad.nn.layers import shows_weights
from nbgrad.tensor import Tensor, dtypes
from nbgrad.tensor.arguments import aliases
from nbgrad.tensor.atomic import atomically
from nbgrad.tensor.ops.normalization import rms_norm
from nbgrad.tensor.primitives import with_gradient
from nbgrad.tensor.promotion import narrowed, to_tensor, widened


def _affine(shape: Sequence[int], wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    return (Tensor.ones(shape), Tensor.zeros(shape)) if wanted else (None, None)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """x·weight + bias, where x has `trailing` more axes after those of the weight."""
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


def _check_channels(layer: object, x: Tensor, channels: int) -> None:
    if x.ndim < 2 or x.shape[1] != channels:
        raise RuntimeError(f"this {type(layer).__name__} takes [batch, {channels}, ...], not the shape {x.shape}")


def _last_axes(layer: object, x: Tensor, shape: tuple[int, ...]) -> range:
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"this {type(layer).__name__} takes shapes that end in {shape}, not {x.shape}")
    return range(-len(shape), 0)


@shows_weights
class BatchNorm:
    """Normalises each channel of [batch, channels, *spatial].

    Under `Tensor.train()` it uses the batch's own statistics, and moves running ones toward them by `momentum`; with
    None, those are a plain average. Otherwise it uses the running ones.

    >>> norm = BatchNorm(1, eps=0, momentum=0.5)
    >>> with Tensor.train():
    ...     norm(Tensor([[1.0], [3.0]])).tolist(), norm.running_mean.tolist()
    ([[-1.0], [1.0]], [1.0])
    """

    @aliases(num_features="sz")
    def __init__(
        self,
        sz: int,
        eps: float = 1e-05,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float | None = 0.1,
    ) -> None:
        self.num_features, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight, self.bias = _affine((sz,), affine)
        if track_running_stats:
            self.running_mean = Tensor.zeros(sz, requires_grad=False)
            self.running_var = Tensor.ones(sz, requires_grad=False)
            self.num_batches_tracked = Tensor.zeros((), dtype=dtypes.int64, requires_grad=False)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ValueError(f"batch norm takes [batch, channels, ...], not the shape {x.shape}")
        _check_channels(self, x, self.num_features)
        if self.track_running_stats and not Tensor.training:
            scale = (widened(self.running_var) + self.eps).rsqrt()
            return narrowed(widened(x).batchnorm(self.weight, self.bias, self.running_mean, scale), x)
        return narrowed(self._by_batch(widened(x)), x)

    def _by_batch(self, x: Tensor) -> Tensor:
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1:
            raise ValueError(f"the shape {x.shape} has one value a channel, which gives batch norm no variance")
        mean = x.mean(axes, keepdim=True)
        centred = x - mean
        variance = (centred * centred).mean(axes, keepdim=True)
        if self.track_running_stats and count:
            atomically(lambda: self._track(mean.detach().flatten(), variance.detach().flatten() * count / (count - 1)))

        def rule(g: Tensor, *tensors: Tensor) -> list[Tensor | None]:
            _, x, y, scale, weight, _ = tensors
            count = math.prod(x.shape[axis] for axis in axes)
            # The two sums that x's gradient needs are the weight's and the bias's gradients.
            by_weight, by_bias = (g * y).sum(axes, keepdim=True), g.sum(axes, keepdim=True)
            by_x = (g - by_bias / count - y * (by_weight / count)) * (scale * weight.reshape(scale.shape))
            return [by_x, None, None, by_weight.flatten(), by_bias.flatten()]

        scale = (variance + self.eps).rsqrt()
        standard = centred * scale
        weight = Tensor.ones(x.shape[1], device=x.device) if self.weight is None else self.weight
        bias = Tensor.zeros(x.shape[1], device=x.device) if self.bias is None else self.bias
        result = _scaled(standard, self.weight, self.bias, x.ndim - 2)
        return with_gradient(result, (x, standard, scale, weight, bias), rule)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked += 1
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.assign((1 - share) * widened(self.running_mean) + share * mean)
        self.running_var.assign((1 - share) * widened(self.running_var) + share * variance)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm


@shows_weights
class GroupNorm:
    """Normalises each group of channels in each example of [batch, channels, *spatial].

    >>> GroupNorm(2, 4, eps=0)(Tensor([[1.0, 3.0, 8.0, 0.0]])).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-05, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"cannot split {num_channels} channels into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _affine((num_channels,), affine)

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(self, x, self.num_channels)
        groups = widened(x).unflatten(1, (self.num_groups, self.num_channels // self.num_groups))
        standard = groups.layernorm(range(2, groups.ndim), self.eps).reshape(x.shape)
        return narrowed(_scaled(standard, self.weight, self.bias, x.ndim - 2), x)


@shows_weights
class InstanceNorm:
    """Normalises each channel in each example of [batch, channels, *spatial].

    >>> InstanceNorm(2, eps=0)(Tensor([[[1.0, 3.0], [8.0, 0.0]]])).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """

    def __init__(self, num_features: int, eps: float = 1e-05, affine: bool = True) -> None:
        self.num_features, self.eps = num_features, eps
        self.weight, self.bias = _affine((num_features,), affine)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim < 3 or x.shape[1] != self.num_features or math.prod(x.shape[2:]) == 1:
            wanted = f"[batch, {self.num_features}, ...] with more than one value a channel"
            raise ValueError(f"this InstanceNorm takes {wanted}, not the shape {x.shape}")
        standard = widened(x).layernorm(range(2, x.ndim), self.eps)
        return narrowed(_scaled(standard, self.weight, self.bias, x.ndim - 2), x)


@shows_weights
class LayerNorm:
    """Normalises over the last axes, whose sizes are `normalized_shape`.

    >>> LayerNorm(2, eps=0)(Tensor([[1.0, 3.0], [8.0, 0.0]])).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-05, elementwise_affine: bool = True
    ) -> None:
        shape = normalized_shape
        self.normalized_shape, self.eps = tuple(shape) if isinstance(shape, Sequence) else (shape,), eps
        self.weight, self.bias = _affine(self.normalized_shape, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        standard = widened(x).layernorm(_last_axes(self, x, self.normalized_shape), self.eps)
        return narrowed(_scaled(standard, self.weight, self.bias), x)


class LayerNorm2d(LayerNorm):
    """Normalises over the channels of [batch, channels, height, width].

    >>> LayerNorm2d(3)(Tensor.ones(2, 3, 4, 5)).shape
    (2, 3, 4, 5)
    """

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise RuntimeError(f"LayerNorm2d takes [batch, channels, height, width], not the shape {x.shape}")
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@shows_weights
class RMSNorm:
    """Divides by the root of the mean square along the last axis. Nothing is subtracted or added.

    >>> RMSNorm(2, eps=0)(Tensor([4.0, -4.0])).tolist()
    [1.0, -1.0]
    """

    @aliases(normalized_shape="dim")
    def __init__(self, dim: int, eps: float = 1e-06, elementwise_affine: bool = True) -> None:
        self.dim, self.eps = dim, eps
        self.weight = Tensor.ones(dim) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        wide = widened(x)
        scaled = rms_norm(wide, to_tensor(self.eps, wide, wide.dtype), axes=tuple(_last_axes(self, x, (self.dim,))))
        return narrowed(_scaled(scaled, self.weight, None), x)
