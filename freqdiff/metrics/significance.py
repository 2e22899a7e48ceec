"""Testing whether one operator beats another, at an error rate that holds over repeated looks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, Literal, Self

import numpy as np
from scipy.special import stdtr, stdtrit

Verdict = Literal["better", "no_gain", "undecided", "worse"]

ERROR_RATE = 0.05
POWER = 0.8
MOST_SEEDS_SUGGESTED = 1000
# These are the parts of ERROR_RATE that a first test may spend. False wins are counted per registered model,
# which sees many searches, so half is kept for later tests. False losses are counted per search, which is
# seldom extended, so little is kept.
FIRST_FALSE_WIN, FIRST_FALSE_LOSS = 0.025, 0.04


def spent_on(number: int, first: float) -> float:
    """Return the error rate of test `number` (from 1) in an endless series that sums to `ERROR_RATE`."""
    return first if number == 1 else (ERROR_RATE - first) / (number * (number - 1))


@dataclass(frozen=True)
class ErrorRates:
    """How often each end of an interval may be wrong."""

    false_win: float  # the chance that the true difference is above the interval
    false_loss: float  # the chance that it is below, which `worse` and `no_gain` depend on

    @classmethod
    def of_test(cls, in_model: int, in_search: int) -> Self:
        """Return the rates of test number `in_model` of a registered model and `in_search` of a search."""
        return cls(spent_on(in_model, FIRST_FALSE_WIN), spent_on(in_search, FIRST_FALSE_LOSS))

    def shared_by(self, count: int) -> Self:
        return type(self)(self.false_win / count, self.false_loss / count)

    @property
    def confidence(self) -> float:
        return 1 - self.false_win - self.false_loss


def on_test_scale(metric: str, value: float) -> float:
    """Return log FID, since seeds vary FID by a factor. KID can be negative, so other metrics stay linear."""
    return math.log(max(value, 1e-12)) if metric == "fid" else value


def typical(metric: str, scores: Sequence[float]) -> float:
    """Average scores on the test scale, so that two averages differ by exactly the tested change."""
    mean = fmean(on_test_scale(metric, score) for score in scores)
    return math.exp(mean) if metric == "fid" else mean


@dataclass(frozen=True)
class Difference:
    """Student's paired interval for challenger minus rival. Lower is better."""

    estimate: float
    low: float
    high: float
    spread: float  # the standard deviation of the difference across seeds

    @classmethod
    def of(cls, differences: Sequence[float], errors: ErrorRates) -> Self:
        return cls.expected(fmean(differences), stdev(differences), len(differences), errors)

    @classmethod
    def expected(cls, estimate: float, spread: float, seeds: int, errors: ErrorRates) -> Self:
        quantiles = stdtrit(seeds - 1, [errors.false_loss, 1 - errors.false_win])
        low, high = (estimate + quantiles * spread / math.sqrt(seeds)).tolist()
        return cls(estimate, low, high, spread)

    def verdict(self, margin: float) -> Verdict:
        """Judge the interval. `margin` is the smallest gain that matters, positive and on the test scale."""
        if self.high < 0:
            return "better"
        if self.low > 0:
            return "worse"
        return "no_gain" if self.low > -margin else "undecided"

    def seeds_to_settle(self, margin: float, seeds: int, errors: ErrorRates) -> int | None:
        """Return the seeds needed for 80% power if the estimate is true, or None if there are too many."""
        for count in range(seeds + 1, MOST_SEEDS_SUGGESTED + 1):
            then = self.expected(self.estimate, self.spread, count, errors)
            # The test stays undecided only if the estimate lands where neither end of its interval decides.
            strays = np.array([-then.high, -margin - then.low]) * math.sqrt(count) / self.spread
            if np.diff(stdtr(count - 1, strays))[0] <= 1 - POWER:
                return count
        return None


@dataclass(frozen=True)
class Scores:
    """One operator's scores over several seeds."""

    mean: Any  # None if every seed diverged
    error: float  # the standard error, or NaN with fewer than two seeds
    seeds: int  # the number of seeds that finished
    diverged: int = 0
    scores: tuple[float, ...] = ()
    operator: str = ""

    @classmethod
    def of(cls, by_seed: Sequence[float | None], operator: str = "") -> Self:
        """Summarise one score per seed, where None marks a seed that diverged."""
        scores = tuple(score for score in by_seed if score is not None)
        error = stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else math.nan
        return cls(
            fmean(scores) if scores else None,
            error,
            len(scores),
            len(by_seed) - len(scores),
            scores,
            operator,
        )

    def as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("operator", "mean", "scores", "diverged")}

    def __str__(self) -> str:
        estimate = f"{self.mean:.4g} ± {self.error:.2g}" if self.seeds else "none"
        return f"{estimate} ({self.diverged} diverged)" if self.diverged else estimate


