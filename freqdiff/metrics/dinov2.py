"""DINOv2 ViT-S/14 as a feature extractor, on timm's vision transformer."""

from collections.abc import Mapping

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import vit_small_patch14_dinov2
from torch import Tensor, nn
from torch.nn import functional as F

# The weights file uses the names of the transformers library, whose import would slow every worker.
_TIMM_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class Dinov2(nn.Module):
    """DINOv2, whose 384 features are the class token after the last layer norm."""

    def __init__(self, weights: Mapping[str, Tensor], input_px: int) -> None:
        super().__init__()
        self.input_px = input_px
        with torch.device("meta"):
            self.transformer = vit_small_patch14_dinov2(img_size=input_px, weight_init="skip")
        state = _in_timm_layout(weights)
        grid = self.transformer.patch_embed.grid_size
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], grid, antialias=False)
        self.transformer.load_state_dict(state, assign=True)
        self.mean = nn.Buffer(torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        x = F.interpolate(pixels / 255, self.input_px, mode="bicubic", antialias=True).clamp(0, 1)
        return self.transformer((x - self.mean) / self.std)


def _in_timm_layout(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for name, value in weights.items():
        for theirs, timms in _TIMM_NAMES.items():
            name = name.replace(theirs, timms)
        state[name] = value
    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)
    return state
