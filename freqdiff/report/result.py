"""The result of a finished search or comparison. `Result.as_json` is what `--json` prints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from freqdiff.metrics.significance import Comparison, Scores, Verdict
from freqdiff.noise.nearest_offset import NearestOffset, nearest_offset
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import OPERATOR_FILE
from freqdiff.report import words
from freqdiff.system import without_secrets
from freqdiff.training.protocol import AnyProtocol
from freqdiff.training.records import WHITE, Run

WHITE_TITLE, INCUMBENT_TITLE = "white noise", "the holder of best"
CANDIDATE_FILE = "candidate.json"
# Models learnt too little if they close less than this share of the gap from untrained noise to real images.
LEAST_LEARNT = 0.1


def baseline_title(baseline: Operator) -> str:
    tuned = "tuned " if baseline.settings else ""
    return tuned + WHITE_TITLE if baseline.is_white else f"your {tuned}baseline"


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
    duels: list[Comparison]  # In a search, the first is the candidate against the baseline.
    samples: Mapping[str, Path]  # the sample grid of each operator that the report shows
    floors: Mapping[str, float]  # for each split, the score of real training images
    untrained: float | None  # the test score of Gaussian noise with the images' spectrum
    tracking_uri: str
    report: Path
    trials: list[Run] = field(default_factory=list)
    candidate_spec: str = WHITE
    baseline_spec: str = WHITE
    best_spec: str | None = None  # the incumbent after this search; None if the registry was unreachable
    best_origin: str = ""  # what identifies the incumbent's version in any copy of the registry
    axes: Sequence[Axis] = ()
    edges: Sequence[Edge] = ()
    skipped: Sequence[str] = ()  # the rivals that a time budget left no time for
    new_study: Callable[[], Any] | None = None  # builds the trials' Optuna study

    @property
    def operator(self) -> Operator:
        """Return the operator to train with, which is the baseline until another operator has beaten it."""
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
    def baseline(self) -> Operator:
        """Return the operator that the candidate was tested against, with any settings tuned for it."""
        return self._of_a_search(self.operators[self.baseline_spec])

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
    def loading_text(self) -> str:
        """Return a line of Python that loads `operator`, from its file if the registry was unreachable."""
        if self.best_spec:
            return words.loading_text(self.model_uri, self.tracking_uri)
        return words.loading_text(str(self.operator_file))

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
            return self.best_spec or self.baseline_spec
        met = next(
            (comparison for comparison in self.duels if comparison.rival_title == INCUMBENT_TITLE), None
        )
        return met.rival.operator if met and met.verdict != "better" else self.candidate_spec

    @property
    def baseline_title(self) -> str:
        return baseline_title(self.baseline)

    @property
    def baseline_trial(self) -> Run:
        return next(run for run in self.trials if run.spec == self.baseline_spec)

    @property
    def keeps_baseline(self) -> bool:
        return self.operator.same_noise_as(self.baseline)

    @property
    def nearest_offsets(self) -> dict[str, NearestOffset]:
        """Return the offset noise that is nearest to each winner, if the images' size is known."""
        if self.trials:
            winners = [] if self.keeps_baseline else [self.chosen_spec]
        else:
            winners = [c.challenger.operator for c in self.duels if c.verdict == "better"]
        size = self.protocol.size
        shaped = (spec for spec in winners if not self.operators[spec].is_white)
        return {spec: nearest_offset(self.operators[spec], size) for spec in shaped} if size else {}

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
        """Return the operators to show: a search's candidate and baseline, or all in a comparison."""
        searched = [self.candidate_spec, self.baseline_spec]
        specs = searched if self.trials else [side.operator for side in self.sides]
        return {spec: self.operators[spec] for spec in specs}

    def comparison_with(self, rival: str) -> Comparison | None:
        return next((comparison for comparison in self.duels if comparison.rival.operator == rival), None)

    def ranked_trials(self) -> list[Run]:
        return sorted((run for run in self.trials if run.state == "complete"), key=lambda run: run.score)

    def to_dataframe(self) -> Any:
        """Return the trials as a pandas DataFrame, with a column for each parameter, setting and score."""
        from freqdiff.report.tables import runs_table

        return runs_table(self._of_a_search(self.trials)).to_pandas().set_index("number")

    def to_optuna(self) -> Any:
        """Return the trials as an Optuna study. The baseline is left out, as it lies outside the space."""
        new_study = self._of_a_search(self.new_study)
        assert new_study
        return new_study()

    def as_json(self) -> dict[str, Any]:
        return (self._search_json() if self.trials else {}) | {
            "name": self.name,
            "duels": [comparison.as_json() for comparison in self.duels],
            "notes": self.notes,
            "nearest_offsets": {
                spec: {"strength": nearest.strength, "captured": nearest.captured}
                for spec, nearest in self.nearest_offsets.items()
            },
            "real_images": dict(self.floors),
            "protocol": self.protocol.as_json(),
            "tracking_uri": without_secrets(self.tracking_uri),
            "report": str(self.report),
        }

    def __repr__(self) -> str:
        return f"<Result {self.name}: {words.verdict_lines(self)[0]}>"

    def _repr_html_(self) -> str:
        from freqdiff.report.page import notebook_view

        return notebook_view(self)

    def _search_json(self) -> dict[str, Any]:
        texts = "operator", "operator_file", "candidate", "candidate_file", "verdict", "best", "model_uri"
        trials = [
            {"number": run.number, "state": run.state, "operator": run.spec}
            | {"fid": run.fid, "kid": run.kid, "score": run.score}
            for run in self.trials
        ]
        named = {name: (value := getattr(self, name)) and str(value) for name in texts}
        return named | {"baseline": self.baseline_spec, "trials": trials}

    def _of_a_search[Value](self, value: Value) -> Value:
        if not self.trials:
            raise AttributeError("only a search has this: a comparison's verdicts are in its `duels`.")
        return value
