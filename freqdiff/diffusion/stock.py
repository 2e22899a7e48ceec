"""Sampling as diffusers' unconditional pipelines do: from white noise, with the scheduler's own steps."""

import inspect
import math
from copy import deepcopy
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from freqdiff.diffusion.recipes import Predictor
from freqdiff.errors import InputError

STOCK = "stock"  # the value of `eval.sampler`


@dataclass(frozen=True)
class StockSampler:
    scheduler: Any  # A scheduler holds state as it steps, so only copies of this one are used.

    @property
    def scales(self) -> bool:
        """Whether the scheduler works on x_0 + σ·ε, so the start and the network's input need scaling."""
        return _start_scale(self.scheduler) != 1

    @property
    def pipeline(self) -> str:
        """Return the name of the diffusers pipeline that runs this scheduler as `sample` does."""
        # Whatever its name suggests, the first is diffusers' one unconditional pixel pipeline that scales.
        return "ConsistencyModelPipeline" if self.scales else "DDPMPipeline"

    def sample(
        self, predict: Predictor, white: Tensor, steps: int, generator: torch.Generator | None = None
    ) -> Tensor:
        scheduler, scales = self.set_for(steps), self.scales
        x = white * _start_scale(self.scheduler)
        # The scheduler gets its timesteps on the CPU, where it can look them up without waiting for a card.
        for t, on_device in zip(scheduler.timesteps, scheduler.timesteps.to(x.device), strict=True):
            seen = scheduler.scale_model_input(x, t) if scales else x
            answer = predict(seen, on_device.repeat(len(x))).to(x.dtype)
            # Adding 0 * answer turns an overflow into NaN, so that clipping cannot hide divergence.
            x = scheduler.step(answer, t, x, generator=generator).prev_sample + 0 * answer
        return x

    def set_for(self, steps: int) -> Any:
        """Return a copy of the scheduler that is ready to take this many steps."""
        (scheduler := deepcopy(self.scheduler)).set_timesteps(steps)
        return scheduler

    def check(self, steps: int) -> None:
        """Refuse a scheduler with which the pipeline would fail, or start from the wrong noise."""
        name = type(self.scheduler).__name__
        if "generator" not in inspect.signature(self.scheduler.step).parameters:
            raise InputError(
                f"no unconditional diffusers pipeline runs a {name}, whose step takes no generator: "
                "for eval.sampler=stock, name a _class_name such as DDIMScheduler in --scheduler."
            )
        try:
            drawn = self.sample(lambda x, t: 0 * x, torch.ones(1, 1, 2, 2), steps, torch.Generator())
        except Exception as error:  # diffusers validates little, so a bad value can raise anything.
            raise InputError(f"this {name} cannot take {steps} steps: {shorten(str(error), 250)}") from None
        if not drawn.isfinite().all():
            raise InputError(f"in {steps} steps, this {name} gives samples that are not finite.")
        if not math.isclose(_start_scale(self.set_for(steps)), _start_scale(self.scheduler), rel_tol=1e-3):
            raise InputError(
                f"{self.pipeline} would start this {name} with more noise than its first step expects: "
                "set timestep_spacing to trailing."
            )


def _start_scale(scheduler: Any) -> float:
    return float(getattr(scheduler, "init_noise_sigma", 1))
