"""What every weighting family shares: scaling, checks, drawing noise and the text form."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, fields
from functools import lru_cache
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from freqdiff.errors import InputError
from freqdiff.noise.grid import filtered, half_plane

# A weight below this share of the RMS is lost in float32 rounding, so it counts as zero.
SMALLEST_TRAINABLE_WEIGHT = 1e-6


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """A weighting w(f) that turns white noise z into irfft2(w · rfft2(z)).

    `floor` lifts the family's shape to that share of its RMS, and `dc_gain` then multiplies f = 0.
    The result is scaled to mean square 1, so that only `gain` moves the noise schedule.
    """

    family: ClassVar[str]

    dc_gain: float = 1.0
    gain: float = 1.0
    floor: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
            self._require(is_number, name, "a finite number")
            object.__setattr__(self, name, float(value) + 0.0)  # + 0.0 turns -0.0 into 0.0
        self._require(self.dc_gain >= 0, "dc_gain", "at least 0")
        self._require(self.gain > 0, "gain", "above 0")
        self._require(0 <= self.floor <= 1, "floor", "between 0 and 1")

    @abstractmethod
    def shape(self, height: int, width: int) -> Tensor:
        """The family's own (H, W) amplitudes, at any scale."""

    def weights(self, height: int, width: int) -> Tensor:
        """(H, W) float64 amplitudes in `torch.fft.fft2` order, with mean square `gain`²."""
        if min(height, width) < 1:
            raise InputError(f"an image needs a height and width of at least 1, not {height}×{width}.")
        w = self.shape(height, width)
        w = w.clamp(min=self.floor * _rms(w))
        w[0, 0] *= self.dc_gain
        if not 0 < (rms := _rms(w)) < math.inf:
            raise InputError(
                f"{self} has no finite, non-zero weights at {height}×{width}: use milder values."
            )
        # Eq. 7 and 12 have no scale. A constant keeps the noise Gaussian; a draw's own std would not.
        return w * (self.gain / rms)

    def trainable_weights(self, height: int, width: int) -> Tensor:
        """`weights`, refusing zeros: what is never noised is never learned."""
        w = self.weights(height, width)
        if silent := int((w < SMALLEST_TRAINABLE_WEIGHT * self.gain).sum()):
            remedy = "set dc_gain above 0" if self.dc_gain == 0 else "add floor=0.05"
            raise InputError(
                f"{self} puts no noise on {silent} of the {w.numel()} frequencies at {height}×{width}, "
                f"so a model cannot learn them: {remedy}."
            )
        return w

    def noise_like(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Shaped noise for (..., H, W) `x`: a drop-in for `torch.randn_like`."""
        if x.ndim < 2 or not x.is_floating_point():
            raise InputError(f"noise_like needs floating (..., H, W) images, not {x.dtype} {tuple(x.shape)}.")
        dtype = torch.promote_types(x.dtype, torch.float32)  # FFTs take no bf16, and fp16 only at some sizes
        device = x.device if generator is None else generator.device
        noise = torch.randn(x.shape, generator=generator, dtype=dtype, device=device).to(x.device)
        amplitudes = _amplitudes(self, x.shape[-2], x.shape[-1], dtype, x.device)
        if amplitudes is not None and x.numel():
            noise = filtered(noise, amplitudes)
        return noise.to(x.dtype)

    @property
    def is_white(self) -> bool:
        """Whether this is plain white noise under any name, as `power_law:alpha=0` is."""
        with suppress(InputError):  # a band too narrow for this size
            return _amplitudes(self, 64, 64, torch.float32, torch.device("cpu")) is None
        return False

    @property
    def parameters(self) -> dict[str, float]:
        """Every value, the family's own first."""
        return {f.name: getattr(self, f.name) for f in sorted(fields(self), key=lambda f: bool(f.kw_only))}

    @classmethod
    def required_parameters(cls) -> list[str]:
        return [f.name for f in fields(cls) if f.default is MISSING]

    def __str__(self) -> str:
        """The shortest text that `--operator` reads back as this operator."""
        required = {name: getattr(self, name) for name in self.required_parameters()}
        defaults = {f.name: f.default for f in fields(self)} | self._derived_defaults()
        shown = {k: v for k, v in self.parameters.items() if k in required or v != defaults[k]}
        values = ",".join(f"{name}={repr(value).removesuffix('.0')}" for name, value in shown.items())
        return f"{self.family}:{values}" if values else self.family

    def _derived_defaults(self) -> dict[str, float]:
        return {}

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.family}: {name} must be {rule}, not {getattr(self, name)!r}.")

    def _require_band(self, low: str, high: str) -> None:
        start = getattr(self, low)
        self._require(0 <= start < 1, low, "at least 0 and below 1")
        self._require(start < getattr(self, high) <= 1, high, f"above {low} ({start:g}) and at most 1")


def _rms(w: Tensor) -> float:
    return float(w.square().mean().sqrt())


@lru_cache(maxsize=32)
def _amplitudes(
    op: Operator, height: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """The half-plane weights where they are needed, or None for white noise, which needs no FFT."""
    w = op.weights(height, width)
    if torch.allclose(w, torch.ones_like(w), rtol=0, atol=1e-14):
        return None
    return half_plane(w).to(dtype).to(device).contiguous()
