"""Normalising data that is not pictures into a model's signal, and restoring its original units."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

# This is roughly the standard deviation of pictures on [−1, 1], which noise schedules were made for.
SIGNAL_DEVIATION = 0.5

_FLOAT32_SCALES = 1e-30, 1e30
# While the mean is within this many scales of 0, float32 resolves a ten-thousandth of a scale.
_FLOAT32_OFFSET = 1000


@dataclass(frozen=True)
class Units:
    """A value is `mean + scale * signal`, channel by channel."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    """A constant channel has scale 0, so it is restored to that constant whatever the signal."""

    dtype: str
    """The type that the values were stored as, kept only for information."""

    @classmethod
    def measure(cls, images: Callable[[], Iterable[np.ndarray]], dtype: str) -> Self:
        """Find the units that give float64 (C, H, W) `images()` mean 0 and deviation SIGNAL_DEVIATION."""
        low: Any = np.inf
        high: Any = -np.inf
        for image in images():
            low, high = np.minimum(low, image.min(axis=(1, 2))), np.maximum(high, image.max(axis=(1, 2)))
        # Moments are taken after scaling to [0, 1], which avoids cancellation and overflow.
        span, count, sums = high - low, 0, np.zeros((2, len(low)))
        offset, divisor = low[:, None], np.where(span == 0, 1, span)[:, None]
        for image in images():
            shares = (image.reshape(len(low), -1) - offset) / divisor
            sums += np.array((shares.sum(axis=1), np.square(shares).sum(axis=1))) / shares.shape[1]
            count += 1
        mean, mean_square = sums / count
        scale = span * np.sqrt(mean_square - mean**2) / SIGNAL_DEVIATION
        return cls(tuple((low + span * mean).tolist()), tuple(scale.tolist()), dtype)

    def normalise(self, values: ArrayLike) -> np.ndarray:
        """Return (N, C, H, W) values as a float32 signal."""
        values = np.asarray(values, np.float64)
        mean, scale = self._columns(values)
        return ((values - mean) / np.where(scale == 0, 1, scale)).astype(np.float32, order="C")

    def restore(self, signal: ArrayLike) -> np.ndarray:
        """Return an (N, C, H, W) signal in the original units, as float32 unless that would lose detail."""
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
        if images.shape[-3:-2] != (len(self.mean),):  # Broadcasting would hide a wrong channel count.
            raise ValueError(f"expected shape (N, {len(self.mean)}, H, W), not {images.shape}.")
        return np.array(self.mean)[:, None, None], np.array(self.scale)[:, None, None]


def _fits_float32(mean: float, scale: float) -> bool:
    if scale == 0:
        return abs(mean) < _FLOAT32_SCALES[1] and float(np.float32(mean)) == mean
    return _FLOAT32_SCALES[0] < scale < _FLOAT32_SCALES[1] and abs(mean) < _FLOAT32_OFFSET * scale
