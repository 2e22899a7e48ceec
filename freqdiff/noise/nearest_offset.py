"""The offset noise that is nearest to an operator, for those who can set only `--noise_offset`."""

import math
from typing import NamedTuple

import torch

from freqdiff.noise.operator import SMALLEST_TRAINABLE_WEIGHT, Operator, Size
from freqdiff.noise.schedule import sigma_of_timestep

TIMESTEPS = range(25, 1000, 50)  # Noise that varies with time is averaged over these.
ROUNDING = 1e-12


class NearestOffset(NamedTuple):
    strength: float
    """The value for `--noise_offset`, to three digits."""

    captured: float
    """The share of the operator's Kullback-Leibler divergence from white noise that this offset removes."""


def nearest_offset(operator: Operator, size: Size) -> NearestOffset:
    """Fit offset noise of any overall scale to the operator's noise, by maximum likelihood."""
    amplitudes, bins = operator.amplitudes(*size), size[0] * size[1]
    timesteps = TIMESTEPS if amplitudes.high is not None else TIMESTEPS[:1]
    power, log_power = torch.zeros_like(amplitudes.low), 0.0
    for t in timesteps:
        # A frequency without noise would make every divergence infinite.
        w = (amplitudes.at(sigma_of_timestep(t)) / operator.gain).clamp(min=SMALLEST_TRAINABLE_WEIGHT)
        power += w.square() / len(timesteps)
        log_power += 2 * float(w.log().mean()) / len(timesteps)
    at_dc, elsewhere = float(power[0, 0]), float(power.flatten()[1:].sum())

    def divergence(strength: float) -> float:
        """Return twice the divergence per frequency, at the scale of the offset noise that minimises it."""
        dc_power = 1 + strength**2 * bins
        return math.log((at_dc / dc_power + elsewhere) / bins) + math.log(dc_power) / bins - log_power

    if divergence(0) < ROUNDING:
        return NearestOffset(0.0, 1.0)  # An offset of 0 is all of white noise.
    excess = at_dc / (elsewhere / (bins - 1)) - 1
    strength = float(f"{math.sqrt(excess / bins):.3g}") if excess > ROUNDING else 0.0
    return NearestOffset(strength, min(max(1 - divergence(strength) / divergence(0), 0.0), 1.0))
