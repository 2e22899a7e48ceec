"""Whether one operator beats another, at an error rate that holds however often one looks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal, Self

import numpy as np
from scipy.special import stdtr, stdtrit

Verdict = Literal["better", "no_gain", "undecided", "worse"]

ERROR_RATE = 0.05
POWER = 0.8
MOST_SEEDS_SUGGESTED = 1000
# What the first test may spend of the error rate. A registered model sees many searches, so it keeps half
# for later ones. A search is seldom extended, so it keeps little.
FIRST_FALSE_WIN, FIRST_FALSE_LOSS = 0.025, 0.04


def spent_on(number: int, first: float) -> float:
    """The error rate of test 1, 2, 3, ... of an endless series whose rates sum to `ERROR_RATE`."""
    return first if number == 1 else (ERROR_RATE - first) / (number * (number - 1))


@dataclass(frozen=True)
class ErrorRates:
    """How often each end of an interval may be wrong."""

    false_win: float  # the truth lies above the interval
    false_loss: float  # the truth lies below it, which `worse` and `no_gain` rest on

    @classmethod
    def of_test(cls, in_model: int, in_search: int) -> Self:
        """For a test with these numbers among those of its registered model and of its search."""
        return cls(spent_on(in_model, FIRST_FALSE_WIN), spent_on(in_search, FIRST_FALSE_LOSS))

    def shared_by(self, count: int) -> Self:
        return type(self)(self.false_win / count, self.false_loss / count)

    @property
    def confidence(self) -> float:
        return 1 - self.false_win - self.false_loss


def on_test_scale(metric: str, value: float) -> float:
    """Seeds scale FID, so it is tested in logs. KID can be negative, so it is tested as it is."""
    return math.log(max(value, 1e-12)) if metric == "fid" else value


def typical(metric: str, scores: Sequence[float]) -> float:
    """The mean on the test scale, so that two of these differ by exactly the change that is tested."""
    mean = fmean(on_test_scale(metric, score) for score in scores)
    return math.exp(mean) if metric == "fid" else mean


@dataclass(frozen=True)
class Difference:
    """Student's paired interval for challenger minus rival. Lower is better."""

    estimate: float
    low: float
    high: float
    spread: float  # of the difference, from seed to seed

    @classmethod
    def of(cls, differences: Sequence[float], errors: ErrorRates) -> Self:
        return cls.expected(fmean(differences), stdev(differences), len(differences), errors)

    @classmethod
    def expected(cls, estimate: float, spread: float, seeds: int, errors: ErrorRates) -> Self:
        quantiles = stdtrit(seeds - 1, [errors.false_loss, 1 - errors.false_win])
        low, high = (estimate + quantiles * spread / math.sqrt(seeds)).tolist()
        return cls(estimate, low, high, spread)

    def verdict(self, margin: float) -> Verdict:
        """`margin` is the smallest gain that matters, as a positive difference on the test scale."""
        if self.high < 0:
            return "better"
        if self.low > 0:
            return "worse"
        return "no_gain" if self.low > -margin else "undecided"

    def seeds_to_settle(self, margin: float, seeds: int, errors: ErrorRates) -> int | None:
        """How many seeds would decide four times in five if the estimate is true, or None if too many."""
        for count in range(seeds + 1, MOST_SEEDS_SUGGESTED + 1):
            then = self.expected(self.estimate, self.spread, count, errors)
            # The test stays undecided only if the estimate strays to where neither end of it decides.
            strays = np.array([-then.high, -margin - then.low]) * math.sqrt(count) / self.spread
            if np.diff(stdtr(count - 1, strays))[0] <= 1 - POWER:
                return count
        return None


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
