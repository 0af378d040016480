"""Stable Diffusion's variational autoencoder (VAE), which turns a picture into far smaller *latents*, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from nbgrad.models.diffusion_parts import (
    Attention,
    DiffusersModel,
    Downsampler,
    ResidualBlock,
    Upsampler,
    as_image,
    as_tokens,
    check_levels,
)
from nbgrad.models.pretrained import Config
from nbgrad.models.resnet import Layer, check_images
from nbgrad.nn import Conv2d, GroupNorm
from nbgrad.tensor import Tensor

_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class AutoencoderConfig(Config):
    """The sizes of an `Autoencoder`, under the names that they have in diffusers."""

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 4
    block_out_channels: tuple[int, ...] = (64,)
    down_block_types: tuple[str, ...] = ("DownEncoderBlock2D",)
    up_block_types: tuple[str, ...] = ("UpDecoderBlock2D",)
    layers_per_block: int = 1
    norm_num_groups: int = 32
    #: The U-Net's latents are so many times the autoencoder's.
    scaling_factor: float = 0.18215

    fixed: ClassVar[Mapping[str, object]] = {
        "_class_name": "AutoencoderKL",
        "act_fn": "silu",
        **dict.fromkeys(("latents_mean", "latents_std", "shift_factor")),
        **dict.fromkeys(("mid_block_add_attention", "use_post_quant_conv", "use_quant_conv"), True),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_levels("down_block_types", self.down_block_types, ["DownEncoderBlock2D"], len(self.block_out_channels))
        check_levels("up_block_types", self.up_block_types, ["UpDecoderBlock2D"], len(self.block_out_channels))

    @property
    def layers(self) -> int:
        return self.layers_per_block * len(self.block_out_channels)

    def blocks(self, inputs: int, width: int, count: int) -> list[Layer]:
        return [ResidualBlock(width if at else inputs, width, self.norm_num_groups, _EPS) for at in range(count)]


class Middle:
    """The level of the least resolution, where each pixel attends to all."""

    def __init__(self, config: AutoencoderConfig) -> None:
        width = config.block_out_channels[-1]
        self.resnets, self.attentions = config.blocks(width, width, 2), [PixelAttention(width, config.norm_num_groups)]

    def __call__(self, x: Tensor) -> Tensor:
        return self.resnets[1](self.attentions[0].of_image(self.resnets[0](x)))


class PixelAttention(Attention):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__(width, heads=1, context=width, bias=True)
        self.group_norm = GroupNorm(groups, width, _EPS)

    def of_image(self, x: Tensor) -> Tensor:
        return x + as_image(self(as_tokens(self.group_norm(x))), x)


def _through(x: Tensor, levels: list[dict[str, list[Layer]]]) -> Tensor:
    return x.sequential([layer for level in levels for layers in level.values() for layer in layers])


class Encoder:
    def __init__(self, config: AutoencoderConfig) -> None:
        widths = config.block_out_channels
        self.conv_in = Conv2d(config.in_channels, widths[0], 3, padding=1)
        levels = pairwise((widths[0], *widths))
        self.down_blocks = [{"resnets": config.blocks(*level, config.layers_per_block)} for level in levels]
        for level, width in zip(self.down_blocks, widths[:-1], strict=False):
            level["downsamplers"] = [Downsampler(width, before=0)]
        self.mid_block, self.conv_norm_out = Middle(config), GroupNorm(config.norm_num_groups, widths[-1], _EPS)
        self.conv_out = Conv2d(widths[-1], 2 * config.latent_channels, 3, padding=1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv_out(self.conv_norm_out(self.mid_block(_through(self.conv_in(x), self.down_blocks))).silu())


class Decoder:
    def __init__(self, config: AutoencoderConfig) -> None:
        widths = config.block_out_channels[::-1]
        self.conv_in, self.mid_block = Conv2d(config.latent_channels, widths[0], 3, padding=1), Middle(config)
        levels = pairwise((widths[0], *widths))
        self.up_blocks = [{"resnets": config.blocks(*level, config.layers_per_block + 1)} for level in levels]
        for level, width in zip(self.up_blocks, widths[:-1], strict=False):
            level["upsamplers"] = [Upsampler(width)]
        self.conv_norm_out = GroupNorm(config.norm_num_groups, widths[-1], _EPS)
        self.conv_out = Conv2d(widths[-1], config.out_channels, 3, padding=1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv_out(self.conv_norm_out(_through(self.mid_block(self.conv_in(x)), self.up_blocks)).silu())


class Autoencoder(DiffusersModel):
    """Pictures are [batch, 3, height, width], from -1 to 1. Each level but the last halves their sides.

    >>> vae = Autoencoder(AutoencoderConfig())
    >>> mean, deviation = vae.encode(Tensor.zeros(1, 3, 8, 8))
    >>> mean.shape, vae.decode(mean).shape
    ((1, 4, 8, 8), (1, 3, 8, 8))
    """

    config_type = AutoencoderConfig
    #: Stable Diffusion 1's checkpoints have older names.
    renames: ClassVar[Mapping[str, str]] = {r"\.(q|k|v)(uery|ey|alue)\.": r".to_\1.", r"\.proj_attn\.": ".to_out.0."}

    def __init__(self, config: AutoencoderConfig) -> None:
        self.config, channels = config, config.latent_channels
        self.encoder, self.decoder = Encoder(config), Decoder(config)
        self.quant_conv, self.post_quant_conv = Conv2d(2 * channels, 2 * channels, 1), Conv2d(channels, channels, 1)

    def __call__(self, images: Tensor) -> Tensor:
        """The images as they come back from their likeliest latents."""
        return self.decode(self.encode(images)[0])

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of each latent."""
        check_images(images, self.config.in_channels)
        mean, log_variance = self.quant_conv(self.encoder(images.float())).chunk(2, 1)
        return mean, (log_variance.clamp(-30, 20) / 2).exp()

    def decode(self, latents: Tensor) -> Tensor:
        check_images(latents, self.config.latent_channels, "latents")
        return self.decoder(self.post_quant_conv(latents.float()))
