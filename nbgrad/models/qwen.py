"""Qwen2, from "Qwen2 Technical Report" (Yang et al., 2024): a Llama with biases on its queries, keys and values.

Qwen3, from "Qwen3 Technical Report" (Yang et al., 2025), normalises each head of the queries and keys instead.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from nbgrad.models.checkpoint import plain
from nbgrad.models.llama import Llama, LlamaAttention, LlamaConfig, WindowedConfig
from nbgrad.nn import RMSNorm
from nbgrad.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(WindowedConfig):
    """The sizes of a `Qwen2`, under the names that they have in transformers."""

    vocab_size: int = 151936
    max_position_embeddings: int = 32768
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    use_sliding_window: bool = False
    #: Despite its name, the number of layers at the start that have no window.
    max_window_layers: int = 28

    fixed: ClassVar[Mapping[str, object]] = {**LlamaConfig.fixed, "model_type": "qwen2", "mlp_bias": False}
    may_be_zero = ("max_window_layers",)

    def window_of(self, layer: int) -> int | None:
        if not self.use_sliding_window and any(plain(kind) != "full_attention" for kind in self.layer_types or ()):
            raise ValueError("use_sliding_window is false, so layer_types should have only full_attention")
        may_slide = self.use_sliding_window and (self.layer_types is not None or layer >= self.max_window_layers)
        return super().window_of(layer) if may_slide else None

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen2(Llama):
    """A language model such as "Qwen/Qwen2.5-0.5B-Instruct".

    >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
    >>> Qwen2(Qwen2Config(vocab_size=50, num_hidden_layers=1, **sizes))(Tensor([[7, 3]])).shape
    (1, 2, 50)
    """

    config_type = Qwen2Config
    published_class = "Qwen2ForCausalLM"


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(Qwen2Config):
    """The sizes of a `Qwen3`, under the names that they have in transformers."""

    head_dim: int | None = 128

    fixed: ClassVar[Mapping[str, object]] = {**Qwen2Config.fixed, "model_type": "qwen3"}

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        return self.attention_bias, self.attention_bias


class Qwen3Attention(LlamaAttention):
    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        super().__init__(config, window)
        self.q_norm, self.k_norm = (RMSNorm(config.head_size, config.rms_norm_eps) for _ in range(2))

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = super().queries_and_keys(x)
        return self.q_norm(queries), self.k_norm(keys)


class Qwen3(Llama):
    """A language model such as "Qwen/Qwen3-0.6B".

    >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    >>> Qwen3(Qwen3Config(vocab_size=50, num_hidden_layers=1, **sizes))(Tensor([[7, 3]])).shape
    (1, 2, 50)
    """

    config_type = Qwen3Config
    published_class = "Qwen3ForCausalLM"
    attention_type = Qwen3Attention
