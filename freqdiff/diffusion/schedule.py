"""How much noise each timestep holds."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    """x_t = √ᾱ_t · (x_0 + σ_t · ε), with σ_t² = (1 − ᾱ_t) / ᾱ_t."""

    alpha_bar: Tensor  # (T,)

    @classmethod
    def linear(cls) -> Self:
        """DDPM's: β from 1e-4 to 0.02 over T = 1000."""
        return cls(torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0))

    @property
    def sigma(self) -> Tensor:
        return (1 / self.alpha_bar - 1).sqrt()

    def timesteps(self, count: int) -> Tensor:
        """`count` distinct timesteps from T − 1 down to 0, as near evenly spaced in log σ as whole ones get.

        Even spacing in t leaves an error that depends on the operator, and could pick a search's winner.
        """
        log_sigma = self.sigma.log()
        targets = torch.linspace(log_sigma[0], log_sigma[-1], count, dtype=log_sigma.dtype)
        nearest = (targets[:, None] - log_sigma).abs().argmin(1)
        # Near t = 0 several targets round to one timestep: push those apart.
        rank = torch.arange(count)
        return ((nearest - rank).cummax(0).values.clamp(max=len(log_sigma) - count) + rank).flip(0)

    def worst_final_snr(self, power: Tensor, weights: Tensor) -> float:
        """The highest SNR left at T. Above 1 the start, not the model, draws that frequency."""
        return float((power / (self.sigma[-1] * weights) ** 2).max())
