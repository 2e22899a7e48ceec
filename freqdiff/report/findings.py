"""All that a finished search or comparison has to say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from freqdiff.metrics.duel import Duel
from freqdiff.metrics.statistics import Verdict
from freqdiff.noise.operator import Operator
from freqdiff.training.protocol import AnyProtocol
from freqdiff.training.run import Run

WHITE = "white"


@dataclass(frozen=True)
class Axis:
    """A parameter that a search varied."""

    family: str
    parameter: str
    log: bool


@dataclass(frozen=True)
class Findings:
    name: str
    protocol: AnyProtocol
    operators: Mapping[str, Operator]  # by spec, each with the size it was tried at
    duels: Sequence[Duel]  # in a search, the first is the candidate against white noise
    samples: Mapping[str, Path]  # a grid for each operator worth showing
    floors: Mapping[str, float]  # for each split, the score of real training images
    candidate: str = WHITE
    trials: Sequence[Run] = ()
    axes: Sequence[Axis] = ()

    @property
    def metric(self) -> str:
        return self.protocol.metric

    @property
    def verdict(self) -> Verdict:
        return self.duels[0].verdict if self.duels else "undecided"

    @property
    def compared(self) -> dict[str, Operator]:
        """The operators worth showing."""
        specs = (
            [self.candidate, WHITE]
            if self.trials
            else [s.spec for d in self.duels for s in (d.challenger, d.rival)]
        )
        return {spec: self.operators[spec] for spec in specs}

    def duel_with(self, rival: str) -> Duel | None:
        return next((duel for duel in self.duels if duel.rival.spec == rival), None)

    def ranked_trials(self) -> list[Run]:
        complete = [run for run in self.trials if run.state == "complete"]
        return sorted(complete, key=lambda run: run.curves[self.metric][-1][1])
