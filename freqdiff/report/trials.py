"""A search's trials, finished or not, as the report's plots and tables see them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from freqdiff.report import words
from freqdiff.report.figures import metric_name
from freqdiff.report.result import Axis, Result
from freqdiff.training.records import Run

BASELINE, CANDIDATE = "baseline", "candidate"


@dataclass(frozen=True)
class Trials:
    runs: Sequence[Run]
    metric: str
    baseline_spec: str | None  # None if an unfinished search has lost the baseline's trial
    candidate_spec: str | None = None  # None until the search has chosen one
    axes: Sequence[Axis] = ()
    spread: float | None = None  # the standard deviation across seeds of the candidate's lead, if measured

    @classmethod
    def of(cls, result: Result) -> Self:
        gap = result.duels[0].difference if result.duels else None
        specs = result.baseline_spec, result.candidate_spec
        return cls(result.trials, result.metric, *specs, result.axes, gap.spread if gap else None)

    @property
    def families(self) -> list[str]:
        """Return the searched families that have had a trial."""
        return list(dict.fromkeys(run.group for run in self.runs if not self.is_of_baseline(run)))

    @property
    def candidate_axes(self) -> list[Axis]:
        family = next((run.group for run in self.runs if self.role(run) == CANDIDATE), None)
        return [axis for axis in self.axes if axis.family == family]

    @property
    def baseline_score(self) -> float | None:
        scores = (self.score(run) for run in self.runs if self.role(run) == BASELINE)
        return next((score for score in scores if score is not None), None)

    @property
    def assumed_band(self) -> tuple[float, float] | None:
        """Return the scores within two seed deviations of the baseline's, if trials vary as tests did."""
        if (score := self.baseline_score) is None or not self.spread:
            return None
        reach = 2 * self.spread
        if self.metric == "fid":
            return score * math.exp(-reach), score * math.exp(reach)
        return score - reach, score + reach

    def score(self, run: Run) -> float | None:
        return run.final(self.metric)

    def role(self, run: Run) -> str:
        return {self.candidate_spec: CANDIDATE, self.baseline_spec: BASELINE}.get(run.spec, "")

    def is_of_baseline(self, run: Run) -> bool:
        """Return whether the run tried the baseline's noise, perhaps under other searched settings."""
        return run.group == self.runs[0].group and self.baseline_spec is not None

    def ranked(self) -> list[Run]:
        """Return the trials from best to worst, and then those without a score."""
        return sorted(self.runs, key=lambda run: math.inf if (score := self.score(run)) is None else score)

    def rows(self) -> list[list[str]]:
        """Return a header, and then a row for each trial in the order of `ranked`."""
        body = [
            [str(run.number), run.spec, outcome(run, self.metric), self.role(run)] for run in self.ranked()
        ]
        return [["trial", "operator", metric_name(self.metric), "role"], *body]

    def family_rows(self) -> list[list[str]]:
        """Return a header, and then a row for each family, from the best to the worst."""
        body = []
        for family in dict.fromkeys(run.group for run in self.ranked() if not self.is_of_baseline(run)):
            best, *_ = runs = [run for run in self.ranked() if run.group == family]
            lost = sum(run.state in ("diverged", "failed") for run in runs)
            top = ["–", "–"] if self.score(best) is None else [str(best.number), outcome(best, self.metric)]
            body.append([family, str(len(runs)), str(lost), *top])
        return [["family", "trials", "failed or diverged", "best trial", metric_name(self.metric)], *body]


def outcome(run: Run, metric: str) -> str:
    """Return a run's score, or in one word why it has none."""
    if run.state == "complete":
        return words.figure(run.final(metric))
    return "unfinished" if run.state == "running" else run.state
