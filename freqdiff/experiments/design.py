"""What an experiment is: conditions to train under, and what it makes of their scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from freqdiff.data.bands import BandSettings
from freqdiff.report.sheet import Estimate, Sheet
from freqdiff.training.run import Report, Run
from freqdiff.training.trial import Task
from freqdiff.tuning.prepared import Way

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from freqdiff.training.protocol import Protocol


@dataclass(frozen=True)
class Arm:
    """One condition, which is trained once for each seed."""

    spec: str
    band: BandSettings = field(default_factory=BandSettings)
    more_ways: Mapping[str, Way] = field(default_factory=dict)  # by the prefix of their scores' names

    @property
    def group(self) -> str:
        return self.band.describe()


@dataclass(frozen=True)
class Results:
    protocol: "Protocol"
    runs: Sequence[Run]
    grids: Mapping[str, Path | None]  # by the run's name

    def of(self, arm: Arm) -> list[Run]:
        return [run for run in self.runs if (run.spec, run.group) == (arm.spec, arm.group)]

    def scores(self, arm: Arm, metric: str) -> list[float | None]:
        return [run.score(metric) for run in self.of(arm)]

    def estimate(self, arm: Arm, metric: str) -> Estimate | None:
        return Estimate.of(self.scores(arm, metric))

    def grid(self, arm: Arm) -> Path | None:
        """The first seed's samples, never the luckiest's."""
        return next((self.grids[run.name] for run in self.of(arm) if run.state == "complete"), None)


@dataclass(frozen=True)
class Outcome:
    sheets: Sequence[Sheet]
    notes: Sequence[str]
    figures: Mapping[str, "Figure"]


class Experiment(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    papers_dataset: ClassVar[str]

    @abstractmethod
    def arms(self, protocol: "Protocol | None") -> list[Arm]:
        """`protocol` is None for a plan, which is made before the images are read and only counts them."""

    @abstractmethod
    def outcome(self, results: Results) -> Outcome: ...


@dataclass(frozen=True)
class TasksByGroup:
    """All conditions in one Ray Tune experiment, so that no slot waits for the end of a condition."""

    tasks: Mapping[str, Task]

    def trial(self, run: Run) -> Iterator[Report]:
        return self.tasks[run.group].trial(run)
