"""What an experiment is: conditions to train under, and what it makes of their scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from matplotlib.figure import Figure
from pyarrow import csv

from freqdiff.data.bands import BandSettings
from freqdiff.metrics.significance import Scores, on_test_scale
from freqdiff.report import page, tables, words
from freqdiff.report.page import PAGE_FILE
from freqdiff.report.plots import save_figure
from freqdiff.report.tables import Sheet, records
from freqdiff.training.postprocessing import EvalSpec
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Report, Run
from freqdiff.training.trial import Task


@dataclass(frozen=True)
class Arm:
    """One condition, which is trained once for each seed."""

    spec: str
    band: BandSettings = field(default_factory=BandSettings)
    extra_evals: Mapping[str, EvalSpec] = field(default_factory=dict)  # by the prefix of their scores' names

    @property
    def group(self) -> str:
        return self.band.describe()

    def among(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if (run.spec, run.group) == (self.spec, self.group)]

    def scores(self, runs: Sequence[Run], metric: str, scale: str = "") -> Scores | None:
        """On the test scale of the metric `scale`, if given. None if fewer than two seeds finished."""
        values = [run.final(metric) for run in self.among(runs)]
        found = Scores.of([None if value is None else on_test_scale(scale, value) for value in values])
        return found if found.seeds > 1 else None


@dataclass(frozen=True)
class Reproduction:
    """What an experiment found. The command adds where it is kept."""

    title: str
    sheets: Sequence[Sheet] = field(repr=False)
    notes: list[str]
    figures: Mapping[str, Figure] = field(repr=False)
    folder: Path = Path()
    tracking_uri: str = ""

    @property
    def rows(self) -> list[dict[str, Any]]:
        return records(self.sheets)

    @property
    def markdown(self) -> str:
        sheets = [f"## {sheet.heading}\n\n{sheet.markdown()}" for sheet in self._to_read]
        return "\n\n".join([f"# {words.plain(self.title)}", *sheets, *self.notes]) + "\n"

    def as_json(self) -> dict[str, Any]:
        files = sorted(str(path) for path in self.folder.iterdir())
        return {"rows": self.rows, "notes": self.notes, "files": files, "tracking_uri": self.tracking_uri}

    def write(self, name: str, runs: Sequence[Run]) -> None:
        (folder := self.folder).mkdir(parents=True, exist_ok=True)
        parts = [
            page.picture(save_figure(figure, folder / stem), stem) for stem, figure in self.figures.items()
        ]
        for sheet in self._to_read:
            parts += [page.tag("h2", sheet.heading), page.table(*sheet.texts())]
        parts += [page.tag("p", note) for note in self.notes]
        (folder / PAGE_FILE).write_text(page.document(self.title, parts), encoding="utf-8")
        pictures = "".join(f"\n![{stem}]({stem}.png)\n" for stem in self.figures)
        (folder / f"{name}.md").write_text(self.markdown + pictures, encoding="utf-8")
        csv.write_csv(tables.table_of(self.rows), folder / f"{name}.csv")
        if runs:
            csv.write_csv(tables.runs_table(runs), folder / "seeds.csv")

    @property
    def _to_read(self) -> list[Sheet]:
        """A sheet with no heading is a figure's data, which goes only into the CSV."""
        return [sheet for sheet in self.sheets if sheet.heading]


class Experiment(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    papers_dataset: ClassVar[str]

    @abstractmethod
    def arms(self, protocol: Protocol | None) -> list[Arm]:
        """`protocol` is None for a plan, which is made before the images are read and only counts them."""

    @abstractmethod
    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        """`grids` holds each run's samples, by its name."""


@dataclass(frozen=True)
class TasksByGroup:
    """All conditions in one Ray Tune experiment, so that no slot waits for the end of a condition."""

    tasks: Mapping[str, Task]

    def trial(self, run: Run) -> Iterator[Report]:
        return self.tasks[run.group].trial(run)
