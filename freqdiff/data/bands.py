"""Frequency bands: corrupting one (Eq. 13), omitting some from images, and refilling them in samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import field_validator
from torch import Tensor

from freqdiff.errors import InputError
from freqdiff.noise.families import BandPass
from freqdiff.noise.grid import band, filtered, half_plane
from freqdiff.schema import Section

VALUES_A_CHUNK = 2**22
# Each split numbers its images from a different start, so that no two images share a corruption.
FIRST_NUMBER = {"train": 0, "validation": 2**32, "test": 2**33}

ROUNDS_A_STEP = 20
ROUNDS = 150
SMOOTHNESS = 0.01  # the weight of total variation against squared error
DUAL_STEP = 0.06  # Condat's method converges for steps below 1/16.


class Band(NamedTuple):
    """Radii in [low, high), where 0 is DC and 1 the corner of the spectrum."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g}:{self.high:g}"


class BandSettings(Section):
    corrupt: str | None = None
    """`a:b[:strength]` adds Eq. 13's noise in that band. The strength is its pixel deviation on [−1, 1]."""

    omit: str | None = None
    """The bands to leave out of training, as `a:b` or several of those separated by commas."""

    refill: bool = True
    """Give samples the omitted bands back, as far as the other frequencies imply them."""

    @field_validator("corrupt", mode="before")
    @classmethod
    def _tidy_corruption(cls, typed: Any) -> str | None:
        if typed is None:
            return None
        band, (strength, *_) = _parse_band(typed, "A:B or A:B:STRENGTH, as in 0.5:0.6 or 0.5:0.6:0.3", most=3)
        if not 0 < strength < math.inf:
            raise ValueError(f"the strength should be above 0, not {strength:g}.")
        return f"{band}:{strength:g}"

    @field_validator("omit", mode="before")
    @classmethod
    def _tidy_omission(cls, typed: Any) -> str | None:
        if typed is None:
            return None
        parts = typed.split(",") if isinstance(typed, str) else [typed]
        bands = {_parse_band(part, "A:B, as in 0.5:0.6, or 0.2:0.3,0.5:0.6", most=2)[0] for part in parts}
        return ",".join(map(str, sorted(bands)))

    @property
    def corruption(self) -> tuple[Band, float] | None:
        if not self.corrupt:
            return None
        low, high, strength = map(float, self.corrupt.split(":"))
        return Band(low, high), strength

    @property
    def omitted(self) -> tuple[Band, ...]:
        return tuple(Band(*map(float, part.split(":"))) for part in (self.omit or "").split(",") if part)

    @property
    def on_references(self) -> "BandSettings":
        """The settings for reference images, which lose the omitted bands unless `corrupt` is set."""
        return BandSettings(omit=None if self.corrupt else self.omit)

    def describe(self) -> str:
        corrupted = (
            f"corrupted in {self.corruption[0]} at strength {self.corruption[1]:g}" if self.corruption else ""
        )
        omitted = f"without the band {self.omit}" if self.omit else ""
        return ", ".join(filter(None, [corrupted, omitted]))


def _parse_band(typed: Any, form: str, most: int) -> tuple[Band, list[float]]:
    """Parse text or a tuple into a band and the numbers after it, followed by the default strength 1."""
    try:
        numbers = [
            float(part) for part in (typed if isinstance(typed, list | tuple) else str(typed).split(":"))
        ]
    except (TypeError, ValueError):
        numbers = []
    if not 2 <= len(numbers) <= most:
        raise ValueError(f"{typed!r} is not a band: write {form}.")
    if not 0 <= numbers[0] < numbers[1] <= 1:
        raise ValueError(f"{typed!r} needs 0 ≤ A < B ≤ 1, where 0 is DC and 1 the corner of the spectrum.")
    return Band(*numbers[:2]), [*numbers[2:], 1.0]


def to_signal(images: Tensor) -> Tensor:
    """Convert uint8 pixels to floats on [−1, 1]. Other data is already stored as a signal."""
    return images.float() / 127.5 - 1 if images.dtype == torch.uint8 else images


