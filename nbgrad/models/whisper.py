"""Whisper, from "Robust Speech Recognition via Large-Scale Weak Supervision" (Radford et al., 2022)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbgrad.models.attention import Cache, attend, attend_causally, check_heads, empty_caches, positions_of, split_heads
from nbgrad.models.audio import HOP, log_mel
from nbgrad.models.constraints import Constraints
from nbgrad.models.generation import Decoder, prompt_ids
from nbgrad.models.languages import language_code
from nbgrad.models.pauses import cut_at_pauses
from nbgrad.models.pretrained import Config, Pretrained
from nbgrad.models.sampling import TokenSampler
from nbgrad.models.small_files import GENERATION
from nbgrad.nn import Conv1d, Embedding, LayerNorm, Linear
from nbgrad.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class WhisperConfig(Config):
    """The sizes of a `Whisper`, under the names that they have in transformers."""

    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    max_source_positions: int = 1500
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    max_target_positions: int = 448
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536

    fixed: ClassVar[Mapping[str, object]] = {
        "model_type": "whisper",
        "activation_function": "gelu",
        "scale_embedding": False,
        "tie_word_embeddings": True,
    }

    @property
    def layers(self) -> int:
        return self.encoder_layers + self.decoder_layers


class LayerCaches(NamedTuple):
    """One decoder layer's keys and values: of the audio, for cross-attention, and of the earlier tokens, if kept."""

    audio: tuple[Tensor, ...]
    tokens: Cache | None


class WhisperAttention:
    def __init__(self, width: int, heads: int) -> None:
        check_heads(width, heads)
        self.heads, self.k_proj = heads, Linear(width, width, bias=False)
        self.q_proj, self.v_proj, self.out_proj = (Linear(width, width) for _ in range(3))

    def queries(self, x: Tensor) -> Tensor:
        return split_heads(self.q_proj(x), self.heads)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return split_heads(self.k_proj(x), self.heads), split_heads(self.v_proj(x), self.heads)


class WhisperBlock:
    def __init__(self, width: int, heads: int, inner: int) -> None:
        self.self_attn_layer_norm, self.self_attn = LayerNorm(width), WhisperAttention(width, heads)
        self.final_layer_norm, self.fc1, self.fc2 = LayerNorm(width), Linear(width, inner), Linear(inner, width)

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(self.fc1(self.final_layer_norm(x)).gelu(approximate="none"))


class EncoderBlock(WhisperBlock):
    def __call__(self, x: Tensor) -> Tensor:
        own, y = self.self_attn, self.self_attn_layer_norm(x)
        return self.feed_forward(x + own.out_proj(attend(own.queries(y), *own.keys_and_values(y))))


class DecoderBlock(WhisperBlock):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__(width, heads, inner)
        self.encoder_attn_layer_norm, self.encoder_attn = LayerNorm(width), WhisperAttention(width, heads)

    def __call__(self, x: Tensor, cache: LayerCaches, start: int) -> Tensor:
        own, y = self.self_attn, self.self_attn_layer_norm(x)
        x = x + own.out_proj(attend_causally(own.queries(y), *own.keys_and_values(y), cache.tokens, start))
        cross, y = self.encoder_attn, self.encoder_attn_layer_norm(x)
        return self.feed_forward(x + cross.out_proj(attend(cross.queries(y), *cache.audio)))


class AudioEncoder:
    def __init__(self, config: WhisperConfig) -> None:
        width, heads, inner = config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim
        self.takes = config.num_mel_bins, 2 * config.max_source_positions
        self.conv1, self.conv2 = Conv1d(config.num_mel_bins, width, 3, 1, 1), Conv1d(width, width, 3, 2, 1)
        self.embed_positions = Embedding(config.max_source_positions, width)
        self.layers = [EncoderBlock(width, heads, inner) for _ in range(config.encoder_layers)]
        self.layer_norm = LayerNorm(width)

    def __call__(self, features: Tensor) -> Tensor:
        if features.shape[1:] != self.takes:
            raise ValueError(f"features should be [batch, {self.takes[0]}, {self.takes[1]}], not {features.shape}")
        x = self.conv2(self.conv1(features.float()).gelu(approximate="none")).gelu(approximate="none")
        return self.layer_norm((x.transpose(1, 2) + self.embed_positions.weight).sequential(self.layers))


class TextDecoder(Decoder):
    def __init__(self, config: WhisperConfig) -> None:
        width, heads, inner = config.d_model, config.decoder_attention_heads, config.decoder_ffn_dim
        self.context = config.max_target_positions
        self.embed_tokens, self.embed_positions = Embedding(config.vocab_size, width), Embedding(self.context, width)
        self.layers = [DecoderBlock(width, heads, inner) for _ in range(config.decoder_layers)]
        self.layer_norm = LayerNorm(width)

    def __call__(self, tokens: Tensor, caches: Any = None, start: int = 0) -> Tensor:
        x = self.embed_tokens(tokens).float() + self.embed_positions(positions_of(tokens, start, self.context))
        for block, cache in zip(self.layers, caches, strict=True):
            x = block(x, cache, start)
        return self.layer_norm(x) @ self.embed_tokens.weight.T

    @Tensor.no_grad()
    def new_caches(self, audio: Tensor) -> list[LayerCaches]:
        """Each layer's keys and values of the encoded audio, computed once, beside an empty cache."""
        encoded = [tuple(x.clone() for x in block.encoder_attn.keys_and_values(audio)) for block in self.layers]
        Tensor.realize(*chain.from_iterable(encoded))
        batch, heads, _, size = encoded[0][0].shape
        empty = empty_caches(len(encoded), (batch, heads, self.context, size), audio.device)
        return list(map(LayerCaches, encoded, empty))


