"""ATen's fused attention, and the whole layers that `nn.Transformer` uses when no gradient is wanted."""

from __future__ import annotations

import math
from typing import Any

from nbgrad.formats.aten.layers import pull_back
from nbgrad.formats.aten.table import lowers
from nbgrad.tensor import Tensor

_PADDING_MASK = 1  # the kind of mask whose axes are the batch and the keys


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    if causal and mask is not None:
        mask, causal = Tensor.ones(q.shape[-2], k.shape[-2], dtype="bool").tril().where(mask, -math.inf), False
    return q.scaled_dot_product_attention(k, v, mask, 0, causal, q.shape[-3] != k.shape[-3], scale=scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, _dropout: float, *options: Any) -> list[Tensor]:
    """PyTorch chooses this operator only without dropout.

    Its second result, the log-sum-exp, is left out: only the backward operator reads it, and ours does not.
    """
    return [_attend(q, k, v, *options)]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, _result: Any, _logarithms: Any, _dropout: float, *options: Any
) -> list[Tensor]:
    return pull_back(lambda q, k, v: _attend(q, k, v, *options), g, q, k, v)


@lowers("_native_multi_head_attention")
def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, width: int, heads: int, *rest: Any) -> list[Tensor]:
    """The result, and the weight that each query gave each key. A mask is not 0 where a query may not look."""
    weight, bias, out_weight, out_bias, mask, wants_weights, averages, kind = rest
    parts = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (x.linear(w.T, b).unflatten(-1, (heads, -1)).transpose(1, 2) for x, w, b in parts)
    seen = None if mask is None else (mask[:, None, None] if kind == _PADDING_MASK else mask) == 0
    result = q.scaled_dot_product_attention(k, v, seen).transpose(1, 2).flatten(2).linear(out_weight.T, out_bias)
    if not wants_weights:
        return [result, Tensor.zeros(0)]
    scores = q @ k.transpose(-1, -2) / math.sqrt(width // heads)
    weights = (scores if seen is None else seen.where(scores, -math.inf)).softmax()
    return [result, weights.mean(1) if averages else weights]


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    *projections, uses_gelu, norm_first, epsilon = rest[:7]
    gain1, shift1, gain2, shift2, up, up_bias, down, down_bias, mask, kind = rest[7:]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = x.linear(up.T, up_bias)
        return (hidden.gelu("none") if uses_gelu else hidden.relu()).linear(down.T, down_bias)

    for block, gain, shift in ((attend, gain1, shift1), (feed_forward, gain2, shift2)):
        if norm_first:
            x = x + block(x.layernorm(-1, epsilon).linear(gain, shift))
        else:
            x = (x + block(x)).layernorm(-1, epsilon).linear(gain, shift)
    return x
