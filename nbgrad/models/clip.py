"""The text half of CLIP, from "Learning Transferable Visual Models" (Radford et al., 2021), and its tokenizer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from nbgrad.formats.extras import needing
from nbgrad.models.attention import attend_causally, check_heads, positions_of, split_heads
from nbgrad.models.checkpoint import read_json
from nbgrad.models.pretrained import Config, Pretrained
from nbgrad.models.small_files import TOKENIZER, TOKENIZER_CONFIG, SmallFiles
from nbgrad.nn import Embedding, LayerNorm, Linear
from nbgrad.tensor import Tensor

if TYPE_CHECKING:
    from tokenizers import Tokenizer

#: Patterns that turn the attributes' names back into the published ones.
_PUBLISHED = {
    r"^(?=\w+_embedding)": "embeddings.",
    r"^(?=layers)": "encoder.",
    r"\.(?=\w+_proj)": ".self_attn.",
    r"\.(?=fc)": ".mlp.",
}
_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_SPECIAL = {"bos_token": "<|startoftext|>"} | dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class CLIPTextConfig(Config):
    """The sizes of a `CLIPText`, under the names that they have in transformers."""

    vocab_size: int = 49408
    max_position_embeddings: int = 77
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_attention_heads: int = 8
    num_hidden_layers: int = 12
    layer_norm_eps: float = 1e-5
    hidden_act: str = "quick_gelu"

    fixed: ClassVar[Mapping[str, object]] = {"model_type": "clip_text_model", "use_attention_mask": False}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.hidden_size, self.num_attention_heads)
        if self.hidden_act not in ("gelu", "quick_gelu"):
            raise ValueError(f"hidden_act is {self.hidden_act!r}, and CLIPTextConfig takes 'gelu' or 'quick_gelu'")

    @property
    def layers(self) -> int:
        return self.num_hidden_layers


class CLIPBlock:
    def __init__(self, config: CLIPTextConfig) -> None:
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.heads, self.is_quick = config.num_attention_heads, config.hidden_act == "quick_gelu"
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = Linear(width, inner), Linear(inner, width)
        self.layer_norm1, self.layer_norm2 = LayerNorm(width, eps), LayerNorm(width, eps)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.layer_norm1(x)
        queries, keys, values = (split_heads(layer(y), self.heads) for layer in (self.q_proj, self.k_proj, self.v_proj))
        x = x + self.out_proj(attend_causally(queries, keys, values, None, 0))
        y = self.fc1(self.layer_norm2(x))
        return x + self.fc2(y * (1.702 * y).sigmoid() if self.is_quick else y.gelu(approximate="none"))


class CLIPText(Pretrained):
    """Stable Diffusion's text encoder.

    >>> config = CLIPTextConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1)
    >>> CLIPText(config)(Tensor([[7, 3, 0]])).shape
    (1, 3, 16)
    """

    config_type = CLIPTextConfig
    published_class = "CLIPTextModel"
    renames: ClassVar[Mapping[str, str]] = {r"^(text_model\.)?(embeddings\.|encoder\.)?|self_attn\.|mlp\.": ""}
    ignored = "position_ids"

    def __init__(self, config: CLIPTextConfig) -> None:
        self.config = config
        self.token_embedding = Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding = Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = [CLIPBlock(config) for _ in range(config.num_hidden_layers)]
        self.final_layer_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The last hidden state of each token, [batch, length, features]."""
        positions = positions_of(input_ids, 0, self.config.max_position_embeddings)
        x = self.token_embedding(input_ids).float() + self.position_embedding(positions)
        return self.final_layer_norm(x.sequential(self.layers))

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        for pattern, replacement in _PUBLISHED.items():
            name = re.sub(pattern, replacement, name)
        return {f"text_model.{name}": array}


def read_tokenizer(folder: Path) -> Tokenizer:
    """CLIP's tokenizer, from tokenizer.json or the older files. It pads a text to the length that the model saw."""
    files = SmallFiles.read(folder)
    special = _SPECIAL | files.special_tokens()
    tokenizer = files.tokenizer() if TOKENIZER in files.contents else _from_vocabulary(files, special)
    settings = files.json(TOKENIZER_CONFIG)
    length, side = settings.get("model_max_length", 77), settings.get("padding_side", "right")
    if type(length) is not int or not 2 <= length <= 2**24:
        raise ValueError(f"model_max_length in {folder / TOKENIZER_CONFIG} cannot be {length!r}")
    tokenizer.add_special_tokens(list(special.values()))
    padding = special["pad_token"]
    tokenizer.enable_padding(direction=side, pad_id=tokenizer.token_to_id(padding), pad_token=padding, length=length)
    return tokenizer


def _from_vocabulary(files: SmallFiles, special: Mapping[str, str]) -> Tokenizer:
    with needing("models", "reading text"):
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    try:
        paths = (str(files.folder / name) for name in ("vocab.json", "merges.txt"))
        tokenizer = Tokenizer(models.BPE.from_file(*paths, unk_token=special["unk_token"], end_of_word_suffix="</w>"))
        first, last = ((special[name], tokenizer.get_vocab()[special[name]]) for name in ("bos_token", "eos_token"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{files.folder} has no {TOKENIZER}, nor a whole vocab.json and merges.txt: {error}") from None
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.post_processor = processors.BertProcessing(last, first)
    later = files.folder / "added_tokens.json"  # words that were learned afterwards, as by textual inversion
    added = read_json(later) if later.exists() else {}
    added |= {x["content"]: int(at) for at, x in files.json(TOKENIZER_CONFIG).get("added_tokens_decoder", {}).items()}
    tokenizer.add_tokens([word for word in sorted(added, key=added.__getitem__) if word not in special.values()])
    return tokenizer
