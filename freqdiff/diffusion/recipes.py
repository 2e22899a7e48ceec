"""Recipes: what a network is shown of x = x_0 + σ·ε, what it must answer, and how that gives x̂_0."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.noise.schedule import Schedule

Predictor = Callable[[Tensor, Tensor], Tensor]  # a network, of an image and its time

LOG_SIGMA = -0.5, 1.3  # its mean and deviation in training
TIME_PER_LOG_SIGMA = 4


@dataclass(frozen=True)
class Level:
    """How much noise each image of a batch holds, and the data that it is added to."""

    t: Tensor  # (N,)
    sigma: Tensor  # (N, 1, 1, 1)
    weights: Tensor  # half-plane w at that σ
    data: Spectrum  # with half-plane power


@dataclass(frozen=True)
class Recipe(ABC):
    """A new recipe is a subclass of this, and its entry in `RECIPES`."""

    prediction: str = "epsilon"  # the scheduler's prediction_type, which only a stock recipe follows

    # A stock network takes t and predicts ε or v, as diffusers' schedulers expect. Any other starts with a
    # zero output, takes no trained weights, and is marked in an export so that no stock sampler accepts it.
    stock: ClassVar[bool] = False
    pixelwise: ClassVar[bool] = True  # whether `error` is a positive multiple of x_0 − x̂_0
    suggested_match: ClassVar[float] = 0.15  # the k of w = S^(k/2) that a search tries first

    @abstractmethod
    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        """What training squares."""

    @abstractmethod
    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        """x̂_0."""

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        """Training picks evenly from these, which lie in `among`."""
        return torch.arange(among.start, among.stop)


class DDPM(Recipe):
    """Eq. 3: predict the shaped ε. Or predict v = √ᾱ·ε − √(1 − ᾱ)·x_0 (Salimans and Ho, 2022)."""

    stock = True

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        target = (
            noise if self.prediction == "epsilon" else _root_alpha_bar(level) * (noise - level.sigma * clean)
        )
        return _predict_from_x_t(predict, clean + level.sigma * noise, level) - target

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        scale, answer = _root_alpha_bar(level), _predict_from_x_t(predict, x, level)
        if self.prediction == "epsilon":
            return x - level.sigma * answer
        return scale * (scale * x - level.sigma * answer)


class Spectral(Recipe):
    """The best linear denoiser, and a network that corrects it.

    With S the data's spectrum, N = σ²w² the noise's, and Y that of x − μ along the principal colour axes,
    x̂_0 = μ + F⁻¹[S/(S+N)·Y + √(SN/(S+N))·F(net)]. The second factor is the linear denoiser's own error, so
    the network's target has unit variance at every frequency and noise level.
    """

    pixelwise = False
    suggested_match = 0.5  # noise that follows the data pays only if the recipe expects it

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        linear, spread, answer = _parts(predict, clean + level.sigma * noise, level)
        target = (_coefficients(clean - level.data.mean, level) - linear) / spread
        return torch.fft.irfft2(answer - target, s=clean.shape[-2:])

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        linear, spread, answer = _parts(predict, x, level)
        return level.data.mean + _image(linear + spread * answer, level)

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        return log_normal_timesteps(schedule, *LOG_SIGMA).clamp(among[0], among[-1])


RECIPES: dict[str, type[Recipe]] = {"ddpm": DDPM, "spectral": Spectral}


def _predict_from_x_t(predict: Predictor, x: Tensor, level: Level) -> Tensor:
    """DDPM's networks see Eq. 4's x_t = √ᾱ·x."""
    return predict(x * _root_alpha_bar(level), level.t).to(x.dtype)


def _root_alpha_bar(level: Level) -> Tensor:
    return (1 + level.sigma**2).rsqrt()


def log_normal_timesteps(schedule: Schedule, mean: float, deviation: float) -> Tensor:
    quantiles = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)
    return schedule.nearest(mean + deviation * quantiles)


def _parts(predict: Predictor, x: Tensor, level: Level) -> tuple[Tensor, Tensor, Tensor]:
    """The linear estimate, its error's deviation, and the network's answer, as Fourier coefficients."""
    signal, noise = level.data.power, (level.sigma * level.weights) ** 2
    coefficients, total = _coefficients(x - level.data.mean, level), signal + noise
    # Shown x itself, a network sees mostly low frequencies and noise. So each frequency is faded by how much
    # of it is signal, and half whitened.
    emphasis = (signal / total).sqrt() * total**-0.25
    emphasis = emphasis * (emphasis**2 * total).mean((1, 2, 3), keepdim=True).rsqrt()
    answer = predict(_image(emphasis * coefficients, level), TIME_PER_LOG_SIGMA * level.sigma.log().flatten())
    return (
        signal / total * coefficients,
        (signal * noise / total).sqrt(),
        _coefficients(answer.to(x.dtype), level),
    )


def _coefficients(images: Tensor, level: Level) -> Tensor:
    return torch.fft.rfft2(torch.einsum("ck,nchw->nkhw", level.data.axes, images))


def _image(coefficients: Tensor, level: Level) -> Tensor:
    return level.data.in_channels(torch.fft.irfft2(coefficients, s=level.data.mean.shape[-2:]))
