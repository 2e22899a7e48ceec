"""The `spectral` recipe: the best linear denoiser, and a network that corrects it.

With S the data's spectrum, N = σ²w² the noise's, and Y that of x − μ along the principal colour axes,
x̂_0 = μ + F⁻¹[S/(S+N)·Y + √(SN/(S+N))·F(net)]. The second factor is the linear denoiser's own error, so the
network's target has unit variance at every frequency and noise level.
"""

import torch
from torch import Tensor

from freqdiff.diffusion.recipes import Level, Predictor, Recipe
from freqdiff.noise.schedule import Schedule

LOG_SIGMA = -0.5, 1.3  # its mean and deviation in training
TIME_PER_LOG_SIGMA = 4


class Spectral(Recipe):
    pixelwise = False

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        linear, spread, answer = _parts(predict, clean + level.sigma * noise, level)
        target = (_waves(clean - level.data.mean, level) - linear) / spread
        return torch.fft.irfft2(answer - target, s=clean.shape[-2:])

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        linear, spread, answer = _parts(predict, x, level)
        return level.data.mean + _image(linear + spread * answer, level)

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        return log_normal_timesteps(schedule, *LOG_SIGMA).clamp(among[0], among[-1])


def log_normal_timesteps(schedule: Schedule, mean: float, deviation: float) -> Tensor:
    quantiles = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)
    return schedule.nearest(mean + deviation * quantiles)


def _parts(predict: Predictor, x: Tensor, level: Level) -> tuple[Tensor, Tensor, Tensor]:
    """The linear estimate, its error's deviation, and the network's answer, as Fourier coefficients."""
    signal, noise = level.data.power, (level.sigma * level.weights) ** 2
    waves, total = _waves(x - level.data.mean, level), signal + noise
    # Shown x itself, a network sees mostly low frequencies and noise. So each frequency is faded by how much
    # of it is signal, and half whitened.
    emphasis = (signal / total).sqrt() * total**-0.25
    emphasis = emphasis * (emphasis**2 * total).mean((1, 2, 3), keepdim=True).rsqrt()
    answer = predict(_image(emphasis * waves, level), TIME_PER_LOG_SIGMA * level.sigma.log().flatten())
    return signal / total * waves, (signal * noise / total).sqrt(), _waves(answer.to(x.dtype), level)


def _waves(images: Tensor, level: Level) -> Tensor:
    return torch.fft.rfft2(torch.einsum("ck,nchw->nkhw", level.data.axes, images))


def _image(waves: Tensor, level: Level) -> Tensor:
    along_axes = torch.fft.irfft2(waves, s=level.data.mean.shape[-2:])
    return torch.einsum("ck,nkhw->nchw", level.data.axes, along_axes)
