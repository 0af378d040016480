"""GPT-2, from "Language Models are Unsupervised Multitask Learners" (Radford et al., 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from nbgrad.models.attention import Cache, attend_causally, check_heads, empty_caches, positions_of, split_heads
from nbgrad.models.language_model import LanguageModel
from nbgrad.models.pretrained import Config
from nbgrad.nn import Embedding, LayerNorm, Linear
from nbgrad.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    """The sizes of a `GPT2`, under the names that they have in transformers."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_inner: int | None = None
    n_head: int = 12
    n_layer: int = 12
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True

    fixed: ClassVar[Mapping[str, object]] = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "is_causal": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }

    @property
    def layers(self) -> int:
        return self.n_layer


class GPT2Attention:
    def __init__(self, width: int, heads: int) -> None:
        check_heads(width, heads)
        self.heads, self.c_attn, self.c_proj = heads, Linear(width, 3 * width), Linear(width, width)

    def __call__(self, x: Tensor, cache: Cache | None, start: int, padding: Tensor | None = None) -> Tensor:
        queries, keys, values = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, -1))
        return self.c_proj(attend_causally(queries, keys, values, cache, start, padding))


class GPT2MLP:
    def __init__(self, width: int, inner: int) -> None:
        self.c_fc, self.c_proj = Linear(width, inner), Linear(inner, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.c_proj(self.c_fc(x).gelu())


class GPT2Block:
    def __init__(self, config: GPT2Config) -> None:
        width, eps = config.n_embd, config.layer_norm_epsilon
        self.ln_1, self.attn = LayerNorm(width, eps), GPT2Attention(width, config.n_head)
        self.ln_2, self.mlp = LayerNorm(width, eps), GPT2MLP(width, config.n_inner or 4 * width)

    def __call__(self, x: Tensor, cache: Cache | None, start: int, padding: Tensor | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache, start, padding)
        return x + self.mlp(self.ln_2(x))


class GPT2(LanguageModel):
    """A language model with learned positions, such as "distilbert/distilgpt2" or "openai-community/gpt2".

    >>> GPT2(GPT2Config(vocab_size=50, n_embd=16, n_head=2, n_layer=1))(Tensor([[7, 3]])).shape
    (1, 2, 50)
    """

    config_type = GPT2Config
    published_class = "GPT2LMHeadModel"
    renames: ClassVar[Mapping[str, str]] = {r"^transformer\.": ""}
    ignored = r"h\.\d+\.attn\.(masked_)?bias"

    def __init__(self, config: GPT2Config) -> None:
        self.config, self.context = config, config.n_positions
        self.wte, self.wpe = Embedding(config.vocab_size, config.n_embd), Embedding(config.n_positions, config.n_embd)
        self.h = [GPT2Block(config) for _ in range(config.n_layer)]
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.wte.weight

    def __call__(
        self, tokens: Tensor, caches: list[Cache] | None = None, start: int = 0, padding: Tensor | None = None
    ) -> Tensor:
        positions = positions_of(tokens, start, self.context, padding)
        x = self.wte(tokens).float() + self.wpe(positions)
        for number, block in enumerate(self.h):
            x = block(x, caches[number] if caches else None, start, padding)
        return self.lm_head(self.ln_f(x))

    def new_caches(self, positions: int, batch: int = 1) -> list[Cache]:
        shape = batch, self.config.n_head, positions, self.config.n_embd // self.config.n_head
        return empty_caches(len(self.h), shape, self.device)

    def adapted(self, name: str, tensor: Tensor) -> Tensor:
        # The blocks' matrices were saved as [in, out].
        return tensor.T if name.startswith("h.") and tensor.ndim == 2 else tensor

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        prefix = "" if name.startswith("lm_head.") else "transformer."
        return {prefix + name: array.T if name.startswith("h.") else array}
