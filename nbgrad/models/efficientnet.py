"""EfficientNet, from "Rethinking Model Scaling for Convolutional Neural Networks" (Tan and Le, 2019), as in timm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from nbgrad.models.checkpoint import plain
from nbgrad.models.pretrained import Config, Pretrained
from nbgrad.models.resnet import check_images
from nbgrad.nn import BatchNorm, Conv2d, Linear
from nbgrad.tensor import Tensor

#: B0's stages. Each has a number of blocks, a kernel's size, a first stride and a number of channels.
_STAGES = [(1, 3, 1, 16), (2, 3, 2, 24), (2, 5, 2, 40), (3, 3, 2, 80), (3, 5, 1, 112), (4, 5, 2, 192), (1, 3, 1, 320)]
#: How many times as wide and as deep as B0 each size is.
_SCALES = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1), (2.2, 3.6)]
_ARCHITECTURES = {f"{port}efficientnet_b{n}": scales for port in ("", "tf_") for n, scales in enumerate(_SCALES)}


@dataclass(frozen=True, kw_only=True)
class EfficientNetConfig(Config):
    """Which `EfficientNet` to make. The architectures have timm's names."""

    architecture: str = "efficientnet_b0"
    num_classes: int = 1000

    fixed: ClassVar[Mapping[str, object]] = {"global_pool": "avg", "model_args": {}}

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        if "architecture" not in settings:
            raise ValueError("config.json names no architecture, as those of timm's EfficientNets do")
        return super().read(settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in _ARCHITECTURES:
            raise ValueError(f"the architecture is {self.architecture!r}, not [tf_]efficientnet_b0 to b8")

    @property
    def layers(self) -> int:
        return sum(self.deepened(blocks) for blocks, *_ in _STAGES)

    def deepened(self, blocks: int) -> int:
        return math.ceil(blocks * _ARCHITECTURES[self.architecture][1])

    def widened(self, channels: int) -> int:
        """The nearest multiple of 8, or the next if that would lose over a tenth."""
        exact = channels * _ARCHITECTURES[self.architecture][0]
        nearest = int(exact + 4) // 8 * 8
        return nearest + 8 if nearest < 0.9 * exact else nearest

    def convolution(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> tuple[Conv2d, BatchNorm]:
        """Weights that came from TensorFlow need its padding, and its batch norm's eps."""
        is_ported = self.architecture.startswith("tf_")
        kind = _UnevenlyPadded if is_ported and stride > 1 else Conv2d
        convolution = kind(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return convolution, BatchNorm(outputs, eps=1e-3 if is_ported else 1e-5)


class _UnevenlyPadded(Conv2d):
    """TensorFlow's "SAME" at a stride of 2: an axis of even length has one less before it than after."""

    def __call__(self, x: Tensor) -> Tensor:
        half = self.kernel_size[0] // 2
        padding = [(half - 1 if length % 2 == 0 else half, half) for length in x.shape[2:]]
        return x.conv2d(self.weight, None, self.groups, self.stride, padding=padding)


class SqueezeExcite:
    """Scales each channel by a gate that has seen the whole image."""

    def __init__(self, channels: int, squeezed: int) -> None:
        self.conv_reduce, self.conv_expand = Conv2d(channels, squeezed, 1), Conv2d(squeezed, channels, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.conv_expand(self.conv_reduce(x.mean((2, 3), keepdim=True)).silu()).sigmoid()


class SeparableBlock:
    def __init__(self, config: EfficientNetConfig, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.conv_dw, self.bn1 = config.convolution(inputs, inputs, size, stride, groups=inputs)
        self.se = SqueezeExcite(inputs, inputs // 4)
        self.conv_pw, self.bn2 = config.convolution(inputs, outputs, 1)
        self.is_residual = inputs == outputs and stride == 1

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv_pw(self.se(self.bn1(self.conv_dw(x)).silu())))
        return x + y if self.is_residual else y


class InvertedResidual:
    def __init__(self, config: EfficientNetConfig, inputs: int, outputs: int, size: int, stride: int) -> None:
        inner = 6 * inputs
        self.conv_pw, self.bn1 = config.convolution(inputs, inner, 1)
        self.conv_dw, self.bn2 = config.convolution(inner, inner, size, stride, groups=inner)
        self.se = SqueezeExcite(inner, inputs // 4)
        self.conv_pwl, self.bn3 = config.convolution(inner, outputs, 1)
        self.is_residual = inputs == outputs and stride == 1

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv_pw(x)).silu()
        y = self.bn3(self.conv_pwl(self.se(self.bn2(self.conv_dw(y)).silu())))
        return x + y if self.is_residual else y


class EfficientNet(Pretrained):
    """An image classifier, such as "timm/efficientnet_b0.ra_in1k".

    >>> EfficientNet(EfficientNetConfig(num_classes=10))(Tensor.zeros(2, 3, 32, 32)).shape
    (2, 10)
    """

    config_type = EfficientNetConfig

    def __init__(self, config: EfficientNetConfig) -> None:
        self.config, inputs, features = config, config.widened(32), config.widened(1280)
        self.conv_stem, self.bn1 = config.convolution(3, inputs, 3, stride=2)
        self.blocks: list[list[SeparableBlock | InvertedResidual]] = []
        for blocks, size, stride, channels in _STAGES:
            block, outputs = InvertedResidual if self.blocks else SeparableBlock, config.widened(channels)
            first = block(config, inputs, outputs, size, stride)
            others = [block(config, outputs, outputs, size, 1) for _ in range(config.deepened(blocks) - 1)]
            self.blocks.append([first, *others])
            inputs = outputs
        self.conv_head, self.bn2 = config.convolution(inputs, features, 1)
        self.classifier = Linear(features, config.num_classes)

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        return plain(str(settings.get("architecture"))) in _ARCHITECTURES

    def __call__(self, images: Tensor) -> Tensor:
        """The logits of each class, for normalised images [batch, 3, height, width]."""
        check_images(images)
        x = self.bn1(self.conv_stem(images.float())).silu()
        x = x.sequential([block for stage in self.blocks for block in stage])
        return self.classifier(self.bn2(self.conv_head(x)).silu().mean((2, 3)))
