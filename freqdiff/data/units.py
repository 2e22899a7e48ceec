"""How values that are not pictures become a model's signal, and how a signal goes back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

# About that of pictures from -1 to 1, which the noise schedules were made for.
SIGNAL_DEVIATION = 0.5

_FLOAT32_SCALES = 1e-30, 1e30
_FLOAT32_OFFSET = 1000  # in scales. Up to here float32 resolves a ten-thousandth of one


@dataclass(frozen=True)
class Units:
    """A value is `mean + scale * signal`, channel by channel."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    """0 for a constant channel, which so comes back as that constant whatever the signal."""

    dtype: str
    """The type that the values were stored as. It is only a record."""

    @classmethod
    def measure(cls, images: Callable[[], Iterable[np.ndarray]], dtype: str) -> Self:
        """The units that give `images()`, each float64 (C, H, W), mean 0 and SIGNAL_DEVIATION."""
        low: Any = np.inf
        high: Any = -np.inf
        for image in images():
            low, high = np.minimum(low, image.min(axis=(1, 2))), np.maximum(high, image.max(axis=(1, 2)))
        # Moments of the values' share of their range, so that no offset cancels and no square overflows.
        span, count, sums = high - low, 0, np.zeros((2, len(low)))
        for image in images():
            shares = (image.reshape(len(low), -1) - low[:, None]) / np.where(span == 0, 1, span)[:, None]
            sums += shares.mean(axis=1), np.square(shares).mean(axis=1)
            count += 1
        mean, mean_square = sums / count
        scale = span * np.sqrt(mean_square - mean**2) / SIGNAL_DEVIATION
        return cls(tuple((low + span * mean).tolist()), tuple(scale.tolist()), dtype)

    def normalise(self, values: ArrayLike) -> np.ndarray:
        """(N, C, H, W) values as a float32 signal."""
        values = np.asarray(values, np.float64)
        mean, scale = self._columns(values)
        return ((values - mean) / np.where(scale == 0, 1, scale)).astype(np.float32, order="C")

    def restore(self, signal: ArrayLike) -> np.ndarray:
        """An (N, C, H, W) signal in the original units: float32, or float64 where that would lose detail."""
        signal = np.asarray(signal, np.float64)
        mean, scale = self._columns(signal)
        narrow = all(map(_fits_float32, self.mean, self.scale))
        return (signal * scale + mean).astype(np.float32 if narrow else np.float64)

    def as_json(self) -> dict[str, Any]:
        return {"mean": list(self.mean), "scale": list(self.scale), "dtype": self.dtype}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(tuple(map(float, content["mean"])), tuple(map(float, content["scale"])), content["dtype"])

    def _columns(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if images.shape[-3:-2] != (len(self.mean),):  # broadcasting would hide it
            raise ValueError(f"expected shape (N, {len(self.mean)}, H, W), not {images.shape}.")
        return np.reshape(self.mean, (-1, 1, 1)), np.reshape(self.scale, (-1, 1, 1))


def _fits_float32(mean: float, scale: float) -> bool:
    if scale == 0:
        return abs(mean) < _FLOAT32_SCALES[1] and float(np.float32(mean)) == mean
    return _FLOAT32_SCALES[0] < scale < _FLOAT32_SCALES[1] and abs(mean) < _FLOAT32_OFFSET * scale
