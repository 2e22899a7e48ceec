"""The noise schedule: the σ of each timestep, and the choice of timesteps for sampling."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from freqdiff.errors import InputError

# Sampling starts at or below this σ. A cosine schedule ends at σ = 20,000, where steps are wasted and
# the network's error is multiplied by σ.
HIGHEST_START = 160
LEAST_SIGNAL = 2**-24  # This floor on ᾱ keeps σ finite in a schedule that ends with no signal.


@dataclass(frozen=True)
class Schedule:
    """x_t = √ᾱ_t · (x_0 + σ_t · ε), with σ_t² = (1 − ᾱ_t) / ᾱ_t."""

    alpha_bar: Tensor  # (T,)

    @classmethod
    def linear(cls) -> Self:
        """Return DDPM's schedule, in which β rises linearly from 1e-4 to 0.02 over T = 1000 steps."""
        return cls(torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64, device="cpu"), 0))

    @classmethod
    def flow(cls, count: int = 1000, shift: float = 1.0) -> Self:
        """Return flow matching's schedule: σ = shift · t / (1 − t), at `count` even steps of t up to 1."""
        t = torch.arange(1, count + 1, dtype=torch.float64, device="cpu") / count
        return cls((1 / (1 + (shift * t / (1 - t)) ** 2)).clamp(min=LEAST_SIGNAL))

    @classmethod
    def edm(cls, lowest: float = 0.002, highest: float = 80.0) -> Self:
        """Return EDM's range of σ, as 1000 levels that are even in log σ."""
        sigma = torch.logspace(
            math.log10(lowest), math.log10(highest), 1000, dtype=torch.float64, device="cpu"
        )
        return cls(1 / (1 + sigma**2))

    @property
    def sigma(self) -> Tensor:
        return (1 / self.alpha_bar - 1).sqrt()

    def between(self, lowest: float, highest: float) -> range:
        """Return at least two timesteps, from the last with σ ≤ `lowest` to the last with σ ≤ `highest`."""
        stop = max(2, int((self.sigma <= min(highest, HIGHEST_START)).sum()))
        return range(min(max(0, int((self.sigma <= lowest).sum()) - 1), stop - 2), stop)

    def timesteps(self, count: int, among: range) -> Tensor:
        """Return at most `count` distinct timesteps, descending, as evenly spaced in log σ as possible.

        Even spacing in t leaves an error that depends on the operator, and could pick a search's winner.
        """
        log_sigma = self.sigma[among].log()
        count = min(count, len(log_sigma))
        targets = torch.linspace(log_sigma[0], log_sigma[-1], count, dtype=log_sigma.dtype)
        # Near t = 0 several targets round to the same timestep, so the duplicates are pushed apart.
        rank = torch.arange(count)
        return ((self.nearest(targets) - rank).cummax(0).values.clamp(max=among.stop - count) + rank).flip(0)

    def nearest(self, log_sigmas: Tensor) -> Tensor:
        own = self.sigma.log()
        return torch.bucketize(log_sigmas.to(own), (own[:-1] + own[1:]) / 2)


def sigma_of_timestep(t: Tensor | int) -> Tensor:
    """Return σ under DDPM's schedule, after checking that the user's timesteps are valid."""
    t, sigma = torch.as_tensor(t, device="cpu"), _ddpm_sigma()
    if not ((t >= 0) & (t < len(sigma)) & (t % 1 == 0)).all():
        raise InputError("t should hold whole timesteps from 0 to 999. Under another schedule, give sigma=.")
    return sigma[t.long()]


@cache
def _ddpm_sigma() -> Tensor:
    return Schedule.linear().sigma
