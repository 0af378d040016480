"""Llama, from "LLaMA: Open and Efficient Foundation Language Models" (Touvron et al., 2023), with grouped attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from nbgrad.formats.mapped import FileName
from nbgrad.models.attention import Cache, attend_causally, check_heads, empty_caches, positions_of, split_heads
from nbgrad.models.checkpoint import is_gguf, plain
from nbgrad.models.language_model import LanguageModel
from nbgrad.models.llama_gguf import llama_from_gguf
from nbgrad.models.pretrained import Config
from nbgrad.models.rotary import Angles, frequencies, rotated
from nbgrad.nn import Embedding, Linear, RMSNorm
from nbgrad.tensor import Tensor
from nbgrad.tensor.dtypes import DTypeLike


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    """The sizes of a `Llama`, under the names that they have in transformers."""

    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    num_hidden_layers: int = 32
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict | None = None  # type: ignore[type-arg]
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    fixed: ClassVar[Mapping[str, object]] = {"model_type": "llama", "hidden_act": "silu", "is_causal": True}

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        # transformers 5 saves theta with the scaling, in rope_parameters. It prefers the older name if there are both.
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise ValueError(f"rope_scaling and rope_parameters should be objects, not {rope!r}")
        if settings.get("partial_rotary_factor") not in (None, 1):
            rope = {**rope, "partial_rotary_factor": settings["partial_rotary_factor"]}
        theta = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
        scaling = {name: value for name, value in rope.items() if name not in theta}
        return super().read({**settings, **theta, "rope_scaling": scaling or None})

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        """Whether the queries, keys and values have a bias, and whether the output has."""
        return self.attention_bias, self.attention_bias

    def window_of(self, layer: int) -> int | None:
        """How many of the latest positions a layer sees, if not all."""
        return None

    def frequencies(self) -> NDArray[np.float32]:
        return frequencies(self.head_size, self.rope_theta, self.rope_scaling or {})


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(LlamaConfig):
    """For Llama's relatives that have a sliding window: in every layer, or in those that `layer_types` names."""

    sliding_window: int | None = 4096
    layer_types: list | None = None  # type: ignore[type-arg]

    def window_of(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.sliding_window
        known = ["full_attention", "sliding_attention"] if self.sliding_window else ["full_attention"]
        if len(self.layer_types) != self.layers or plain(self.layer_types[layer]) not in known:
            raise ValueError(
                f"with a sliding_window of {self.sliding_window}, layer_types should have {' or '.join(known)} for "
                f"each of {self.layers} layers, not {self.layer_types!r:.60}"
            )
        return self.sliding_window if plain(self.layer_types[layer]) == "sliding_attention" else None


class LlamaAttention:
    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        self.heads, self.key_heads, self.window = config.num_attention_heads, config.key_heads, window
        check_heads(self.heads, self.key_heads, "query heads")
        width, size, (bias, output_bias) = config.hidden_size, config.head_size, config.attention_biases
        self.q_proj, self.o_proj = Linear(width, self.heads * size, bias), Linear(self.heads * size, width, output_bias)
        self.k_proj, self.v_proj = (Linear(width, self.key_heads * size, bias) for _ in range(2))

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return split_heads(self.q_proj(x), self.heads), split_heads(self.k_proj(x), self.key_heads)

    def __call__(self, x: Tensor, angles: Angles, cache: Cache | None, start: int, padding: Tensor | None) -> Tensor:
        queries, keys = (rotated(heads, *angles) for heads in self.queries_and_keys(x))
        values = split_heads(self.v_proj(x), self.key_heads)
        return self.o_proj(attend_causally(queries, keys, values, cache, start, padding, self.window))


class LlamaMLP:
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        self.gate_proj, self.up_proj = Linear(width, inner, bias), Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_proj(x).silu() * self.up_proj(x))


class LlamaBlock:
    def __init__(self, config: LlamaConfig, attention: LlamaAttention, mlp: Callable[[Tensor], Tensor]) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.self_attn = RMSNorm(width, eps), attention
        self.post_attention_layernorm, self.mlp = RMSNorm(width, eps), mlp

    def __call__(self, x: Tensor, angles: Angles, cache: Cache | None, start: int, padding: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, cache, start, padding)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel):
    """A language model with rotary positions, such as "HuggingFaceTB/SmolLM2-135M-Instruct".

    >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
    >>> Llama(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))(Tensor([[7, 3]])).shape
    (1, 2, 50)
    """

    config_type = LlamaConfig
    published_class = "LlamaForCausalLM"
    attention_type = LlamaAttention
    renames: ClassVar[Mapping[str, str]] = {r"^model\.": ""}
    ignored = r".*rotary_emb\.inv_freq"

    def __init__(self, config: LlamaConfig) -> None:
        self.config, self.context = config, config.max_position_embeddings
        self.frequencies = config.frequencies()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [
            LlamaBlock(config, self.attention_type(config, config.window_of(number)), self.new_mlp())
            for number in range(config.num_hidden_layers)
        ]
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def new_mlp(self) -> Callable[[Tensor], Tensor]:
        return LlamaMLP(self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias)

    def __call__(
        self, tokens: Tensor, caches: list[Cache] | None = None, start: int = 0, padding: Tensor | None = None
    ) -> Tensor:
        angles = Angles.at(positions_of(tokens, start, self.context, padding), self.frequencies)
        x = self.embed_tokens(tokens).float()
        for number, block in enumerate(self.layers):
            x = block(x, angles, caches[number] if caches else None, start, padding)
        return self.lm_head(self.norm(x))

    def new_caches(self, positions: int, batch: int = 1) -> list[Cache]:
        shape = batch, self.config.key_heads, positions, self.config.head_size
        return empty_caches(len(self.layers), shape, self.device)

    @classmethod
    def from_pretrained(
        cls, name_or_folder: FileName, dtype: DTypeLike | None = None, revision: str | None = None
    ) -> Self:
        """The model in a folder, of that name on the Hugging Face Hub, or in a GGUF file, which stays quantised."""
        if is_gguf(path := Path(name_or_folder).expanduser()):
            return llama_from_gguf(lambda _: cls, path, dtype)
        return super().from_pretrained(name_or_folder, dtype, revision)

    def save_pretrained(self, folder: FileName) -> None:
        if not np.array_equal(self.frequencies, self.config.frequencies()):
            raise ValueError("config.json cannot describe this model's rotary frequencies, such as GGUF's rope_freqs")
        super().save_pretrained(folder)

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {name if name.startswith("lm_head.") else f"model.{name}": array}
