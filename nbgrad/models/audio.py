"""Whisper's input, the log-mel spectrogram: a sound's power in bands of frequency, every 10 ms."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from nbgrad.tensor import Tensor

RATE, WINDOW, HOP = 16_000, 400, 160
_HERTZ = np.linspace(0, RATE / 2, WINDOW // 2 + 1)


def log_mel(samples: Tensor, bands: int) -> Tensor:
    """[batch, samples] at 16 kHz → [batch, bands, samples / 160]. The Fourier transform is a matmul."""
    frames = samples.pad((WINDOW // 2, WINDOW // 2), mode="reflect").unfold(-1, WINDOW, HOP)[:, :-1]
    real, imaginary = (frames @ Tensor(waves, samples.device) for waves in _windowed_waves())
    power = real.square() + imaginary.square()
    loudness = (power @ Tensor(_mel_filters(bands), samples.device)).maximum(1e-10).log10().transpose(1, 2)
    return (loudness.maximum(loudness.max((1, 2), keepdim=True) - 8) + 4) / 4


def _windowed_waves() -> NDArray[np.float32]:
    """A cosine and a sine for each frequency, under a Hann window: [2, samples, frequencies]."""
    angles = 2 * np.pi * np.outer(np.arange(WINDOW) / RATE, _HERTZ)
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * np.hanning(WINDOW + 1)[:-1, None], np.float32)


def _mel_filters(bands: int) -> NDArray[np.float32]:
    """Triangles of equal area, [frequencies, bands], evenly spaced on Slaney's scale: linear to 1 kHz, which is 15."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(_HERTZ, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], np.float32).T
