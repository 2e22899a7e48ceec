"""Finding an offset or a fill value that would flatten the contrast of a whole set."""

import numpy as np

_MOST_SAMPLED_VALUES = 2**20
_LEAST_SHARE_OF_LEVELS = 1 / 4
_HOT_SHARE = 1e-4
_BYTE_IN_16_BITS = 257

# A fill value lies this many times the range of all other values away from them.
_REPEATED_GAP = 2
_LONE_GAP = 1000
_FEWEST_LEVELS = 16


class PixelSample:
    """Pixels from images spread evenly over a set, in bounded memory."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._offered, self._step, self._size = 0, 1, 0

    def add(self, pixels: np.ndarray) -> None:
        if self._offered % self._step == 0:
            self._parts.append(pixels.copy().reshape(-1, pixels.shape[-1]))
            self._size += pixels.size
            if self._size > _MOST_SAMPLED_VALUES:
                self._parts, self._step = self._parts[::2], 2 * self._step
                self._size = sum(part.size for part in self._parts)
        self._offered += 1

    def channels(self) -> np.ndarray:
        """Return the values as (C, K)."""
        return np.ascontiguousarray(np.concatenate(self._parts).T)


def is_flattened(values: np.ndarray, white: int) -> bool:
    """Whether integers would be left with few levels, once 0 to `white` is rounded to 8 bits."""
    if white == 255 or (white == 2**16 - 1 and not (values.astype(np.int64) % _BYTE_IN_16_BITS).any()):
        return False  # Rounding loses nothing.
    # The extremes do not count, because padding and missing data are stored as one of them.
    inner = values[(values > values.min()) & (values < values.max())]
    low, high = np.quantile(inner if inner.size else values, [_HOT_SHARE, 1 - _HOT_SHARE], method="nearest")
    return bool(0 < high - low < _LEAST_SHARE_OF_LEVELS * white)


def is_fill_value(extreme: float, values: np.ndarray, extremes: tuple[float, float]) -> bool:
    """Whether a channel's `extreme` lies far from its other `values`, and outweighs them in the variance."""
    rest = values[(values > extremes[0]) & (values < extremes[1])]
    if not rest.size:
        return False
    low, high = float(rest.min()), float(rest.max())
    gap, count = max(low - extreme, extreme - high), int(np.count_nonzero(values == extreme))
    if gap <= (_REPEATED_GAP if count > 1 else _LONE_GAP) * (high - low):
        return False
    if len(np.unique(rest)) < _FEWEST_LEVELS:
        return False  # Classes and masks have a few levels, at any distance.
    return bool(((rest.astype(np.float64) - low) / gap).var() < max(count, 1) / values.size)
