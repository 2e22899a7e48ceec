"""Sampling from a user's own diffusers U-Net with the noise that it was trained on."""

from typing import Any

import torch
from torch import Tensor

from freqdiff.data.spectrum import IMAGES_MEASURED, Spectrum, to_pixels
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.diffusion.schedule import Schedule
from freqdiff.errors import FreqdiffError, InputError, unknown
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
    """`n` uint8 images from a `UNet2DModel` that learnt to predict `operator`'s noise on [−1, 1].

    A diffusers pipeline would start from white noise and add more of it. `scheduler` is the one used in
    training, and `images` are the uint8 training images, whose mean and spectrum give the right start.
    """
    schedule = Schedule(scheduler.alphas_cumprod.cpu().double())
    if scheduler.config.prediction_type != "epsilon" or not schedule.sigma.isfinite().all():
        raise InputError("sample_unet needs a scheduler that predicts epsilon and keeps some signal at T.")
    if sampler not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    if not 2 <= steps <= len(schedule.alpha_bar):
        raise InputError(f"steps should be from 2 to {len(schedule.alpha_bar)}, not {steps}.")
    if images.ndim != 4 or torch.asarray(images[:1], copy=True).dtype != torch.uint8:
        raise InputError(f"images should be uint8 (N, C, H, W), not {images.dtype} {tuple(images.shape)}.")
    spread = images[:: -(-len(images) // IMAGES_MEASURED)]  # users' images may be sorted by class
    process = Process(operator, Spectrum.measure(spread), schedule)
    white = torch.randn(n, *images.shape[1:], generator=generator, device=unet.device)
    was_training = unet.training
    try:
        unet.eval()
        samples = process.reverse(
            lambda x, t: unet(x.to(unet.dtype), t).sample,
            white,
            schedule.timesteps(steps),
            sampler,
            generator,
        )
    finally:
        unet.train(was_training)
    if not samples.isfinite().all():
        raise FreqdiffError("the U-Net's samples are not finite: its training has diverged.")
    return to_pixels(samples)
