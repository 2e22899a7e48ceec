"""Recipes: what a network is shown of x = x_0 + σ·ε, what it must answer, and how that gives x̂_0."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.noise.schedule import Schedule

Predictor = Callable[[Tensor, Tensor], Tensor]  # a network, of an image and its time


@dataclass(frozen=True)
class Level:
    """How much noise each image of a batch holds, and the data that it is added to."""

    t: Tensor  # (N,)
    sigma: Tensor  # (N, 1, 1, 1)
    weights: Tensor  # half-plane w at that σ
    data: Spectrum  # with half-plane power


class Recipe(ABC):
    pixelwise = True  # whether `error` is a positive multiple of x_0 − x̂_0

    @abstractmethod
    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        """What training squares."""

    @abstractmethod
    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        """x̂_0."""

    def timesteps(self, schedule: Schedule, among: range) -> Tensor:
        """Training picks evenly from these, which lie in `among`."""
        return torch.arange(among.start, among.stop)


class Epsilon(Recipe):
    """The `ddpm` recipe, Eq. 3: predict the shaped ε."""

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        return _ask(predict, clean + level.sigma * noise, level) - noise

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        return x - level.sigma * _ask(predict, x, level)


class Velocity(Recipe):
    """The `ddpm` recipe predicting v = √ᾱ·ε − √(1 − ᾱ)·x_0 (Salimans and Ho, 2022)."""

    def error(self, predict: Predictor, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        velocity = _root_alpha_bar(level) * (noise - level.sigma * clean)
        return _ask(predict, clean + level.sigma * noise, level) - velocity

    def estimate(self, predict: Predictor, x: Tensor, level: Level) -> Tensor:
        scale = _root_alpha_bar(level)
        return scale * (scale * x - level.sigma * _ask(predict, x, level))


def _ask(predict: Predictor, x: Tensor, level: Level) -> Tensor:
    """DDPM's networks see Eq. 4's x_t = √ᾱ·x."""
    return predict(x * _root_alpha_bar(level), level.t).to(x.dtype)


def _root_alpha_bar(level: Level) -> Tensor:
    return (1 + level.sigma**2).rsqrt()


PREDICTING: dict[str, Recipe] = {"epsilon": Epsilon(), "v_prediction": Velocity()}  # by diffusers' names
