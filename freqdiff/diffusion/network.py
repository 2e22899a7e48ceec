"""The denoising network: diffusers' U-Net, fitted to images of any size."""

from collections.abc import Sequence

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle


def standard_unet(
    channels: int, widths: Sequence[int], layers: int, attention: int, groups: int
) -> UNet2DModel:
    """`attention` counts the deepest levels that have it."""
    kinds = ["Attn" * (level >= len(widths) - attention) for level in range(len(widths))]
    unet = UNet2DModel(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=tuple(widths),
        layers_per_block=layers,
        down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
        up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
        add_attention=attention > 0,
        norm_num_groups=groups,
    )
    return zeroed(unet, "conv_out.", "conv2.")  # as in DDPM: the output, and every residual branch


def zeroed(unet: UNet2DModel, *layers: str) -> UNet2DModel:
    for name, parameter in unet.named_parameters():
        if any(layer in name for layer in layers):
            nn.init.zeros_(parameter)
    return unet


class Denoiser(nn.Module):
    def __init__(self, unet: UNet2DModel, unshuffle: int = 1) -> None:
        """`unshuffle` trades resolution for channels."""
        super().__init__()
        self.unet, self.unshuffle = unet, unshuffle
        self.multiple = unshuffle * 2 ** (len(unet.config.block_out_channels) - 1)
        for block in unet.modules():
            if isinstance(block, ResnetBlock2D):
                block.training = (
                    False  # or it copies its input out of channels last; its dropout still trains
                )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        x = pad(x, (0, -width % self.multiple, 0, -height % self.multiple))
        x = pixel_unshuffle(x, self.unshuffle).contiguous(memory_format=torch.channels_last)
        return pixel_shuffle(self.unet(x, t, return_dict=False)[0], self.unshuffle)[..., :height, :width]
