"""The mean spectrum of pyramid noise, computed exactly instead of by drawing noise.

This follows `pyramid_noise_like` of kohya's sd-scripts. Level i draws a ratio r uniformly from 2 to 4, and
white noise whose sides are the image's divided by r^i, rounded down but at least 1. It upsamples that noise
bilinearly. The first level that has a side of 1 is the last.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

LOWEST_RATIO, HIGHEST_RATIO = 2, 4


def pyramid_power(discount: float, levels: int, height: int, width: int) -> Tensor:
    """Return the (H, W) mean power of white noise plus `levels` levels, each `discount` times the last."""
    added = _level_powers(height, width)[:levels]
    power = 1 + np.tensordot(discount ** (2.0 * np.arange(len(added))), added, 1)
    rows, columns = (np.minimum(np.arange(side), side - np.arange(side)) for side in (height, width))
    return torch.from_numpy(power[np.ix_(rows, columns)])


@lru_cache(maxsize=4)
def _level_powers(height: int, width: int) -> np.ndarray:
    """Return each level's mean power at the frequencies from 0 up, times the chance that it is reached."""
    powers = [np.ones((height // 2 + 1, width // 2 + 1))]  # Level 0 has the image's own size, so it is white.
    reached = float(min(height, width) > 1)
    while reached:
        chances, heights, widths = _level_sizes(len(powers), height, width)
        # Bilinear upsampling acts on each axis alone, so a level's power is a product of two curves.
        down = np.stack([_upsampled_power(side, height) for side in heights])
        across = np.stack([_upsampled_power(side, width) for side in widths])
        powers.append(reached * (down.T * chances) @ across)
        reached *= chances[np.minimum(heights, widths) > 1].sum()
    return np.stack(powers)


def _level_sizes(level: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the chance, height and width of each size that a level can have."""
    # The size changes only at the ratios that divide a side into a whole number.
    steps = np.concatenate([(side / np.arange(1, side + 1)) ** (1 / level) for side in (height, width)])
    edges = np.unique(np.append(steps, HIGHEST_RATIO).clip(LOWEST_RATIO, HIGHEST_RATIO))
    shrink = ((edges[:-1] + edges[1:]) / 2) ** level
    heights, widths = ((side / shrink).astype(int).clip(min=1) for side in (height, width))
    return np.diff(edges) / (HIGHEST_RATIO - LOWEST_RATIO), heights, widths


def _upsampled_power(coarse: int, fine: int) -> np.ndarray:
    """Return the power of `coarse` white samples after linear upsampling to `fine`, in rfft order.

    Each sample becomes a tent, and their powers add. A tent is short, so its autocorrelation is quick.
    """
    length = min(fine, 2 * math.ceil(fine / coarse))
    # This is where torch's Upsample reads each pixel, without align_corners.
    positions = ((np.arange(fine) + 0.5) * coarse / fine - 0.5).clip(0, coarse - 1)
    samples = np.arange(coarse)[:, None]
    pixels = np.searchsorted(positions, samples - 1, side="right") + np.arange(length)
    tents = (1 - np.abs(np.append(positions, [math.inf] * length)[pixels] - samples)).clip(min=0)
    correlation = np.fft.irfft((np.abs(np.fft.rfft(tents, 2 * length)) ** 2).sum(0))[:length]
    return (2 * np.fft.rfft(correlation, fine).real - correlation[0]) / fine
