"""All that a finished search or comparison has to say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from freqdiff.metrics.duel import Duel, Side
from freqdiff.metrics.statistics import Verdict
from freqdiff.noise.operator import Operator
from freqdiff.training.protocol import AnyProtocol
from freqdiff.training.run import Run

WHITE = "white"
WHITE_TITLE, HOLDER_TITLE = "white noise", "the holder of best"
CANDIDATE_FILE = "candidate.json"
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
    best: str | None = None  # the holder of `best` after this search, if the registry could be asked
    edges: Sequence[Edge] = ()
    untrained: float | None = None  # the test score of Gaussian noise with the images' spectrum

    @property
    def metric(self) -> str:
        return self.protocol.metric

    @property
    def verdict(self) -> Verdict:
        return self.duels[0].verdict if self.duels else "undecided"

    @property
    def chosen(self) -> str:
        """The operator to train with. It is the registry's `best`, or what these duels would make it."""
        if self.best:
            return self.best
        if self.verdict != "better":
            return WHITE
        holder = next((duel for duel in self.duels if duel.rival_title == HOLDER_TITLE), None)
        return holder.rival.spec if holder and holder.verdict != "better" else self.candidate

    @property
    def sides(self) -> list[Side]:
        return [side for duel in self.duels for side in (duel.challenger, duel.rival)]

    @property
    def best_mean(self) -> float | None:
        return min((side.mean for side in self.sides if side.mean is not None), default=None)

    @property
    def learnt_too_little(self) -> bool:
        if self.untrained is None or self.best_mean is None:
            return False
        return self.best_mean > self.untrained - LEAST_LEARNT * max(0, self.untrained - self.floors["test"])

    @property
    def compared(self) -> dict[str, Operator]:
        """The operators worth showing."""
        specs = [self.candidate, WHITE] if self.trials else [side.spec for side in self.sides]
        return {spec: self.operators[spec] for spec in specs}

    def duel_with(self, rival: str) -> Duel | None:
        return next((duel for duel in self.duels if duel.rival.spec == rival), None)

    def ranked_trials(self) -> list[Run]:
        complete = [run for run in self.trials if run.state == "complete"]
        return sorted(complete, key=lambda run: run.curves[self.metric][-1][1])
