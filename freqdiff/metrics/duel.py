"""Two operators, scored on the same fresh seeds, and the verdict between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from freqdiff.metrics.statistics import Difference, ErrorRates, Verdict, on_test_scale, typical


@dataclass(frozen=True)
class Side:
    spec: str
    scores: tuple[float, ...]
    mean: float | None  # geometric for FID
    diverged: int

    def as_json(self) -> dict[str, Any]:
        return {"operator": self.spec, "mean": self.mean, "scores": self.scores, "diverged": self.diverged}


@dataclass(frozen=True)
class Duel:
    specs: tuple[str, str]  # the challenger and the rival
    by_seed: Sequence[tuple[float | None, float | None]]  # their scores, with None for a run that diverged
    rival_title: str
    metric: str
    margin: float  # the smallest gain that matters, as a share of the rival's score
    errors: ErrorRates  # over all the looks of the test
    looks: int  # how many the test may take
    next_errors: ErrorRates  # those of a further test
    seconds_a_seed: float = 0.0  # on the clock

    @cached_property
    def challenger(self) -> Side:
        return self._side(0)

    @cached_property
    def rival(self) -> Side:
        return self._side(1)

    @property
    def seeds(self) -> int:
        return len(self.by_seed)

    @property
    def diverged(self) -> int:
        return self.challenger.diverged + self.rival.diverged

    @cached_property
    def ignores_seeds(self) -> bool:
        """Whether the scores repeat. They are then copies of one draw, and show nothing of its luck."""
        if len(self._pairs) < 2:
            return False
        scores = np.array(self._pairs)
        # Sums in another order differ in their last digits, which is no spread either.
        tolerance = min(1e-5 * abs(scores).mean(), 1e-3 * abs(np.diff(scores).mean()))
        same = abs(scores[:, None] - scores) <= tolerance
        repeats = np.tril(same.all(2), -1).any(1).sum()
        return bool(same.all((0, 1)).any() or 2 * repeats >= len(scores))

    @cached_property
    def difference(self) -> Difference | None:
        if self.ignores_seeds:
            return None
        gaps = [on_test_scale(self.metric, a) - on_test_scale(self.metric, b) for a, b in self._pairs]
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
        verdict = self.difference.verdict(self._margin_on_test_scale)
        # The seeds that survived are no fair sample. They cannot show a win, or defend a rival that diverged.
        return "undecided" if self.rival.diverged or (self.diverged and verdict == "better") else verdict

    @property
    def needs_seeds(self) -> bool:
        """Whether more seeds could decide what these leave open."""
        barred = self.ignores_seeds or self.rival.diverged or (self.difference and self.difference.high < 0)
        return self.verdict == "undecided" and not barred

    @cached_property
    def seeds_to_settle(self) -> int | None:
        if not self.needs_seeds or self.difference is None or not self.difference.spread:
            return None
        return self.difference.seeds_to_settle(self._margin_on_test_scale, self.seeds, self.next_errors)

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
    def _pairs(self) -> list[tuple[float, float]]:
        return [(a, b) for a, b in self.by_seed if a is not None and b is not None]

    @property
    def _margin_on_test_scale(self) -> float:
        return -math.log1p(-self.margin) if self.metric == "fid" else self.margin * abs(self.rival.mean or 0)

    def _side(self, index: int) -> Side:
        scores = tuple(score for pair in self.by_seed if (score := pair[index]) is not None)
        # The mean is over the seeds that are compared, so that it agrees with the difference.
        counted = [pair[index] for pair in self._pairs] or scores
        mean = typical(self.metric, counted) if counted else None
        return Side(self.specs[index], scores, mean, self.seeds - len(scores))
