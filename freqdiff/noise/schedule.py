"""How much noise each timestep holds."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from freqdiff.errors import InputError

# A cosine schedule ends at σ = 20,000. Steps up there are wasted, and multiply a network's error by σ.
HIGHEST_START = 160


@dataclass(frozen=True)
class Schedule:
    """x_t = √ᾱ_t · (x_0 + σ_t · ε), with σ_t² = (1 − ᾱ_t) / ᾱ_t."""

    alpha_bar: Tensor  # (T,)

    @classmethod
    def linear(cls) -> Self:
        """DDPM's: β from 1e-4 to 0.02 over T = 1000."""
        return cls(torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64, device="cpu"), 0))

    @property
    def sigma(self) -> Tensor:
        return (1 / self.alpha_bar - 1).sqrt()

    def between(self, lowest: float, highest: float) -> range:
        """The timesteps, at least two, from the last with σ ≤ `lowest` to the last with σ ≤ `highest`."""
        stop = max(2, int((self.sigma <= min(highest, HIGHEST_START)).sum()))
        return range(min(max(0, int((self.sigma <= lowest).sum()) - 1), stop - 2), stop)

    def timesteps(self, count: int, among: range) -> Tensor:
        """At most `count` distinct timesteps, falling, as evenly spaced in log σ as whole ones get.

        Even spacing in t leaves an error that depends on the operator, and could pick a search's winner.
        """
        log_sigma = self.sigma[among].log()
        count = min(count, len(log_sigma))
        targets = torch.linspace(log_sigma[0], log_sigma[-1], count, dtype=log_sigma.dtype)
        # Near t = 0 several targets round to one timestep: push those apart.
        rank = torch.arange(count)
        return ((self.nearest(targets) - rank).cummax(0).values.clamp(max=among.stop - count) + rank).flip(0)

    def nearest(self, log_sigmas: Tensor) -> Tensor:
        return (log_sigmas[:, None] - self.sigma.log()).abs().argmin(1)


def sigma_of_timestep(t: Tensor | int) -> Tensor:
    """σ under DDPM's schedule, at timesteps that a user gave."""
    t, sigma = torch.as_tensor(t, device="cpu"), _ddpm_sigma()
    if not ((t >= 0) & (t < len(sigma)) & (t % 1 == 0)).all():
        raise InputError("t should hold whole timesteps from 0 to 999. Under another schedule, give sigma=.")
    return sigma[t.long()]


@cache
def _ddpm_sigma() -> Tensor:
    return Schedule.linear().sigma
