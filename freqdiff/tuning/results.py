"""What the jobs return. `as_json` is what `--json` prints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from freqdiff.metrics.duel import Duel
from freqdiff.metrics.statistics import Verdict
from freqdiff.noise.forms import OPERATOR_FILE
from freqdiff.noise.operator import Operator
from freqdiff.report import words
from freqdiff.report.findings import CANDIDATE_FILE, Findings
from freqdiff.training.run import Run, State


@dataclass(frozen=True)
class TrialResult:
    number: int
    state: State
    operator: Operator
    fid: float | None
    kid: float | None
    score: float | None  # what the search minimised

    @classmethod
    def of(cls, run: Run, findings: Findings) -> Self:
        scores = (run.score(name) if name in run.curves else None for name in ("fid", "kid", findings.metric))
        return cls(run.number, run.state, findings.operators[run.spec], *scores)


@dataclass(frozen=True)
class Comparison:
    findings: Findings = field(repr=False)
    tracking_uri: str
    report: Path

    @property
    def duels(self) -> list[Duel]:
        return list(self.findings.duels)

    @property
    def notes(self) -> list[str]:
        return words.limits(self.findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.findings.name,
            "duels": [duel.as_json() for duel in self.duels],
            "notes": self.notes,
            "real_images": dict(self.findings.floors),
            "protocol": self.findings.protocol.as_json(),
            "tracking_uri": self.tracking_uri,
            "report": str(self.report),
        }


@dataclass(frozen=True)
class SearchResult(Comparison):
    model_uri: str

    @property
    def operator(self) -> Operator:
        """The one to train with, which is white noise until something has beaten it."""
        return self.findings.operators[self.findings.chosen]

    @property
    def operator_file(self) -> Path:
        return self.report.with_name(OPERATOR_FILE)

    @property
    def candidate(self) -> Operator:
        """The search's challenger, which `verdict` is about."""
        return self.findings.operators[self.findings.candidate]

    @property
    def candidate_file(self) -> Path:
        return self.report.with_name(CANDIDATE_FILE)

    @property
    def best(self) -> Operator | None:
        """What `model_uri` loads, or None if the tracking server could not be reached."""
        return self.operator if self.findings.best else None

    @property
    def verdict(self) -> Verdict:
        return self.findings.verdict

    @property
    def trials(self) -> list[TrialResult]:
        return [TrialResult.of(run, self.findings) for run in self.findings.trials]

    def as_json(self) -> dict[str, Any]:
        return {
            "operator": str(self.operator),
            "operator_file": str(self.operator_file),
            "candidate": str(self.candidate),
            "candidate_file": str(self.candidate_file),
            "verdict": self.verdict,
            "best": self.best and str(self.best),
            "model_uri": self.model_uri,
            "trials": [vars(trial) | {"operator": str(trial.operator)} for trial in self.trials],
            **super().as_json(),
        }


@dataclass(frozen=True)
class Evaluation:
    fid: float
    kid: float
    precision: float
    recall: float
    spectrum_error: float
    real_images: dict[str, float]  # the same metrics for as many real training images
    measured: str

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))
