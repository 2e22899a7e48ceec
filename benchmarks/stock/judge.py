"""FID and KID from timm and torchmetrics."""

import copy
import warnings

import timm
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

warnings.filterwarnings("ignore", "Metric `Kernel Inception Distance` will save")


class Inception(torch.nn.Module):
    num_features = 768

    def __init__(self, recipe):
        super().__init__()
        whole = timm.create_model("inception_v3")
        whole.load_state_dict(load_file(recipe.inception_weights), strict=False)
        names = [name for name, _ in whole.named_children()]
        blocks = torch.nn.Sequential(*list(whole.children())[: names.index("Mixed_6e") + 1])
        self.blocks = blocks.eval().to(memory_format=torch.channels_last)
        self.px = recipe.inception_px

    @torch.no_grad()
    def forward(self, pixels):
        x = F.interpolate(pixels / 127.5 - 1, self.px, mode="bilinear", antialias=True)
        x = x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        half = x.is_cuda or torch.cpu.get_capabilities().get("avx512_bf16", False)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            return self.blocks(x).float().mean(dim=(2, 3))


class Features(torch.nn.Identity):
    """Lets FID and KID share one pass through Inception."""

    num_features = Inception.num_features


class Judge:
    """Holds the real images' statistics, so that a search computes them once."""

    def __init__(self, recipe, real):
        self.recipe, self.inception = recipe, Inception(recipe).to(recipe.device)
        subset = min(1000, recipe.samples, len(real)) // 2
        self.metrics = {
            "fid": FrechetInceptionDistance(Features()).to(recipe.device),
            "kid": KernelInceptionDistance(Features(), subsets=10, subset_size=subset).to(recipe.device),
        }
        self._update(self.metrics, real, real=True)

    def score(self, images):
        metrics = copy.deepcopy(self.metrics)
        self._update(metrics, images, real=False)
        return {"fid": float(metrics["fid"].compute()), "kid": float(metrics["kid"].compute()[0])}

    def _update(self, metrics, images, real):
        for batch in images.split(250 if self.recipe.on_gpu else 8):
            features = self.inception(batch.to(self.recipe.device))
            for metric in metrics.values():
                metric.update(features, real=real)
