"""The denoising network: diffusers' U-Net, fitted to images of any size and given faster blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, addmm, nn
from torch.nn.functional import (
    avg_pool2d,
    conv2d,
    conv_transpose2d,
    pad,
    pixel_shuffle,
    pixel_unshuffle,
    silu,
)


def standard_unet(
    channels: int, widths: Sequence[int], layers: int, attention: int, groups: int, classes: int = 0
) -> UNet2DModel:
    """Build the standard U-Net, with attention in its `attention` deepest levels, and then its middle."""
    kinds = ["Attn" if level >= len(widths) - attention else "" for level in range(len(widths))]
    unet = UNet2DModel(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=tuple(widths),
        layers_per_block=layers,
        down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
        up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
        add_attention=attention > 0,
        norm_num_groups=groups,
        num_class_embeds=classes + 1 if classes else None,  # The last embedding stands for no class.
    )
    # As in DDPM, the output layer and every residual branch start at zero.
    return zeroed(unet, "conv_out.", "conv2.")


def zeroed(unet: UNet2DModel, *layers: str) -> UNet2DModel:
    for name, parameter in unet.named_parameters():
        if any(layer in name for layer in layers):
            nn.init.zeros_(parameter)
    return unet


class Denoiser(nn.Module):
    def __init__(self, unet: UNet2DModel, unshuffle: int = 1) -> None:
        """Wrap `unet`. Each `unshuffle` × `unshuffle` block of pixels is folded into channels."""
        super().__init__()
        self.unet, self.unshuffle = unet, unshuffle
        self.multiple = unshuffle * 2 ** (len(unet.config.block_out_channels) - 1)
        for block in unet.modules():
            if isinstance(block, ResnetBlock2D):
                # In training mode the block copies its input out of the channels-last layout.
                # Its dropout is a child module with its own flag, so dropout stays on.
                block.training = False

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        height, width = x.shape[-2:]
        x = pad(x, (0, -width % self.multiple, 0, -height % self.multiple))
        x = pixel_unshuffle(x, self.unshuffle).contiguous(memory_format=torch.channels_last)
        answer = self.unet(x, t, labels, return_dict=False)[0]
        return pixel_shuffle(answer, self.unshuffle)[..., :height, :width]


class FastResnet(ResnetBlock2D):
    """A ResNet block that adds in place, skips a division by 1, and keeps the channels-last layout."""

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        # Each bias costs a pass over the gradient, so biases are folded into additions that happen anyway.
        shift = self.time_emb_proj(silu(time)) + self.conv1.bias
        h = conv2d(silu(self.norm1(x)), self.conv1.weight, padding=1).add_(shift[:, :, None, None])
        h = silu(self.norm2(h))
        if (shortcut := self.conv_shortcut) is None:
            return self.conv2(h).add_(x)
        h = conv2d(h, self.conv2.weight, self.conv2.bias + shortcut.bias, padding=1).movedim(1, -1)
        total = addmm(h.flatten(0, 2), x.movedim(1, -1).flatten(0, 2), shortcut.weight.flatten(1).T)
        return total.view(h.shape).movedim(-1, 1)


class FastUpsample(Upsample2D):
    """Computes 2× upsampling and a 3×3 convolution as one transposed 4×4, with 4/9 of the products."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        # Pad by hand, because on CUDA some torch releases ignore the pool's own padding in its gradient.
        kernel = avg_pool2d(pad(self.conv.weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
        return conv_transpose2d(x, kernel.flip(2, 3).transpose(0, 1), self.conv.bias, stride=2, padding=1)


def with_fast_blocks(unet: UNet2DModel) -> UNet2DModel:
    """Swap in the fast blocks, except where a block uses an option that they do not implement."""
    for block in unet.modules():
        if type(block) is ResnetBlock2D and _is_plain(block):
            block.__class__ = FastResnet
        elif type(block) is Upsample2D and block.use_conv and block.name == "conv":
            block.__class__ = FastUpsample
    return unet


def _is_plain(block: ResnetBlock2D) -> bool:
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.up or block.down or block.skip_time_act or block.dropout.p)
    )
