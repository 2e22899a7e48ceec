"""Whether one operator beats another, at an error rate that holds however often one looks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

Verdict = Literal["better", "undecided", "worse"]

ERROR_RATE = 0.05  # of ever saying `better` falsely, over all the looks of one search
POWER = 0.8
TYPICAL_SEED_SPREAD = 0.1  # of log FID, under `quick`. Plans assume it; verdicts measure their own.
MOST_SEEDS_SUGGESTED = 1000


def error_at_look(look: int) -> float:
    """The one-sided error rate for look 1, 2, ...: 2.5 %, 0.83 %, 0.42 %, ..., which sum to 5 %."""
    return ERROR_RATE / (look * (look + 1))


def on_test_scale(metric: str, value: float) -> float:
    """Seeds scale FID, so it is tested in logs. KID can be negative, so it is tested as it is."""
    return math.log(max(value, 1e-12)) if metric == "fid" else value


@dataclass(frozen=True)
class Difference:
    """Welch's interval for challenger minus rival. Lower is better."""

    estimate: float
    low: float
    high: float
    spread: float  # between seeds of one operator

    @property
    def verdict(self) -> Verdict:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "undecided"


def welch(challenger: Sequence[float], rival: Sequence[float], error: float) -> Difference:
    """Each end of the interval is wrong with probability `error`."""
    counts = np.array([len(challenger), len(rival)])
    variances = np.array([np.var(challenger, ddof=1), np.var(rival, ddof=1)])
    shares = variances / counts
    estimate = float(np.mean(challenger) - np.mean(rival))
    margin = 0.0
    if shares.sum() > 0:
        margin = float(stdtrit(_freedom(shares, counts), 1 - error) * math.sqrt(shares.sum()))
    return Difference(estimate, estimate - margin, estimate + margin, math.sqrt(variances.mean()))


def welch_p_value(means: Sequence[float], errors: Sequence[float], counts: Sequence[int]) -> float:
    """Two-sided, from two means and their standard errors, which is all that a paper's table gives."""
    shares = np.square(errors)
    if not shares.sum():
        return float(means[0] == means[1])
    return float(
        2 * stdtr(_freedom(shares, np.array(counts)), -abs(means[0] - means[1]) / shares.sum() ** 0.5)
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all is the level they are tested at."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def _freedom(shares: np.ndarray, counts: np.ndarray) -> float:
    return shares.sum() ** 2 / (shares**2 / (counts - 1)).sum()


def detectable_difference(spread: float, seeds: int, error: float) -> float:
    """The smallest true difference that `seeds` a side show four times in five."""
    freedom = 2 * seeds - 2
    return float(stdtrit(freedom, 1 - error) + stdtrit(freedom, POWER)) * spread * math.sqrt(2 / seeds)


def seeds_to_settle(difference: Difference, seeds: int, error: float) -> int | None:
    """How many seeds a side would show a difference of the size seen, or None if no sane number would."""
    for count in range(seeds + 1, MOST_SEEDS_SUGGESTED + 1):
        if detectable_difference(difference.spread, count, error) <= abs(difference.estimate):
            return count
    return None
