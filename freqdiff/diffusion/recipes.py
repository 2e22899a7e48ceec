"""Recipes: the network's input for x = x_0 + σ·ε, its training target, and how its output gives x̂_0."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.noise.schedule import Schedule

Predictor = Callable[[Tensor, Tensor], Tensor]  # a network, called with images and their times

LOG_SIGMA = -1.0, 1.0  # the mean and standard deviation of log σ in spectral training
TIME_PER_LOG_SIGMA = 4
EDM_LOG_SIGMA = -1.2, 1.2  # P_mean and P_std
# This many quantiles reach the rare, high noise levels at which a sampler starts.
QUANTILES = 100_000


@dataclass(frozen=True)
class Level:
    """The noise level of each image in a batch, with the spectrum of the data."""

    t: Tensor  # (N,)
    sigma: Tensor  # (N, 1, 1, 1)
    weights: Tensor  # half-plane w at that σ
    data: Spectrum  # with half-plane power


@dataclass(frozen=True)
class Recipe(ABC):
    """A way to train and read a network. To add one, subclass this and list it in `RECIPES`."""

    prediction: str = "epsilon"  # the scheduler's prediction_type, which only a stock recipe follows

    # A stock network has the inputs and the target that diffusers' `scheduler` class expects. Any other
    # network starts with zero output, takes no pretrained weights, and has no stock sampler.
    stock: ClassVar[bool] = False
    scheduler: ClassVar[str] = "DDPMScheduler"  # the class of a `--scheduler` config that names none
    continuous: ClassVar[bool] = True  # whether the network's time is a real number, and not a timestep
    suggested_match: ClassVar[float] = 0.15  # the k of w = S^(k/2) that a search tries first

    @abstractmethod
    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        """Return the network's error, as a positive multiple of x_0 − x̂_0 in each image."""

    @abstractmethod
    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        """Return x̂_0, the estimate of the clean images behind `x`."""

    def weighted(self, error: Tensor, level: Level) -> Tensor:
        """Return the residual whose mean square is the training loss."""
        return error

    def schedule(self) -> Schedule:
        """Return the noise schedule to use when the user gives none."""
        return Schedule.linear()

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        """Return the timesteps in `among` that training draws from uniformly. Repeats add weight."""
        return torch.arange(among.start, among.stop)


class DDPM(Recipe):
    """Eq. 3: predict the shaped ε. Or predict v = √ᾱ·ε − √(1 − ᾱ)·x_0 (Salimans and Ho, 2022)."""

    stock = True
    continuous = False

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


