"""An operator's weights at one image size, for every noise level."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Amplitudes:
    """w(f, σ): `low` throughout, unless noise that is added above σ = `switch` is shaped by `high`."""

    low: Tensor
    high: Tensor | None = None
    switch: float = 1.0

    @property
    def ends(self) -> list[Tensor]:
        return [self.low] if self.high is None else [self.low, self.high]

    def at(self, sigma: Tensor) -> Tensor:
        """The amplitudes of all the noise that an image holds at `sigma`, which broadcasts against (H, W).

        Each increment dσ² is low² with weight 1 / (1 + r), r = σ² / switch², and high² with the rest.
        All increments are positive, so every frequency's SNR falls. This is their integral over σ².
        """
        if self.high is None:
            return self.low
        r = ((sigma.to(self.low) / self.switch) ** 2).clamp(min=1e-30)
        return torch.lerp(self.high.square(), self.low.square(), r.log1p() / r).sqrt()

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, low=change(self.low), high=None if self.high is None else change(self.high))