class Whisper(Pretrained):
    """A speech recogniser, such as "openai/whisper-tiny".

    >>> model = Whisper(WhisperConfig(vocab_size=50, d_model=12, max_source_positions=5))
    >>> model(model.features(Tensor.zeros(1000)), Tensor([[7, 3]])).shape
    (1, 2, 50)
    """

    config_type = WhisperConfig
    published_class = "WhisperForConditionalGeneration"
    renames: ClassVar[Mapping[str, str]] = {r"^model\.": "", r"^proj_out\.": "decoder.embed_tokens."}

    def __init__(self, config: WhisperConfig) -> None:
        self.config, self.encoder, self.decoder = config, AudioEncoder(config), TextDecoder(config)
        self.window = 2 * config.max_source_positions * HOP  # in samples

    def __call__(self, features: Tensor, tokens: Tensor) -> Tensor:
        """The logits of each next token, [batch, length, vocabulary]."""
        audio = self.encoder(features)
        caches = [LayerCaches(block.encoder_attn.keys_and_values(audio), None) for block in self.decoder.layers]
        return self.decoder(tokens, caches)

    def features(self, samples: Any) -> Tensor:
        """The log-mel spectrogram, [1, bands, frames], of up to 30 s of sound, which is padded with silence."""
        samples = self._sound(samples)
        if samples.shape[0] > self.window:
            raise ValueError(f"{samples.shape[0]} samples are more than the {self.window} of one window")
        # Padded on the host, so that sounds of all lengths share one program.
        padded = np.pad(samples, (0, self.window - samples.shape[0]))
        return log_mel(Tensor(padded[None], self.device), self.config.num_mel_bins)

    def generate(
        self, features: Tensor, prompt: Sequence[int], max_new_tokens: int | None = None, **sampling: Any
    ) -> Iterator[int]:
        """The token ids that follow a prompt, as they are made, with `temperature`, `top_k` and `top_p` if given."""
        ids = prompt_ids(prompt, self.config.vocab_size, self.decoder.context)
        if features.ndim == 3 and features.shape[0] != 1:
            raise ValueError(f"generate takes the features of one sound, not of {features.shape[0]}")
        with Tensor.no_grad():
            caches = self.decoder.new_caches(self.encoder(features))
        decoding = self._decoding(self._stops(), **sampling)
        return islice(self.decoder.continuation(ids, caches, self.decoder.context, *decoding), max_new_tokens)

    def transcribe(self, samples: Any, language: str | None = None, task: str | None = None, **sampling: Any) -> str:
        """The words in a sound: floats from -1 to 1, one channel, at 16 kHz. It may be of any length.

        `language` is a code such as "en", or a name. `task` may be "translate", into English. Each is by default the
        checkpoint's. If that has none, the language is detected, and the task is "transcribe".
        """
        samples, decoding, tokens = self._sound(samples), self._decoding(self._stops(), **sampling), list[int]()
        for piece in cut_at_pauses(samples, self.window):
            with Tensor.no_grad():
                caches = self.decoder.new_caches(self.encoder(self.features(piece)))
            prompt = self._prompt(caches, language, task)
            tokens += self.decoder.continuation(prompt, caches, self.decoder.context, *decoding)
        return str(self.tokenizer.decode(tokens)).strip()

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {f"model.{name}": array}

    def _prompt(self, caches: list[LayerCaches], language: str | None, task: str | None) -> list[int]:
        needed = "decoder_start_token_id", "no_timestamps_token_id"
        if missing := [name for name in needed if self.settings.get(name) is None]:
            raise ValueError(f"transcribing needs a generation_config.json with {' and '.join(missing)}")
        first, last = (self.settings[name] for name in needed)
        languages = {name.strip("<|>"): token for name, token in (self.settings.get("lang_to_id") or {}).items()}
        tasks = self.settings.get("task_to_id") or {}
        language = self._tuned_for("language", languages) if language is None else language
        task = (self._tuned_for("task", tasks) or "transcribe") if task is None else task
        if not languages:  # a model for English alone
            _chosen("task", task, {"transcribe": 0}), _chosen("language", language_code(language or "en"), {"en": 0})
            return [first, last]
        task_token = _chosen("task", task, tasks)
        if language is not None:
            return [first, _chosen("language", language_code(language), languages), task_token, last]
        others = list(set(range(self.config.vocab_size)) - set(languages.values()))
        only_languages = Constraints({"suppress_tokens": others}, {}, stops=(), is_sampling=False)
        likeliest = next(
            self.decoder.continuation([first], caches, self.decoder.context, TokenSampler(), only_languages)
        )
        return [first, likeliest, task_token, last]

    def _tuned_for(self, what: str, known: Mapping[str, int]) -> str | None:
        """The language or the task that generation_config.json names or, in older files, forces the token of."""
        if (named := self.settings.get(what)) is not None:
            return str(named)
        # Those in config.json do not count: the published multilingual models have English there.
        forced = self.settings.get("forced_decoder_ids") if "forced_decoder_ids" in self.files.json(GENERATION) else ()
        return next((name for _, token in forced or () for name in known if known[name] == token), None)

    @staticmethod
    def _sound(samples: Any) -> Any:
        array = np.asarray(samples)
        if array.ndim != 1 or array.dtype.kind != "f":
            raise ValueError(f"a sound is one channel of floats from -1 to 1, not {array.dtype} of shape {array.shape}")
        return array.astype(np.float32, copy=False)


def _chosen(what: str, name: str, known: Mapping[str, int]) -> int:
    if (key := name.strip().lower()) not in known:
        raise ValueError(f"this model has no {what} {name!r}. It has {', '.join(sorted(known))}")
    return known[key]
