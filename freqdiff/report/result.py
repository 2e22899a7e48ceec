"""All that a finished search or comparison has to say. `as_json` is what `--json` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from freqdiff.metrics.significance import Comparison, Scores, Verdict
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import OPERATOR_FILE
from freqdiff.report import words
from freqdiff.training.protocol import AnyProtocol
from freqdiff.training.records import WHITE, Run

WHITE_TITLE, INCUMBENT_TITLE = "white noise", "the holder of best"
CANDIDATE_FILE = "candidate.json"
Value = TypeVar("Value")
LEAST_LEARNT = 0.1  # of the way from untrained noise to real images


@dataclass(frozen=True)
class Axis:
    """A parameter that a search varied."""

    family: str
    parameter: str
    log: bool


@dataclass(frozen=True)
class Edge:
    """A bound of the space that the candidate lies at."""

    parameter: str
    bound: str  # `low` or `high`
    value: float


@dataclass(frozen=True, repr=False)
class Result:
    """A comparison has no trials, and so lacks what is about a candidate."""

    name: str
    protocol: AnyProtocol
    operators: Mapping[str, Operator]  # by spec, each with the size and recipe that it was tried under
    duels: list[Comparison]  # in a search, the first is the candidate against white noise
    samples: Mapping[str, Path]  # a grid for each operator worth showing
    floors: Mapping[str, float]  # for each split, the score of real training images
    untrained: float | None  # the test score of Gaussian noise with the images' spectrum
    tracking_uri: str
    report: Path
    trials: list[Run] = field(default_factory=list)
    candidate_spec: str = WHITE
    best_spec: str | None = None  # the incumbent after this search, if the registry could be asked
    axes: Sequence[Axis] = ()
    edges: Sequence[Edge] = ()

    @property
    def operator(self) -> Operator:
        """The one to train with, which is white noise until something has beaten it."""
        return self._of_a_search(self.operators[self.chosen_spec])

    @property
    def operator_file(self) -> Path:
        return self._of_a_search(self.report.with_name(OPERATOR_FILE))

    @property
    def candidate(self) -> Operator:
        """The search's challenger, which `verdict` is about."""
        return self._of_a_search(self.operators[self.candidate_spec])

    @property
    def candidate_file(self) -> Path:
        return self._of_a_search(self.report.with_name(CANDIDATE_FILE))

    @property
    def verdict(self) -> Verdict:
        return self._of_a_search(self.duels[0].verdict if self.duels else "undecided")

    @property
    def best(self) -> Operator | None:
        """What `model_uri` loads, or None if the tracking server could not be reached."""
        return self._of_a_search(self.operator if self.best_spec else None)

    @property
    def model_uri(self) -> str:
        return self._of_a_search(f"models:/{self.protocol.name}@best")

    @property
    def notes(self) -> list[str]:
        return words.limits(self)

    @property
    def metric(self) -> str:
        return self.protocol.metric

    @property
    def chosen_spec(self) -> str:
        """The registry's `best`, or what these comparisons would make it."""
        if self.best_spec or not self.trials or self.verdict != "better":
            return self.best_spec or WHITE
        met = next(
            (comparison for comparison in self.duels if comparison.rival_title == INCUMBENT_TITLE), None
        )
        return met.rival.operator if met and met.verdict != "better" else self.candidate_spec

    @property
    def sides(self) -> list[Scores]:
        return [side for comparison in self.duels for side in (comparison.challenger, comparison.rival)]

    @property
    def best_mean(self) -> float | None:
        return min((side.mean for side in self.sides if side.scores), default=None)

    @property
    def learnt_too_little(self) -> bool:
        if self.untrained is None or self.best_mean is None:
            return False
        return self.best_mean > self.untrained - LEAST_LEARNT * max(0, self.untrained - self.floors["test"])

    @property
    def compared(self) -> dict[str, Operator]:
        """The operators worth showing."""
        specs = [self.candidate_spec, WHITE] if self.trials else [side.operator for side in self.sides]
        return {spec: self.operators[spec] for spec in specs}

    def comparison_with(self, rival: str) -> Comparison | None:
        return next((comparison for comparison in self.duels if comparison.rival.operator == rival), None)

    def ranked_trials(self) -> list[Run]:
        return sorted((run for run in self.trials if run.state == "complete"), key=lambda run: run.score)

    def as_json(self) -> dict[str, Any]:
        return (self._search_json() if self.trials else {}) | {
            "name": self.name,
            "duels": [comparison.as_json() for comparison in self.duels],
            "notes": self.notes,
            "real_images": dict(self.floors),
            "protocol": self.protocol.as_json(),
            "tracking_uri": self.tracking_uri,
            "report": str(self.report),
        }

    def __repr__(self) -> str:
        return f"<Result {self.name}: {words.verdict_lines(self)[0]}>"

    def _search_json(self) -> dict[str, Any]:
        texts = "operator", "operator_file", "candidate", "candidate_file", "verdict", "best", "model_uri"
        trials = [
            {"number": run.number, "state": run.state, "operator": run.spec}
            | {"fid": run.fid, "kid": run.kid, "score": run.score}
            for run in self.trials
        ]
        return {name: (value := getattr(self, name)) and str(value) for name in texts} | {"trials": trials}

    def _of_a_search(self, value: Value) -> Value:
        if not self.trials:
            raise AttributeError("only a search has this: a comparison's verdicts are in its `duels`.")
        return value