def to_pixels(signal: Tensor) -> Tensor:
    return ((signal + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def kept_frequencies(omitted: Sequence[Band], height: int, width: int) -> Tensor | None:
    """Return an (H, W) mask that is true outside the omitted bands, or None if no band is omitted."""
    if not omitted:
        return None
    kept = torch.stack([band(*edges, height, width) for edges in omitted]).sum(0) == 0
    if not kept.any():
        raise InputError(f"omitting {','.join(map(str, omitted))} leaves nothing to learn: narrow it.")
    return kept


@dataclass(frozen=True)
class BandTransform:
    corruption: Tensor | None = None  # half-plane amplitudes
    kept: Tensor | None = None  # half-plane ones and zeros

    @classmethod
    def of(cls, bands: BandSettings, size: Sequence[int], device: torch.device | str = "cpu") -> Self:
        corruption, kept = None, kept_frequencies(bands.omitted, *size)
        if bands.corruption:
            edges, strength = bands.corruption
            corruption = BandPass(*edges, gain=strength).weights(*size)
        return cls(
            *(None if w is None else half_plane(w).to(device, torch.float32) for w in (corruption, kept))
        )

    def __call__(self, images: Tensor, numbers: Tensor) -> Tensor:
        """Return stored `images` as a signal, corrupted and with the omitted bands removed.

        An image's corruption is a fixed draw that depends only on its number, so no corrupted copy of the
        data set is needed. A fresh draw each epoch would average away, and clipping or rounding the result
        would spread the corruption to other bands.
        """
        signal = to_signal(images)
        if self.corruption is not None:
            signal = signal + filtered(_fixed_noise(numbers, images.shape[1:]), self.corruption)
        return signal if self.kept is None else filtered(signal, self.kept)

    @property
    def leaves_corruption(self) -> bool:
        """Whether a model learns some of the corruption, which takes images out of the pixel range."""
        if self.corruption is None:
            return False
        return self.kept is None or bool((self.corruption * self.kept).any())

    def chunks(self, images: np.ndarray | Tensor, split: str = "train") -> Iterator[Tensor]:
        size = max(1, VALUES_A_CHUNK // int(np.prod(images.shape[1:])))
        for start in range(0, len(images), size):
            chunk = torch.asarray(images[start : start + size], copy=True, device="cpu")
            yield self(chunk, FIRST_NUMBER[split] + start + torch.arange(len(chunk)))


def _fixed_noise(numbers: Tensor, shape: torch.Size) -> Tensor:
    """Return white noise that is the same on every device, by SplitMix64 of each value's index in the set."""
    z = numbers[:, None] * shape.numel() + torch.arange(1, shape.numel() + 1, device=numbers.device)
    z = z * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = (z ^ (z >> shift & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    uniform = ((z >> 41 & 2**23 - 1) + 0.5) / 2**23
    return torch.special.ndtri(uniform).view(-1, *shape)


def into_range(images: Tensor, kept: Tensor, start: Tensor | None) -> Tensor:
    """Clamp for a sampler: find the image on [−1, 1] whose kept frequencies are nearest those of `images`.

    Each sampler step starts from the previous step's result, so a few rounds are enough.
    """
    whole = images if start is None else start
    for _ in range(ROUNDS_A_STEP):
        whole = _with_known(whole, images, kept).clamp(-1, 1)
    return whole


def refill(images: Tensor, kept: Tensor, bounded: bool) -> Tensor:
    """Fill the missing band of `images` so that they have few edges and, if `bounded`, stay in range.

    The range alone determines the band when most pixels are black or white, as in digits. In photographs it
    says little, and a model's errors can leave no image in range at all. So this minimises
    ½‖kept·(x − images)‖² + SMOOTHNESS·TV(x), by Condat's primal-dual method, and takes only the band from x.
    """
    x = ahead = images.clamp(-1, 1) if bounded else images
    dual = images.new_zeros(2, *images.shape)
    for _ in range(ROUNDS):
        dual += DUAL_STEP * torch.stack([ahead.roll(-1, axis) - ahead for axis in (-1, -2)])
        dual /= (dual.square().sum((0, 2), keepdim=True).sqrt() / SMOOTHNESS).clamp(min=1)
        divergence = dual[0] - dual[0].roll(1, -1) + dual[1] - dual[1].roll(1, -2)
        moved = _with_known(x, images, kept) + divergence
        moved = moved.clamp(-1, 1) if bounded else moved
        x, ahead = moved, 2 * moved - x
    return _with_known(x, images, kept)


def _with_known(x: Tensor, images: Tensor, kept: Tensor) -> Tensor:
    return x + filtered(images - x, kept)
