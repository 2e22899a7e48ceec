"""The weighting families. A new one is a class here and a file in `search_spaces/`."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from freqdiff.noise.grid import band, cycles_per_pixel
from freqdiff.noise.operator import Operator


@dataclass(frozen=True)
class White(Operator):
    """w = 1: ordinary DDPM noise."""

    family = "white"

    def shape(self, height: int, width: int) -> Tensor:
        return torch.ones_like(cycles_per_pixel(height, width))


@dataclass(frozen=True)
class PowerLaw(Operator):
    """Eq. 8: w = ‖f‖^α. Negative α favours low frequencies."""

    family = "power_law"
    alpha: float

    def shape(self, height: int, width: int) -> Tensor:
        # Eq. 8 is 0 or ∞ at DC. DC takes the lowest frequency's value, so that α is a slope and nothing else.
        return cycles_per_pixel(height, width).clamp(min=1 / max(height, width)) ** self.alpha


@dataclass(frozen=True)
class ExpDecay(Operator):
    """Eq. 9: w = exp(−β‖f‖²), with f in cycles a pixel."""

    family = "exp_decay"
    beta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.beta >= 0, "beta", "at least 0")

    def shape(self, height: int, width: int) -> Tensor:
        return torch.exp(-self.beta * cycles_per_pixel(height, width) ** 2)


@dataclass(frozen=True)
class BandPass(Operator):
    """Eq. 11: w = 1 for radii in [a, b), and 0 elsewhere."""

    family = "band_pass"
    a: float
    b: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_band("a", "b")

    def shape(self, height: int, width: int) -> Tensor:
        return band(self.a, self.b, height, width)


@dataclass(frozen=True)
class TwoBand(Operator):
    """Eq. 12: γl of noise in [a_l, b_l) plus γh of noise in [a_h, b_h). γh defaults to 1 − γl."""

    family = "two_band"
    gamma_l: float
    gamma_h: float = None  # type: ignore[assignment]  # a float once built
    a_l: float = 0.0
    b_l: float = 0.5
    a_h: float = 0.5
    b_h: float = 1.0

    def __post_init__(self) -> None:
        if self.gamma_h is None:
            in_range = isinstance(self.gamma_l, Real) and 0 <= self.gamma_l <= 1
            self._require(in_range, "gamma_l", "between 0 and 1 unless gamma_h is given")
            object.__setattr__(self, "gamma_h", self._derived_defaults()["gamma_h"])
        super().__post_init__()
        self._require(self.gamma_l >= 0, "gamma_l", "at least 0")
        self._require(self.gamma_h >= 0, "gamma_h", "at least 0")
        self._require_band("a_l", "b_l")
        self._require_band("a_h", "b_h")

    def shape(self, height: int, width: int) -> Tensor:
        # Eq. 12 adds two independent draws, so variances add, and γl = γh is exactly white.
        low, high = band(self.a_l, self.b_l, height, width), band(self.a_h, self.b_h, height, width)
        return (self.gamma_l**2 * low + self.gamma_h**2 * high).sqrt()

    def _derived_defaults(self) -> dict[str, float]:
        return {"gamma_h": round(1 - self.gamma_l, 12)}


FAMILIES: dict[str, type[Operator]] = {cls.family: cls for cls in Operator.__subclasses__()}
