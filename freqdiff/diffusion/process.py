"""One diffusion process: its noise, the right start, and the way back to images."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion import ddpm
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.diffusion.schedule import Schedule
from freqdiff.noise.grid import filtered, half_plane
from freqdiff.noise.operator import Operator


@dataclass(frozen=True)
class Process:
    """A forward process. Loss and sampler take the same one, so they cannot disagree about the noise."""

    operator: Operator
    spectrum: Spectrum
    schedule: Schedule = field(default_factory=Schedule.linear)

    def weights(self) -> Tensor:
        return self.operator.trainable_weights(*self.spectrum.mean.shape[-2:])

    def start(self, white: Tensor, sigma: float) -> Tensor:
        """Turn white noise into x ~ N(μ, S + σ²w²). Where w is small, x_T is far from pure noise."""
        variance = self.spectrum.power + (sigma * self.weights()) ** 2
        along_axes = filtered(white, half_plane(variance.sqrt()).to(white))
        colours = torch.einsum("ck,nkhw->nchw", self.spectrum.axes.to(white), along_axes)
        return self.spectrum.mean.to(white) + colours

    @torch.no_grad()
    def reverse(
        self,
        predict: ddpm.Predictor,
        white: Tensor,
        timesteps: Tensor,
        sampler: str,
        generator: torch.Generator | None = None,
        clamp: bool = True,
    ) -> Tensor:
        """Images on [−1, 1], one for each field of `white` noise."""
        sigmas = self.schedule.sigma[timesteps]
        levels = (sigmas.view(-1, 1, 1) * half_plane(self.weights())).to(white)
        t = timesteps.to(white.device)[:, None].expand(-1, len(white))
        size = white.shape[-2:]

        def denoise(waves: Tensor, i: int) -> Tensor:
            x = torch.fft.irfft2(waves, s=size)
            clean = ddpm.estimate_clean(predict, x, t[i].contiguous(), float(sigmas[i]))
            # An overflow must show as divergence, not hide behind the clamp.
            return torch.fft.rfft2(clean.clamp(-1, 1) + 0 * clean if clamp else clean)

        def noise() -> Tensor:
            return torch.fft.rfft2(torch.empty_like(white).normal_(generator=generator))

        start = torch.fft.rfft2(self.start(white, float(sigmas[0])))
        return torch.fft.irfft2(SAMPLERS[sampler](denoise, start, levels, noise), s=size)
