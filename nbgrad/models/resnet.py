"""ResNet, from "Deep Residual Learning for Image Recognition" (He et al., 2015), as timm and torchvision lay it out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from nbgrad.models.checkpoint import plain
from nbgrad.models.pretrained import Config, Pretrained
from nbgrad.nn import BatchNorm, Conv2d, Linear
from nbgrad.tensor import Tensor

Layer = Callable[[Tensor], Tensor]


def check_images(x: Tensor, channels: int = 3, what: str = "images") -> None:
    if x.ndim != 4 or x.shape[1] != channels or not x.dtype.is_float:
        raise ValueError(f"{what} should be floats [batch, {channels}, height, width], not {x.dtype.name} {x.shape}")


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[Conv2d, BatchNorm]:
    return Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), BatchNorm(outputs)


def _shortcut(inputs: int, outputs: int, stride: int) -> list[Layer]:
    return list(_convolution(inputs, outputs, 1, stride)) if inputs != outputs or stride > 1 else []


class BasicBlock:
    growth = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride)
        self.conv2, self.bn2 = _convolution(width, width, 3)
        self.downsample = _shortcut(inputs, width, stride)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + x.sequential(self.downsample)).relu()


class Bottleneck:
    growth = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _convolution(inputs, width, 1)
        self.conv2, self.bn2 = _convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _convolution(width, self.growth * width, 1)
        self.downsample = _shortcut(inputs, self.growth * width, stride)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + x.sequential(self.downsample)).relu()


#: The kind of block, and how many there are at each of the four resolutions.
_ARCHITECTURES: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet26": (Bottleneck, (2, 2, 2, 2)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
    "resnet152": (Bottleneck, (3, 8, 36, 3)),
}


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(Config):
    """Which `ResNet` to make. The architectures have timm's names."""

    architecture: str = "resnet18"
    num_classes: int = 1000
    width: int = 64

    fixed: ClassVar[Mapping[str, object]] = {"global_pool": "avg", "model_args": {}}

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        if "architecture" not in settings:
            raise ValueError("config.json names no architecture, as those of timm's ResNets do")
        return super().read(settings)

    @property
    def layers(self) -> int:
        return sum(self.blocks[1])

    @property
    def blocks(self) -> tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]:
        if self.architecture not in _ARCHITECTURES:
            raise ValueError(f"the architecture is {self.architecture!r}, not one of {', '.join(_ARCHITECTURES)}")
        return _ARCHITECTURES[self.architecture]


class ResNet(Pretrained):
    """An image classifier, such as "timm/resnet18.a1_in1k" or "timm/resnet50.a1_in1k".

    >>> ResNet(ResNetConfig(num_classes=10, width=4))(Tensor.zeros(2, 3, 32, 32)).shape
    (2, 10)
    """

    config_type = ResNetConfig

    def __init__(self, config: ResNetConfig) -> None:
        self.config, (block, depths) = config, config.blocks
        self.conv1, self.bn1 = _convolution(3, config.width, 7, stride=2)
        channels, stages = config.width, []
        for number, depth in enumerate(depths):
            width, stride = config.width << number, 2 if number else 1
            stage: list[Layer] = [block(channels, width, stride)]
            channels = block.growth * width
            stages.append(stage + [block(channels, width, 1) for _ in range(depth - 1)])
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = Linear(channels, config.num_classes)

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        return plain(str(settings.get("architecture"))) in _ARCHITECTURES

    def __call__(self, images: Tensor) -> Tensor:
        """The logits of each class, for normalised images [batch, 3, height, width]."""
        check_images(images)
        x = self.bn1(self.conv1(images.float())).relu().max_pool2d((3, 3), stride=2, padding=1)
        x = x.sequential(self.layer1 + self.layer2 + self.layer3 + self.layer4)
        return self.fc(x.mean((2, 3)))
