"""Sampling from a user's own diffusers U-Net with the noise that it was trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.data.treatment import to_pixels
from freqdiff.diffusion.configs import RECIPE_KEY, clip_of, prediction_of, schedule_of
from freqdiff.diffusion.process import Clip, Process
from freqdiff.diffusion.recipes import PREDICTING
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.errors import Diverged, InputError, unknown
from freqdiff.noise.operator import Operator


def sample_unet(
    unet: Any,
    scheduler: Any,
    operator: Operator,
    images: Tensor,
    n: int,
    *,
    sampler: str = "dpm_solver",
    steps: int = 40,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`n` images from a `UNet2DModel` that learnt to predict ε or v under `operator`'s noise.

    A diffusers pipeline would start from white noise and add more of it. `scheduler` is the one used in
    training, and `images` are the training images, whose mean and spectrum give the right start. If they are
    uint8, the network is taken to work on [−1, 1] and samples are uint8. If they are floats, they are what
    the network trained on, and samples are floats like them.
    """
    if getattr(unet, "config", {}).get(RECIPE_KEY) == "spectral":
        raise InputError(
            "this network was trained under the spectral recipe: sample it through its pipeline."
        )
    schedule, clip = schedule_of(scheduler), clip_of(scheduler)
    if sampler not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    if not 2 <= steps <= len(schedule.alpha_bar):
        raise InputError(f"steps should be from 2 to {len(schedule.alpha_bar)}, not {steps}.")
    spectrum, recipe = Spectrum.of_users(images), PREDICTING[prediction_of(scheduler)]
    operator = operator.fixed_at((images.shape[2], images.shape[3]), spectrum.power)
    pictures = images.dtype in (torch.uint8, np.uint8)
    clips = scheduler.config.get("clip_sample") or scheduler.config.get("thresholding")
    bounded = pictures or bool(clips and -1 <= images.min() <= images.max() <= 1)
    process = Process(operator, spectrum, schedule, recipe, bounded=bounded, clip=clip or Clip())
    white = torch.randn(n, *images.shape[1:], generator=generator, device=unet.device)
    was_training = unet.training
    try:
        unet.eval()
        samples = process.on(unet.device).reverse(
            lambda x, t: unet(x.to(unet.dtype), t).sample,
            white,
            process.timesteps(steps),
            sampler,
            generator,
        )
    finally:
        unet.train(was_training)
    if not samples.isfinite().all():
        raise Diverged("the U-Net's samples are not finite: its training has diverged.")
    return to_pixels(samples) if pictures else samples
