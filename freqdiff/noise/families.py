"""The built-in weighting families. To add one, write a class here and a file in `search_spaces/`."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Self

import torch
from torch import Tensor

from freqdiff.errors import InputError
from freqdiff.noise.grid import Carry, Table, band, cycles_per_pixel, radius
from freqdiff.noise.operator import Amplitudes, Operator, Size
from freqdiff.noise.pyramid import pyramid_power

KNOT_RADII = 0, 0.125, 0.25, 0.5, 1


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
        return _power_law(self.alpha, height, width)


@dataclass(frozen=True)
class ExpDecay(Operator):
    """Eq. 9: w = exp(−β‖f‖²), with f in cycles per pixel."""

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
    """Eq. 12: noise of amplitude γl in [a_l, b_l) plus γh in [a_h, b_h). γh defaults to 1 − γl."""

    family = "two_band"
    gamma_l: float
    gamma_h: float = None  # type: ignore[assignment]  # __post_init__ replaces None with a float.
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


@dataclass(frozen=True)
class DataMatched(Operator):
    """w = S^(k/2), for the data's spectrum S. k = 0 is white, and k = 1 gives all frequencies one SNR."""

    family = "data_matched"
    k: float

    def shape(self, height: int, width: int) -> Tensor:
        if self.table is None:
            raise InputError(
                f"{self} follows a data set's spectrum: load the one that a search saved, "
                "or call freqdiff.load_operator(..., images=...)."
            )
        return self.table.values ** (self.k / 2)

    def fixed_at(self, size: Size, power: Tensor | None = None) -> Self:
        if self.table or power is None:
            return self
        return replace(self, table=Table.of(power.double().mean(0), "the data's powers"))


@dataclass(frozen=True)
class Radial(Operator):
    """A smooth curve through amplitudes w0 to w4, at radii 0, 1/8, 1/4, 1/2 and 1."""

    family = "radial"
    w0: float = 1.0
    w1: float = 1.0
    w2: float = 1.0
    w3: float = 1.0
    w4: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.parameter_names()[: len(KNOT_RADII)]:
            self._require(getattr(self, name) > 0, name, "above 0")

    def shape(self, height: int, width: int) -> Tensor:
        # Unlike a cubic spline, PCHIP never overshoots its knots.
        from scipy.interpolate import PchipInterpolator

        knots = [math.log(knot) for knot in (self.w0, self.w1, self.w2, self.w3, self.w4)]
        return torch.from_numpy(PchipInterpolator(KNOT_RADII, knots)(radius(height, width).numpy())).exp()


@dataclass(frozen=True)
class TimeVarying(Operator):
    """A power law with exponent `alpha_low` for noise added below σ = `switch`, and `alpha_high` above."""

    family = "time_varying"
    alpha_high: float
    alpha_low: float
    switch: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.switch > 0, "switch", "above 0")

    def shape(self, height: int, width: int) -> Tensor:
        return _power_law(self.alpha_low, height, width)

    def amplitudes(self, height: int, width: int) -> Amplitudes:
        high = self._scaled(partial(_power_law, self.alpha_high), height, width)
        return replace(super().amplitudes(height, width), high=high, switch=self.switch)


@dataclass(frozen=True)
class Offset(Operator):
    """White noise plus `strength` times one draw for each channel, as `--noise_offset` adds it."""

    family = "offset"
    strength: float
    # A strength means what the flag means, at every image size.
    carry: Carry = field(default="formula", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.strength >= 0, "strength", "at least 0")

    def shape(self, height: int, width: int) -> Tensor:
        w = torch.ones_like(cycles_per_pixel(height, width))
        w[0, 0] = math.hypot(1, self.strength * math.sqrt(height * width))
        return w

    def amplitudes(self, height: int, width: int) -> Amplitudes:
        # The flag does not rescale the sum, whose variance is 1 + strength².
        return super().amplitudes(height, width).map(lambda w: w * math.hypot(1, self.strength))


@dataclass(frozen=True)
class Pyramid(Operator):
    """The mean spectrum of kohya's `--multires_noise_discount` and `--multires_noise_iterations`."""

    family = "pyramid"
    discount: float
    levels: float = 6.0
    carry: Carry = field(default="formula", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0 <= self.discount <= 1, "discount", "between 0 and 1")
        self._require(self.levels >= 1 and self.levels.is_integer(), "levels", "a whole number from 1 up")

    def shape(self, height: int, width: int) -> Tensor:
        return pyramid_power(self.discount, int(self.levels), height, width).sqrt()


def _power_law(alpha: float, height: int, width: int) -> Tensor:
    # Eq. 8 is 0 or ∞ at DC, so DC takes the lowest frequency's value and α sets only the slope.
    return cycles_per_pixel(height, width).clamp(min=1 / max(height, width)) ** alpha


FAMILIES: dict[str, type[Operator]] = {
    kind.family: kind for kind in Operator.__subclasses__() if kind.__module__ == __name__
}
