"""The `spectral` recipe: the best linear denoiser, plus a network that corrects it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freqdiff.diffusion.recipes import Level, Predictor, Recipe
from freqdiff.noise.schedule import Schedule


@dataclass(frozen=True)
class Spectral(Recipe):
    log_sigma_mean: float = -0.5
    log_sigma_spread: float = 1.3
    whitening: float = 0.0
    emphasis: float = 0.0
    time_scale: float = 1.0
    input_kind: str = "x"

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        linear, spread, output = self._parts(predict, clean + level.sigma * noise, level)
        error = _waves(output, level, False) - (_waves(clean, level) - linear) / spread
        if self.emphasis:
            weight = spread**self.emphasis
            error = error * weight / weight.square().mean((1, 2, 3), keepdim=True).sqrt()
        return torch.fft.irfft2(error, s=clean.shape[-2:])

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        linear, spread, output = self._parts(predict, x, level)
        return level.data.mean + _image(linear + spread * _waves(output, level, False), level)

    def timesteps(self, schedule: Schedule) -> Tensor:
        quantiles = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)
        return schedule.nearest(self.log_sigma_mean + self.log_sigma_spread * quantiles)

    def _parts(self, predict: Predictor, x: Tensor, level: Level) -> tuple[Tensor, Tensor, Tensor]:
        power, noise = level.data.power, (level.sigma * level.weights) ** 2
        waves, share = _waves(x, level), power / (power + noise)
        scale = (power + noise) ** (-self.whitening / 2)
        if self.input_kind == "wiener":
            scale = scale * share**0.5
        scale = scale * (scale**2 * (power + noise)).mean((1, 2, 3), keepdim=True).rsqrt()
        shown = _image(waves * scale, level)
        if self.input_kind == "raw":
            shown = x / (0.25 + level.sigma**2).sqrt()
        output = predict(shown, self.time_scale * level.sigma.log().flatten())
        return share * waves, (share * noise).sqrt(), output.to(x.dtype)


def _waves(x: Tensor, level: Level, centre: bool = True) -> Tensor:
    return torch.fft.rfft2(
        torch.einsum("ck,nchw->nkhw", level.data.axes, x - level.data.mean if centre else x)
    )


def _image(waves: Tensor, level: Level) -> Tensor:
    return torch.einsum(
        "ck,nkhw->nchw", level.data.axes, torch.fft.irfft2(waves, s=level.data.mean.shape[-2:])
    )
