"""The `band.*` settings: bands of frequencies to corrupt, or to leave out."""

import math
from typing import Any, NamedTuple

from pydantic import field_validator

from freqdiff.schema import Section


class Band(NamedTuple):
    """Radii in [low, high), where 0 is DC and 1 the corner of the spectrum."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g}:{self.high:g}"


class BandSettings(Section):
    corrupt: str | None = None
    """`a:b[:strength]`: Eq. 13's noise in that band, with that pixel deviation on [−1, 1]."""

    omit: str | None = None
    """`a:b`, or several with commas between: train without these bands."""

    refill: bool = True
    """Give samples the omitted bands back, as far as the other frequencies imply them."""

    @field_validator("corrupt", mode="before")
    @classmethod
    def _tidy_corruption(cls, typed: Any) -> str | None:
        if typed is None:
            return None
        band, (strength, *_) = _read(typed, "A:B or A:B:STRENGTH, as in 0.5:0.6 or 0.5:0.6:0.3", most=3)
        if not 0 < strength < math.inf:
            raise ValueError(f"the strength should be above 0, not {strength:g}.")
        return f"{band}:{strength:g}"

    @field_validator("omit", mode="before")
    @classmethod
    def _tidy_omission(cls, typed: Any) -> str | None:
        if typed is None:
            return None
        parts = typed.split(",") if isinstance(typed, str) else [typed]
        bands = {_read(part, "A:B, as in 0.5:0.6, or 0.2:0.3,0.5:0.6", most=2)[0] for part in parts}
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
        """What is done to the real images that are scored against. Only `corrupt` leaves clean ones."""
        return BandSettings(omit=None if self.corrupt else self.omit)

    def describe(self) -> str:
        corrupted = (
            f"corrupted in {self.corruption[0]} at strength {self.corruption[1]:g}" if self.corruption else ""
        )
        omitted = f"without the band {self.omit}" if self.omit else ""
        return ", ".join(filter(None, [corrupted, omitted]))


def _read(typed: Any, form: str, most: int) -> tuple[Band, list[float]]:
    """A band, and what follows it or else 1. From Python it may come as a tuple."""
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
