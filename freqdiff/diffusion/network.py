"""The denoising network: diffusers' U-Net, fitted to images of any size."""

from collections.abc import Sequence

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle


class Denoiser(nn.Module):
    def __init__(
        self, channels: int, widths: Sequence[int], layers: int, attention: int, groups: int, unshuffle: int
    ) -> None:
        """`attention` counts the deepest levels that have it. `unshuffle` trades resolution for channels."""
        super().__init__()
        kinds = ["Attn" * (level >= len(widths) - attention) for level in range(len(widths))]
        self.unshuffle = unshuffle
        self.multiple = unshuffle * 2 ** (len(widths) - 1)
        self.unet = UNet2DModel(
            in_channels=channels * unshuffle**2,
            out_channels=channels * unshuffle**2,
            block_out_channels=tuple(widths),
            layers_per_block=layers,
            down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
            up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
            add_attention=attention > 0,
            norm_num_groups=groups,
        )
        # As in DDPM, the output and every residual branch start at zero.
        for name, parameter in self.unet.named_parameters():
            if "conv_out." in name or "conv2." in name:
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        x = pad(x, (0, -width % self.multiple, 0, -height % self.multiple))
        x = pixel_unshuffle(x, self.unshuffle).contiguous(memory_format=torch.channels_last)
        return pixel_shuffle(self.unet(x, t, return_dict=False)[0], self.unshuffle)[..., :height, :width]
