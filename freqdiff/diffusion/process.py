"""One diffusion process: its noise, its loss, the right start, and the way back to images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from freqdiff.data.bands import Band
from freqdiff.data.spectrum import Spectrum
from freqdiff.data.treatment import kept_frequencies
from freqdiff.diffusion.recipes import Epsilon, Level, Predictor, Recipe
from freqdiff.diffusion.refill import into_range
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.noise.amplitudes import Amplitudes
from freqdiff.noise.grid import filtered, half_plane
from freqdiff.noise.operator import Operator
from freqdiff.noise.schedule import HIGHEST_START, Schedule

DROWNED_SNR = 0.25


@dataclass(frozen=True)
class Process:
    """A forward process. Loss and sampler take the same one, so they cannot disagree about the noise."""

    operator: Operator
    spectrum: Spectrum
    schedule: Schedule = field(default_factory=Schedule.linear)
    recipe: Recipe = field(default_factory=Epsilon)
    omitted: Sequence[Band] = ()
    bounded: bool = True  # whether the images lie in [−1, 1], once any omitted band is back
    pictures: bool = True

    def kept(self) -> Tensor | None:
        return kept_frequencies(self.omitted, *self.spectrum.mean.shape[-2:])

    def amplitudes(self) -> Amplitudes:
        height, width = self.spectrum.mean.shape[-2:]
        return self.operator.trainable(height, width, self.kept())

    def worst_final_snr(self) -> float:
        """The highest SNR left at T. Above 1 the start, not the model, draws that frequency."""
        sigma = self.schedule.sigma[-1]
        return float((self.spectrum.power / (sigma * self.amplitudes().at(sigma)) ** 2).max())

    def timesteps(self, count: int) -> Tensor:
        """Those that a sampler visits.

        An error in ε reaches x̂_0 multiplied by σ, and values have no range to hold it. So they start no
        higher than they must: where noise so drowns every frequency that the Gaussian start is right.
        """
        if self.pictures:
            return self.schedule.timesteps(count)
        weakest = torch.stack(self.amplitudes().ends).amin(0)
        drowned = float((self.spectrum.power / weakest**2 / DROWNED_SNR).max().sqrt())
        return self.schedule.timesteps(count, min(drowned, HIGHEST_START))

    def on(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Diffusion":
        return Diffusion(self, torch.device(device), dtype)


class Diffusion:
    """A process with its tables on one device. Nothing here reads a value back from it."""

    def __init__(self, process: Process, device: torch.device, dtype: torch.dtype) -> None:
        def resident(values: Tensor) -> Tensor:
            return values.to(device, dtype).contiguous()

        spectrum, kept = process.spectrum, process.kept()
        self.recipe, self.bounded = process.recipe, process.bounded
        self.data = Spectrum(*map(resident, (spectrum.mean, spectrum.axes, half_plane(spectrum.power))))
        self.sigma = resident(process.schedule.sigma)
        self.amplitudes = process.amplitudes().map(lambda w: resident(half_plane(w)))
        self.kept = None if kept is None else resident(half_plane(kept))

    def level(self, t: Tensor) -> Level:
        sigma = self.sigma[t].view(-1, 1, 1, 1)
        return Level(t, sigma, self.amplitudes.at(sigma), self.data)

    def loss(self, predict: Predictor, clean: Tensor, white: Tensor, t: Tensor) -> Tensor:
        """`clean` has no omitted band, and what the network answers in one is not counted."""
        level = self.level(t)
        error = self.recipe.error(predict, clean, filtered(white, self._only_kept(level.weights)), level)
        return (error if self.kept is None else filtered(error, self.kept)).square().mean()

    def start(self, white: Tensor, t: Tensor) -> Tensor:
        """Turn white noise into x ~ N(μ, S + σ²w²). Where w is small, x_T is far from pure noise."""
        level = self.level(t)
        along_axes = filtered(white, (self.data.power + (level.sigma * level.weights) ** 2).sqrt())
        return self.data.mean + torch.einsum("ck,nkhw->nchw", self.data.axes, along_axes)

    @torch.no_grad()
    def reverse(
        self,
        predict: Predictor,
        white: Tensor,
        timesteps: Tensor,
        sampler: str,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """One image for each field of `white` noise, without any omitted band."""
        timesteps, size = timesteps.to(white.device), white.shape[-2:]
        whole: Tensor | None = None

        def waves(images: Tensor) -> Tensor:
            return self._only_kept(torch.fft.rfft2(images))

        def denoise(x: Tensor, i: int) -> Tensor:
            nonlocal whole
            level = self.level(timesteps[i].repeat(len(white)))
            clean = self.recipe.estimate(predict, torch.fft.irfft2(x, s=size), level)
            if not self.bounded:
                return waves(clean)
            # An image without a band is out of range: it is the whole image that is clamped.
            whole = clean.clamp(-1, 1) if self.kept is None else into_range(clean, self.kept, whole)
            return waves(whole + 0 * clean)  # an overflow must show as divergence, not hide behind the clamp

        def noise() -> Tensor:
            return waves(torch.empty_like(white).normal_(generator=generator))

        steps = self.level(timesteps)
        start = waves(self.start(white, timesteps[:1]))
        return torch.fft.irfft2(SAMPLERS[sampler](denoise, start, steps.sigma * steps.weights, noise), s=size)

    def _only_kept(self, values: Tensor) -> Tensor:
        return values if self.kept is None else values * self.kept