@dataclass(frozen=True)
class Flow(Recipe):
    """Rectified flow (Liu et al., 2022): predict the velocity ε − x_0 at x_t = (1 − t)·x_0 + t·ε."""

    last_timestep: int = 1000  # the network's time at t = 1, which diffusers calls num_train_timesteps

    stock = True
    scheduler = "FlowMatchEulerDiscreteScheduler"

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        return self._velocity(predict, clean + level.sigma * noise, level) - (noise - clean)

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        return (x - level.sigma * self._velocity(predict, x, level)) / (1 + level.sigma)

    def schedule(self) -> Schedule:
        return Schedule.flow(self.last_timestep)

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        """Draw t, before any shift, from the logit-normal distribution of Esser et al. (2024)."""
        t = _normal_quantiles().sigmoid()
        return (t * len(schedule.alpha_bar)).long().clamp(among[0], among[-1])

    def _velocity(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        t = level.sigma / (1 + level.sigma)
        return predict(x / (1 + level.sigma), self.last_timestep * t.flatten()).to(x.dtype)


@dataclass(frozen=True)
class EDM(Recipe):
    """Karras et al. (2022), Table 1: x̂_0 = c_skip·x + c_out·net(c_in·x, ln(σ)/4), with weight 1/c_out²."""

    sigma_data: float = 0.5

    stock = True
    scheduler = "EDMEulerScheduler"

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        skip, c_out, answer = self._parts(predict, clean + level.sigma * noise, level)
        return (clean - skip) / c_out - answer

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        skip, c_out, answer = self._parts(predict, x, level)
        return skip + c_out * answer

    def schedule(self) -> Schedule:
        return Schedule.edm()

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        return _log_normal_timesteps(schedule, among, *EDM_LOG_SIGMA)

    def _parts(self, predict: Predictor, x: Tensor, level: Level) -> tuple[Tensor, Tensor, Tensor]:
        """Return c_skip·x, c_out and the network's output, whose sign diffusers flips for v prediction."""
        c_in = (level.sigma**2 + self.sigma_data**2).rsqrt()
        answer = predict(c_in * x, level.sigma.log().flatten() / 4).to(x.dtype)
        return (
            (self.sigma_data * c_in) ** 2 * x,
            level.sigma * self.sigma_data * c_in,
            answer if self.prediction == "epsilon" else -answer,
        )


class Spectral(Recipe):
    """The best linear denoiser, and a network that corrects it.

    With S the data's spectrum, N = σ²w² the noise's, and Y that of x − μ along the principal colour axes,
    x̂_0 = μ + F⁻¹[S/(S+N)·Y + √(SN/(S+N))·F(net)]. The second factor is the linear denoiser's own error, so
    the network's target has unit variance at every frequency and noise level.
    """

    suggested_match = 0.5  # Data-matched noise helps only under a recipe that accounts for it.

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        return clean - self.estimate(predict, clean + level.sigma * noise, level)

    def weighted(self, error: Tensor, level: Level) -> Tensor:
        # Whitening the error fully would spend a small network on faint frequencies, so this goes halfway.
        spread = _linear_error(level)
        overall = spread.square().mean((1, 2, 3), keepdim=True).sqrt()
        return torch.fft.irfft2(_coefficients(error, level) * (spread * overall).rsqrt(), s=error.shape[-2:])

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        signal, coefficients = level.data.power, _coefficients(x - level.data.mean, level)
        total = signal + (level.sigma * level.weights) ** 2
        # Raw x is dominated by low frequencies and noise. So the network's input is half whitened, and each
        # frequency is scaled by the square root of its share of signal.
        emphasis = (signal / total).sqrt() * total**-0.25
        emphasis = emphasis * (emphasis**2 * total).mean((1, 2, 3), keepdim=True).rsqrt()
        time = TIME_PER_LOG_SIGMA * level.sigma.log().flatten()
        answer = predict(_image(emphasis * coefficients, level), time).to(x.dtype)
        correction = _linear_error(level) * _coefficients(answer, level)
        return level.data.mean + _image(signal / total * coefficients + correction, level)

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        return _log_normal_timesteps(schedule, among, *LOG_SIGMA)


RECIPES: dict[str, type[Recipe]] = {"ddpm": DDPM, "edm": EDM, "flow": Flow, "spectral": Spectral}


def _predict_from_x_t(predict: Predictor, x: Tensor, level: Level) -> Tensor:
    """Run the network on Eq. 4's x_t = √ᾱ·x, the input that DDPM networks expect."""
    return predict(x * _root_alpha_bar(level), level.t).to(x.dtype)


def _root_alpha_bar(level: Level) -> Tensor:
    return (1 + level.sigma**2).rsqrt()


def _normal_quantiles() -> Tensor:
    return torch.special.ndtri((torch.arange(QUANTILES) + 0.5) / QUANTILES)


def _log_normal_timesteps(schedule: Schedule, among: range, mean: float, deviation: float) -> Tensor:
    return schedule.nearest(mean + deviation * _normal_quantiles()).clamp(among[0], among[-1])


def _linear_error(level: Level) -> Tensor:
    """Return the deviation of the best linear denoiser's error at each frequency."""
    signal, noise = level.data.power, (level.sigma * level.weights) ** 2
    return (signal * noise / (signal + noise)).sqrt()


def _coefficients(images: Tensor, level: Level) -> Tensor:
    return torch.fft.rfft2(torch.einsum("ck,nchw->nkhw", level.data.axes, images))


def _image(coefficients: Tensor, level: Level) -> Tensor:
    return level.data.in_channels(torch.fft.irfft2(coefficients, s=level.data.mean.shape[-2:]))
