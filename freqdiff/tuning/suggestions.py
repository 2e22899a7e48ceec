"""Operators that the data's spectrum suggests, before any training."""

from contextlib import suppress

import torch

from freqdiff.data.spectrum import SMALLEST_POWER
from freqdiff.errors import InputError
from freqdiff.noise.grid import mirrored
from freqdiff.noise.operator import Operator
from freqdiff.tuning.proposals import spread_point
from freqdiff.tuning.space import Space

# The k of w = S^(k/2) to start from: noise that follows the data pays only if the recipe expects it.
MATCH = {"ddpm": 0.15, "spectral": 0.5}
POINTS_TRIED = 128
LARGEST_SIDE = 64  # of the grid that they are tried on


def suggest(space: Space, recipe: str) -> Operator | None:
    """The operator of `space` nearest to S^(k/2), or None if the images are unknown or that is white."""
    if (power := space.power) is None or space.family == "white":
        return None
    coarse = _coarse(power)
    cheap = space.on((coarse.shape[1], coarse.shape[2]), coarse)
    points = (spread_point(len(space.searched), index, seed=0) for index in range(POINTS_TRIED))
    with suppress(InputError):  # a band too narrow for the coarse grid
        nearest = space.at(min(points, key=lambda point: misfit(cheap.at(point), coarse, recipe)))
        return None if nearest.is_white else nearest
    return None


def misfit(operator: Operator, power: torch.Tensor, recipe: str) -> float:
    """How far log w is from the target's, up to a constant, at the worse end if it varies with time."""
    power = power.double().mean(0)
    present = power > 2 * SMALLEST_POWER  # not an omitted band
    target = MATCH[recipe] / 2 * power.log()
    ends = operator.amplitudes(*power.shape).ends
    return max(float((w.clamp(min=1e-9).log() - target)[present].std().nan_to_num()) for w in ends)


def _coarse(power: torch.Tensor) -> torch.Tensor:
    rows, columns = ((torch.fft.fftfreq(min(n, LARGEST_SIDE)) * n).round().long() for n in power.shape[1:])
    coarse = power[:, rows][:, :, columns]
    return (coarse + mirrored(coarse)) / 2
