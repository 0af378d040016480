"""Fourier transforms, as products with a matrix of phases, and mel filters. Complex is a last axis of 2."""

from __future__ import annotations

import math

from nbgrad.formats.onnx.element_types import dtype_of
from nbgrad.formats.onnx.operators.movement import moved
from nbgrad.formats.onnx.operators.registry import operator
from nbgrad.tensor import Tensor, dtypes
from nbgrad.tensor.arguments import to_axis
from nbgrad.tensor.promotion import widened


def _transform(x: Tensor, length: int, count: int, inverse: bool) -> Tensor:
    """The first `count` terms of the transform of x[…, samples, 1 or 2], which is cut or padded to `length`."""
    x = x[..., :length, :]
    turns = Tensor.arange(x.shape[-2], dtype=dtypes.int64)[:, None] * Tensor.arange(count) % length
    angles = Tensor.arange(length, dtype=dtypes.float64) * ((2 if inverse else -2) * math.pi / length)
    cos, sin = (wave.cast(x.dtype).contiguous()[turns] for wave in (angles.cos(), angles.sin()))
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return Tensor.stack(real, imaginary, dim=-1) / (length if inverse else 1)


@operator("DFT")
def dft(x: Tensor, length: int | None = None, axis: int = -2, *, inverse: bool, onesided: bool) -> Tensor:
    axis = to_axis(axis, x.ndim)
    samples = moved(widened(x), axis, -2)
    if inverse and onesided:  # each term but the first and the middle one stands for its mirror image too
        length = length or 2 * (x.shape[axis] - 1)
        samples = samples[..., : length // 2 + 1, :]
        is_alone = Tensor.arange(samples.shape[-2])[:, None] * 2 % length == 0
        y = _transform(is_alone.where(samples, 2 * samples), length, length, inverse)[..., :1]
    else:
        length = length or x.shape[axis]
        y = _transform(samples, length, length // 2 + 1 if onesided else length, inverse)
    return moved(y, -2, axis).cast(x.dtype)


@operator("STFT")
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: bool) -> Tensor:
    length = length or (x.shape[1] if window is None else window.shape[0])
    frames = widened(x if x.ndim == 3 else x.unsqueeze(-1)).unfold(1, length, step)
    frames = (frames if window is None else frames * window).transpose(-1, -2)
    return _transform(frames, length, length // 2 + 1 if onesided else length, inverse=False).cast(x.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: int
) -> Tensor:
    """Triangles whose corners are evenly spaced in mel, each moved down to a frequency bin."""
    low, high = (math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    hertz = 700 * (10 ** (low + Tensor.arange(bands + 2, dtype=dtypes.float64) * ((high - low) / (bands + 2))) - 1)
    corners, bins = ((length + 1) * hertz / rate).floor(), Tensor.arange(length // 2 + 1)[:, None]
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = (bins < centre).where((bins - left) / (centre - left), (right - bins) / (right - centre))
    return (bins == centre).where(1, slopes.relu()).cast(dtype_of(output_datatype))
