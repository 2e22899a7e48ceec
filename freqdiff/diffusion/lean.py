"""diffusers' blocks with the same weights and the same answers, for less work."""

from typing import Any

from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, addmm, nn
from torch.nn.functional import avg_pool2d, conv2d, conv_transpose2d, pad, silu


class LeanResnet(ResnetBlock2D):
    """Adds in place, skips a division by 1, and never copies its input out of channels last."""

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        # A bias costs a pass over the gradient, so each rides on an addition that is made anyway.
        shift = self.time_emb_proj(silu(time)) + self.conv1.bias
        h = conv2d(silu(self.norm1(x)), self.conv1.weight, padding=1).add_(shift[:, :, None, None])
        h = silu(self.norm2(h))
        if (shortcut := self.conv_shortcut) is None:
            return self.conv2(h).add_(x)
        h = conv2d(h, self.conv2.weight, self.conv2.bias + shortcut.bias, padding=1).movedim(1, -1)
        total = addmm(h.flatten(0, 2), x.movedim(1, -1).flatten(0, 2), shortcut.weight.flatten(1).T)
        return total.view(h.shape).movedim(-1, 1)


class LeanUpsample(Upsample2D):
    """Doubled pixels under a 3×3 kernel are the pixels under a transposed 4×4: 4/9 of the products."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        # Padded by hand: on CUDA, some torch releases forget the pool's own padding in its gradient.
        kernel = avg_pool2d(pad(self.conv.weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
        return conv_transpose2d(x, kernel.flip(2, 3).transpose(0, 1), self.conv.bias, stride=2, padding=1)


def lean(unet: UNet2DModel) -> UNet2DModel:
    """Blocks with options that ours leave out stay as they are."""
    for block in unet.modules():
        if type(block) is ResnetBlock2D and _is_plain(block):
            block.__class__ = LeanResnet
        elif type(block) is Upsample2D and block.use_conv and block.name == "conv":
            block.__class__ = LeanUpsample
    return unet


def _is_plain(block: ResnetBlock2D) -> bool:
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.up or block.down or block.skip_time_act or block.dropout.p)
    )