@dataclass(frozen=True)
class Comparison:
    """Two operators, scored on the same fresh seeds, and the verdict between them."""

    specs: tuple[str, str]  # the challenger and the rival
    by_seed: Sequence[tuple[float | None, float | None]]  # their scores, with None for a run that diverged
    rival_title: str
    metric: str
    margin: float  # the smallest gain that matters, as a share of the rival's score
    errors: ErrorRates  # the total over all the looks of the test
    looks: int  # how many times the test may look at the scores
    next_errors: ErrorRates  # the error rates that a further test would get
    seconds_a_seed: float = 0.0  # the wall-clock time that one more seed takes

    @cached_property
    def challenger(self) -> Scores:
        return self._side(0)

    @cached_property
    def rival(self) -> Scores:
        return self._side(1)

    @property
    def seeds(self) -> int:
        return len(self.by_seed)

    @property
    def diverged(self) -> int:
        return self.challenger.diverged + self.rival.diverged

    @cached_property
    def ignores_seeds(self) -> bool:
        """Whether scores repeat across seeds, in which case they say nothing about seed-to-seed variation."""
        if len(self.pairs) < 2:
            return False
        scores = np.array(self.pairs)
        # Summing in another order changes the last digits, which must not count as variation.
        tolerance = min(1e-5 * abs(scores).mean(), 1e-3 * abs(np.diff(scores).mean()))
        same = abs(scores[:, None] - scores) <= tolerance
        repeats = np.tril(same.all(2), -1).any(1).sum()
        return bool(same.all((0, 1)).any() or 2 * repeats >= len(scores))

    @cached_property
    def difference(self) -> Difference | None:
        if self.ignores_seeds:
            return None
        gaps = [on_test_scale(self.metric, a) - on_test_scale(self.metric, b) for a, b in self.pairs]
        return Difference.of(gaps, self.errors.shared_by(self.looks)) if len(gaps) >= 2 else None

    @property
    def interval(self) -> list[float] | None:
        return [self.difference.low, self.difference.high] if self.difference else None

    @property
    def confidence(self) -> float:
        return self.errors.confidence

    @property
    def verdict(self) -> Verdict:
        if self.difference is None:
            return "worse" if not self.challenger.scores and not self.rival.diverged else "undecided"
        verdict = self.difference.verdict(self.margin_on_test_scale)
        # Seeds that did not diverge are a biased sample. They cannot show a win for the challenger, or
        # support any verdict if the rival diverged.
        return "undecided" if self.rival.diverged or (self.diverged and verdict == "better") else verdict

    @property
    def needs_seeds(self) -> bool:
        """Whether the verdict is undecided and more seeds could decide it."""
        barred = self.ignores_seeds or self.rival.diverged or (self.difference and self.difference.high < 0)
        return self.verdict == "undecided" and not barred

    @cached_property
    def seeds_to_settle(self) -> int | None:
        if not self.needs_seeds or self.difference is None or not self.difference.spread:
            return None
        return self.difference.seeds_to_settle(self.margin_on_test_scale, self.seeds, self.next_errors)

    @property
    def minutes_to_settle(self) -> int | None:
        seeds = self.seeds_to_settle
        return seeds and math.ceil((seeds - self.seeds) * self.seconds_a_seed / 60)

    def as_json(self) -> dict[str, Any]:
        difference = self.difference
        return {
            "challenger": self.challenger.as_json(),
            "rival": {"title": self.rival_title, **self.rival.as_json()},
            "metric": self.metric,
            "scale": "log" if self.metric == "fid" else "linear",
            "difference": difference and difference.estimate,
            "interval": self.interval,
            "confidence": self.confidence,
            "margin": self.margin,
            "verdict": self.verdict,
            "seeds_to_settle": self.seeds_to_settle,
            "minutes_to_settle": self.minutes_to_settle,
        }

    @property
    def pairs(self) -> list[tuple[float, float]]:
        return [(a, b) for a, b in self.by_seed if a is not None and b is not None]

    @property
    def margin_on_test_scale(self) -> float:
        return -math.log1p(-self.margin) if self.metric == "fid" else self.margin * abs(self.rival.mean or 0)

    def _side(self, index: int) -> Scores:
        side = Scores.of([pair[index] for pair in self.by_seed], self.specs[index])
        # The mean is over the seeds that are compared, so that it agrees with the difference.
        counted = [pair[index] for pair in self.pairs] or side.scores
        return replace(side, mean=typical(self.metric, counted)) if counted else side
