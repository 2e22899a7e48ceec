"""Two operators, each scored on fresh seeds, and the verdict between them."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from freqdiff.metrics.statistics import Difference, Verdict, on_test_scale, seeds_to_settle, welch


@dataclass(frozen=True)
class Side:
    spec: str
    scores: tuple[float, ...]  # of the seeds that finished
    diverged: int = 0

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    def as_json(self) -> dict[str, Any]:
        return {"operator": self.spec, "mean": self.mean, "scores": self.scores, "diverged": self.diverged}


@dataclass(frozen=True)
class Duel:
    challenger: Side
    rival: Side
    rival_title: str
    metric: str
    error: float  # one-sided, at this look
    next_error: float

    @property
    def seeds(self) -> int:
        return len(self.challenger.scores) + self.challenger.diverged

    @property
    def diverged(self) -> int:
        return self.challenger.diverged + self.rival.diverged

    @cached_property
    def difference(self) -> Difference | None:
        sides = [
            [on_test_scale(self.metric, s) for s in side.scores] for side in (self.challenger, self.rival)
        ]
        return welch(sides[0], sides[1], self.error) if min(map(len, sides)) >= 2 else None

    @property
    def verdict(self) -> Verdict:
        if self.difference is None:
            return "worse" if not self.challenger.scores and not self.rival.diverged else "undecided"
        # The seeds that survived are no fair sample, so they cannot show a win.
        return (
            "undecided" if self.diverged and self.difference.verdict == "better" else self.difference.verdict
        )

    @property
    def seeds_to_settle(self) -> int | None:
        if self.verdict != "undecided" or self.difference is None or self.diverged:
            return None
        return seeds_to_settle(self.difference, self.seeds, self.next_error)

    def as_json(self) -> dict[str, Any]:
        difference = self.difference
        return {
            "challenger": self.challenger.as_json(),
            "rival": {"title": self.rival_title, **self.rival.as_json()},
            "metric": self.metric,
            "scale": "log" if self.metric == "fid" else "linear",
            "difference": difference and difference.estimate,
            "interval": difference and [difference.low, difference.high],
            "confidence": 1 - 2 * self.error,
            "verdict": self.verdict,
            "seeds_to_settle": self.seeds_to_settle,
        }
