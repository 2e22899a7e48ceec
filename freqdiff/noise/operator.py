"""What every weighting family shares: scaling, checks, drawing noise and the text form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import lru_cache
from numbers import Real
from typing import Any, ClassVar, Self, get_args

import torch
from torch import Tensor

from freqdiff.errors import InputError, unknown
from freqdiff.noise.grid import Carry, Table, carried, filtered, half_plane
from freqdiff.noise.schedule import sigma_of_timestep

Size = tuple[int, int]

# A weight below this share of the RMS is lost in float32 rounding, so it counts as zero.
SMALLEST_TRAINABLE_WEIGHT = 1e-6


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
        """Return the amplitudes of the total noise in an image at `sigma`, which broadcasts with (H, W).

        Each variance increment dσ² mixes low², with weight 1 / (1 + r) for r = σ² / switch², and high².
        All increments are positive, so every frequency's SNR falls. The result is their RMS up to σ².
        """
        if self.high is None:
            return self.low
        r = ((sigma.to(self.low) / self.switch) ** 2).clamp(min=1e-30)
        return torch.lerp(self.high.square(), self.low.square(), r.log1p() / r).sqrt()

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, low=change(self.low), high=None if self.high is None else change(self.high))


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """A weighting w(f) that turns white noise z into irfft2(w · rfft2(z)).

    `floor` lifts the family's shape to that share of its RMS, and `dc_gain` then multiplies f = 0.
    The result is scaled to mean square 1, except by `Offset`, so that only `gain` moves the noise schedule.

    `size` is the image size of the search, and `carry` says how the weights transfer to other sizes.
    `recipe` and `scheduler` record how the operator was searched or trained, and commands default to them.
    None of these four changes the weights at `size`, so `==` and `str` ignore them.
    """

    family: ClassVar[str]

    dc_gain: float = 1.0
    gain: float = 1.0
    floor: float = 0.0
    size: Size | None = field(default=None, compare=False, repr=False)
    carry: Carry = field(default="pixel", compare=False, repr=False)
    recipe: str | None = field(default=None, compare=False, repr=False)
    scheduler: str | None = field(default=None, compare=False, repr=False)  # a diffusers config, as JSON
    table: Table | None = field(default=None, repr=False)  # per-frequency values that no formula gives

    def __post_init__(self) -> None:
        for name in self.parameter_names():
            value = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
            self._require(is_number, name, "a finite number")
            object.__setattr__(self, name, float(value) + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
        self._require(self.dc_gain >= 0, "dc_gain", "at least 0")
        self._require(self.gain > 0, "gain", "above 0")
        self._require(0 <= self.floor <= 1, "floor", "between 0 and 1")
        if self.carry not in get_args(Carry):
            raise unknown("carry", self.carry, get_args(Carry))
        if self.table:
            self._require(self.carry != "formula", "carry", "pixel or image, since it holds only a table")
            object.__setattr__(self, "size", self.table.size)
        sides = self.size or (1, 1)
        is_size = isinstance(sides, tuple) and [type(n) is int and 0 < n <= 4096 for n in sides] == [True] * 2
        self._require(is_size, "size", "a height and a width from 1 to 4096")

    @abstractmethod
    def shape(self, height: int, width: int) -> Tensor:
        """Return the family's (H, W) amplitudes, at any scale and before `floor` and the gains apply."""

    def amplitudes(self, height: int, width: int) -> Amplitudes:
        return Amplitudes(self._scaled(self.shape, height, width))

    def weights(self, height: int, width: int, t: int = 999) -> Tensor:
        """Return (H, W) float64 amplitudes at timestep `t`, in fft2 order and with the gains applied."""
        return self.amplitudes(height, width).at(sigma_of_timestep(t))

    def trainable(self, height: int, width: int, kept: Tensor | None = None) -> Amplitudes:
        """Return `amplitudes`, refusing zeros at `kept` frequencies, which a model could never learn."""
        _require_own_weights(self)
        amplitudes = self.amplitudes(height, width)
        if kept is not None:
            amplitudes = amplitudes.map(lambda w: w.where(kept, self.gain))
        if silent := max(int((w < SMALLEST_TRAINABLE_WEIGHT * self.gain).sum()) for w in amplitudes.ends):
            remedy = "set dc_gain above 0" if self.dc_gain == 0 else "add floor=0.05"
            raise InputError(
                f"{self} puts no noise on {silent} of the {height * width} frequencies at {height}×{width}, "
                f"so a model cannot learn them: {remedy}."
            )
        return amplitudes

    def noise_like(
        self,
        x: Tensor,
        *,
        generator: torch.Generator | None = None,
        t: Tensor | int | None = None,
        sigma: Tensor | float | None = None,
    ) -> Tensor:
        """Draw shaped noise for (..., H, W) `x`, as a drop-in replacement for `torch.randn_like`.

        Noise that varies with time needs DDPM's timestep `t`, or `sigma` = √((1 − ᾱ) / ᾱ) under any other
        schedule: one value, or one for each image. Other noise ignores both.
        """
        if x.ndim < 2 or not x.is_floating_point():
            raise InputError(f"noise_like needs floating (..., H, W) images, not {x.dtype} {tuple(x.shape)}.")
        # FFTs do not support bf16, and support fp16 only at some sizes.
        dtype = torch.promote_types(x.dtype, torch.float32)
        device = x.device if generator is None else generator.device
        noise = torch.randn(x.shape, generator=generator, dtype=dtype, device=device).to(x.device)
        amplitudes = _resident(self, (self.size, self.carry), x.shape[-2:], dtype, x.device)
        if amplitudes is not None and x.numel():
            fixed = amplitudes.high is None
            noise = filtered(noise, amplitudes.low if fixed else amplitudes.at(self._levels(x, t, sigma)))
        return noise.to(x.dtype)

    def fixed_at(self, size: Size, power: Tensor | None = None) -> Self:
        """Bind the operator to images of `size` with (C, H, W) spectrum `power`, unless already bound."""
        return self if self.size else replace(self, size=size)

    @property
    def name(self) -> str:
        """The name that `--family` takes for this operator."""
        return self.family

    @property
    def is_white(self) -> bool:
        """Whether this is plain white noise under any name, as `power_law:alpha=0` is."""
        with suppress(InputError):  # A band may hold no frequency at this size.
            return _is_flat(self.amplitudes(*(self.size or (64, 64))))
        return False

    @property
    def parameters(self) -> dict[str, float]:
        """All numeric parameters by name, with the family's own before the shared ones."""
        return {name: getattr(self, name) for name in self.parameter_names()}

    @classmethod
    def parameter_names(cls) -> list[str]:
        return [f.name for f in sorted(cls._numbers(), key=lambda f: bool(f.kw_only))]

    @classmethod
    def required_parameters(cls) -> list[str]:
        return [f.name for f in cls._numbers() if f.default is MISSING]

    def text_at(self, size: Size | None) -> str:
        """Return the shortest text that `--operator` reads back as this operator, on images of `size`."""
        defaults = {f.name: f.default for f in self._numbers()} | self._derived_defaults()
        shown = {k: repr(v).removesuffix(".0") for k, v in self.parameters.items() if v != defaults.get(k)}
        if self.size and size and self.size != size and self.carry != "formula":
            shown |= {"size": "{}x{}".format(*self.size), "carry": self.carry}
        values = ",".join(f"{name}={value}" for name, value in shown.items())
        return f"{self.name}:{values}" if values else self.name

    def __str__(self) -> str:
        return self.text_at(None)

    @classmethod
    def _numbers(cls) -> list[Field[Any]]:
        return [f for f in fields(cls) if f.type is float]

    def _scaled(self, shape: Callable[[int, int], Tensor], height: int, width: int) -> Tensor:
        if min(height, width) < 1:
            raise InputError(f"an image needs a height and width of at least 1, not {height}×{width}.")
        w = shape(*(self.size if self.size and self.carry != "formula" else (height, width)))
        w = w.clamp(min=self.floor * _rms(w))
        w[0, 0] *= self.dc_gain
        if w.shape != (height, width):
            w = carried(w, height, width, self.carry)
        if not 0 < (rms := _rms(w)) < math.inf:
            raise InputError(
                f"{self} has no finite, non-zero weights at {height}×{width}: use milder values."
            )
        # Eq. 7 and 12 fix no scale. A constant keeps the noise Gaussian; each draw's own std would not.
        return w * (self.gain / rms)

    def _levels(self, x: Tensor, t: Tensor | int | None, sigma: Tensor | float | None) -> Tensor:
        if (t is None) == (sigma is None):
            raise InputError(f"{self} varies with time: give noise_like either t= or sigma=.")
        levels = torch.as_tensor(sigma) if t is None else sigma_of_timestep(t)
        if levels.numel() != 1 and (x.ndim < 3 or levels.numel() != len(x)):
            raise InputError(f"noise_like got {levels.numel()} noise levels for images {tuple(x.shape)}.")
        return levels.reshape(-1, *[1] * (x.ndim - 1))

    def _derived_defaults(self) -> dict[str, float]:
        return {}

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.family}: {name} must be {rule}, not {getattr(self, name)!r}.")

    def _require_band(self, low: str, high: str) -> None:
        start = getattr(self, low)
        self._require(0 <= start < 1, low, "at least 0 and below 1")
        self._require(start < getattr(self, high) <= 1, high, f"above {low} ({start:g}) and at most 1")


def _require_own_weights(op: Operator) -> None:
    if type(op).weights is not Operator.weights:
        raise InputError(
            f"{type(op).__name__} overrides weights, which only reports the noise and does not shape it: "
            "write a weighting function instead, as in my.py:fn."
        )


def _rms(w: Tensor) -> float:
    return float(w.square().mean().sqrt())


def _is_flat(amplitudes: Amplitudes) -> bool:
    return all(torch.allclose(w, torch.ones_like(w), rtol=0, atol=1e-14) for w in amplitudes.ends)


@lru_cache(maxsize=32)
def _resident(
    op: Operator, outside_equality: object, size: Size, dtype: torch.dtype, device: torch.device
) -> Amplitudes | None:
    """Return the half-plane weights on `device`, or None for white noise, which needs no FFT."""
    _require_own_weights(op)
    amplitudes = op.amplitudes(*size)
    if _is_flat(amplitudes):
        return None
    return amplitudes.map(lambda w: half_plane(w).to(dtype).to(device).contiguous())
