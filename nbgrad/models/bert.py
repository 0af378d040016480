"""BERT, from "Pre-training of Deep Bidirectional Transformers for Language Understanding" (Devlin et al., 2018)."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from nbgrad.models.attention import attend, check_heads, positions_of, split_heads
from nbgrad.models.pretrained import Config, Pretrained
from nbgrad.nn import Embedding, LayerNorm, Linear
from nbgrad.tensor import Tensor

#: `embed` takes this many texts at a time.
_BATCH = 32
#: Patterns that turn the attributes' names back into the published ones.
_PUBLISHED = {
    r"^(\w+_embeddings)": r"embeddings.\1",
    r"^norm": "embeddings.LayerNorm",
    r"^layer": "encoder.layer",
    r"\.(query|key|value)": r".attention.self.\1",
    r"\.mix": ".attention.output.dense",
    r"\.attention_norm": ".attention.output.LayerNorm",
    r"\.up": ".intermediate.dense",
    r"\.down": ".output.dense",
    r"\.output_norm": ".output.LayerNorm",
}


@dataclass(frozen=True, kw_only=True)
class BertConfig(Config):
    """The sizes of a `Bert`, under the names that they have in transformers."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    layer_norm_eps: float = 1e-12

    fixed: ClassVar[Mapping[str, object]] = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }

    @property
    def layers(self) -> int:
        return self.num_hidden_layers


class BertBlock:
    def __init__(self, config: BertConfig) -> None:
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        check_heads(width, config.num_attention_heads)
        self.heads = config.num_attention_heads
        self.query, self.key, self.value, self.mix = (Linear(width, width) for _ in range(4))
        self.up, self.down = Linear(width, inner), Linear(inner, width)
        self.attention_norm, self.output_norm = LayerNorm(width, eps), LayerNorm(width, eps)

    def __call__(self, x: Tensor, visible: Tensor | None) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.query, self.key, self.value))
        x = self.attention_norm(x + self.mix(attend(queries, keys, values, visible)))
        return self.output_norm(x + self.down(self.up(x).gelu(approximate="none")))


class Bert(Pretrained):
    """A text encoder, such as "sentence-transformers/all-MiniLM-L6-v2" or "google-bert/bert-base-uncased".

    >>> config = BertConfig(vocab_size=50, hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
    >>> Bert(config)(Tensor([[7, 3, 0]]), Tensor([[1, 1, 0]])).shape
    (1, 3, 16)
    """

    config_type = BertConfig
    published_class = "BertModel"
    renames: ClassVar[Mapping[str, str]] = {
        r"^(bert\.)?(encoder\.)?": "",
        r"embeddings\.LayerNorm": "norm",
        r"^embeddings\.|attention\.self\.": "",
        r"attention\.output\.dense": "mix",
        r"attention\.output\.LayerNorm": "attention_norm",
        r"intermediate\.dense": "up",
        r"output\.dense": "down",
        r"output\.LayerNorm": "output_norm",
        r"gamma$": "weight",
        r"beta$": "bias",
    }
    ignored = "position_ids"
    heads = r"(pooler|cls)\..*"

    def __init__(self, config: BertConfig) -> None:
        self.config = config
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layer = [BertBlock(config) for _ in range(config.num_hidden_layers)]

    def __call__(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """The last hidden state of each token, [batch, length, features]. The mask is 0 at padding."""
        positions = positions_of(input_ids, 0, self.config.max_position_embeddings)
        for name, given in {"attention_mask": attention_mask, "token_type_ids": token_type_ids}.items():
            if given is not None and given.shape != input_ids.shape:
                raise ValueError(f"{name} should have the shape of input_ids, {input_ids.shape}, not {given.shape}")
        types = input_ids.zeros_like() if token_type_ids is None else token_type_ids
        x = self.word_embeddings(input_ids).float() + self.token_type_embeddings(types)
        x = self.norm(x + self.position_embeddings(positions))
        for block in self.layer:
            x = block(x, None if attention_mask is None else attention_mask.bool()[:, None, None])
        return x

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        for pattern, replacement in _PUBLISHED.items():
            name = re.sub(pattern, replacement, name)
        has_task = any(not other.startswith("pooler.") for other in self.unused)
        return {f"bert.{name}" if has_task else name: array}

    def kept_weights(self) -> dict[str, NDArray[Any]]:
        kept = super().kept_weights()
        if self.settings.get("tie_word_embeddings", True):  # it is a copy of the embeddings as they were loaded
            kept.pop("cls.predictions.decoder.weight", None)
        return kept

    def embed(self, texts: str | Sequence[str]) -> Tensor:
        """A unit vector for a text, or for each of several: the direction of the mean of its tokens' states."""
        if isinstance(texts, str):
            return self.embed([texts])[0]
        encoded = self._encoded(texts)
        parts = [self._embed(encoded[start : start + _BATCH]) for start in range(0, len(encoded), _BATCH)]
        return Tensor.cat(*parts) if parts else Tensor.zeros(0, self.config.hidden_size, device=self.device)

    def _embed(self, texts: list[list[int]]) -> Tensor:
        # Lengths are rounded up to a power of two, so that few programs serve all texts.
        longest = max(map(len, texts))
        length = max(min(1 << (longest - 1).bit_length(), self.config.max_position_embeddings), longest)
        ids = Tensor([text + [-1] * (length - len(text)) for text in texts], self.device, "int32")
        states = self(ids.maximum(0), ids >= 0)
        return (ids >= 0)[..., None].where(states, 0).sum(1).normalize(dim=-1).realize()
