"""Mistral, from "Mistral 7B" (Jiang et al., 2023): a Llama in which a token sees only a *sliding window* of the latest.

Mixtral, from "Mixtral of Experts" (Jiang et al., 2024), also has a mixture of experts in the place of each MLP.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nbgrad.models.experts import MixtureOfExperts
from nbgrad.models.llama import Llama, LlamaConfig, WindowedConfig
from nbgrad.tensor import Tensor
from nbgrad.tensor.dtypes import DTypeLike

_WITHOUT_BIASES = {**LlamaConfig.fixed, "attention_bias": False, "mlp_bias": False}
#: An expert's matrices, by their published names.
_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowedConfig):
    """The sizes of a `Mistral`, under the names that they have in transformers."""

    max_position_embeddings: int = 131072
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8

    fixed: ClassVar[Mapping[str, object]] = _WITHOUT_BIASES | {"model_type": "mistral"}


class Mistral(Llama):
    """A language model with a sliding window, such as "mistralai/Mistral-7B-v0.1".

    >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=8, sliding_window=2)
    >>> Mistral(MistralConfig(vocab_size=50, num_hidden_layers=1, **sizes))(Tensor([[7, 3, 5]])).shape
    (1, 3, 50)
    """

    config_type = MistralConfig
    published_class = "MistralForCausalLM"


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(MistralConfig):
    """The sizes of a `Mixtral`, under the names that they have in transformers."""

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    fixed: ClassVar[Mapping[str, object]] = _WITHOUT_BIASES | {
        "model_type": "mixtral",
        "router_jitter_noise": 0.0,
        "layer_types": None,
    }


class Mixtral(Llama):
    """A language model that routes each token to a few of its experts, such as "mistralai/Mixtral-8x7B-v0.1".

    >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=8, num_local_experts=4)
    >>> Mixtral(MixtralConfig(vocab_size=50, num_hidden_layers=1, **sizes))(Tensor([[7, 3, 5]])).shape
    (1, 3, 50)
    """

    config: MixtralConfig
    config_type = MixtralConfig
    published_class = "MixtralForCausalLM"
    renames: ClassVar[Mapping[str, str]] = {**Llama.renames, r"\.block_sparse_moe\.": ".mlp."}

    def new_mlp(self) -> MixtureOfExperts:
        config = self.config
        sizes = config.hidden_size, config.intermediate_size
        return MixtureOfExperts(config.num_local_experts, config.num_experts_per_tok, *sizes)

    def load(self, checkpoint: Mapping[str, Tensor], dtype: DTypeLike | None = None) -> None:
        """Each expert's matrices are published by themselves, and the model has a layer's one below another."""
        weights, groups = dict(checkpoint), dict[tuple[str, str], dict[int, Tensor]]()
        for name in checkpoint:
            if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(w[123])\.weight", name):
                groups.setdefault((found[1], found[3]), {})[int(found[2])] = weights.pop(name)
        count, device = self.config.num_local_experts, self.device
        for (experts, matrix), parts in groups.items():
            if len(parts) != count or max(parts) >= count:
                raise ValueError(f"{experts} should have {count} of {matrix}, and has those numbered {sorted(parts)}")
            if len(kinds := {f"{x.dtype} {tuple(x.shape)}" for x in parts.values()}) > 1:
                raise ValueError(f"each {matrix} of {experts} should be alike, not {' and '.join(sorted(kinds))}")
            joined = Tensor.cat(*(Tensor(parts[number], device) for number in range(count)))
            weights[f"{experts}.{_MATRICES[matrix]}.weight"] = joined.realize()
        super().load(weights, dtype)

    def published(self, name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        (name,) = super().published(name.replace(".mlp.", ".block_sparse_moe."), array)
        for matrix, own in _MATRICES.items():
            if f".experts.{own}." in name:
                parts = np.split(array, self.config.num_local_experts)
                return {name.replace(own, f"{number}.{matrix}"): part for number, part in enumerate(parts)}
        return {name: array}
