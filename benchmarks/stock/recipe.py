"""The rival's settings."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Recipe:
    unet: dict  # a UNet2DModel's config
    steps: int
    batch: int
    samples: int
    sampler_steps: int
    inception_weights: str
    inception_px: int
    device: str = "cpu"
    compile_mode: str | None = None
    # The rest are tuned for each data set.
    lr: float = 5e-3
    lr_schedule: str = "cosine"
    prediction: str = "v_prediction"
    betas: str = "linear"
    solver: str = "sde-dpmsolver++"
    karras_sigmas: bool = False
    zero_init: bool = False
    highest_sigma: float = 1e6  # at which sampling starts

    @property
    def on_gpu(self):
        return self.device == "cuda"

    def precision(self):
        return torch.autocast(self.device, torch.bfloat16, enabled=self.on_gpu)
