"""The result of a finished search or comparison. `Result.as_json` is what `--json` prints."""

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
# Models learnt too little if they close less than this share of the gap from untrained noise to real images.
LEAST_LEARNT = 0.1


@dataclass(frozen=True)
class Axis:
    """A parameter that a search varied."""

    family: str
    parameter: str
    log: bool


@dataclass(frozen=True)
class Edge:
    """A bound of the search space that the candidate lies at or near."""

    parameter: str
    bound: str  # `low` or `high`
    value: float


@dataclass(frozen=True, repr=False)
class Result:
    """The outcome of a search or comparison. Properties such as `candidate` raise for a comparison."""

    name: str
    protocol: AnyProtocol
    # Operators are keyed by spec, and each records the size and recipe that it was tried under.
    operators: Mapping[str, Operator]
    duels: list[Comparison]  # In a search, the first is the candidate against white noise.
    samples: Mapping[str, Path]  # the sample grid of each operator that the report shows
    floors: Mapping[str, float]  # for each split, the score of real training images
    untrained: float | None  # the test score of Gaussian noise with the images' spectrum
    tracking_uri: str
    report: Path
    trials: list[Run] = field(default_factory=list)
    candidate_spec: str = WHITE
    best_spec: str | None = None  # the incumbent after this search; None if the registry was unreachable
    axes: Sequence[Axis] = ()
    edges: Sequence[Edge] = ()
    skipped: Sequence[str] = ()  # the rivals that a time budget left no time for

    @property
    def operator(self) -> Operator:
        """Return the operator to train with, which is white noise until another operator has beaten it."""
        return self._of_a_search(self.operators[self.chosen_spec])

    @property
    def operator_file(self) -> Path:
        return self._of_a_search(self.report.with_name(OPERATOR_FILE))

    @property
    def candidate(self) -> Operator:
        """Return the operator that the search put forward, which `verdict` is about."""
        return self._of_a_search(self.operators[self.candidate_spec])

    @property
    def candidate_file(self) -> Path:
        return self._of_a_search(self.report.with_name(CANDIDATE_FILE))

    @property
    def verdict(self) -> Verdict:
        return self._of_a_search(self.duels[0].verdict if self.duels else "undecided")

    @property
    def best(self) -> Operator | None:
        """Return the operator that `model_uri` loads, or None if the tracking server was unreachable."""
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
        """Return the spec of the registry's `best` or, if unknown, the one that these comparisons imply."""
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
        """Return the operators to show: a search's candidate and white noise, or all in a comparison."""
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
