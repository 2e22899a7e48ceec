"""The parts that all experiments share: their conditions, their interface and their written results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from matplotlib.figure import Figure

from freqdiff.data.bands import BandSettings
from freqdiff.metrics.significance import Scores, on_test_scale
from freqdiff.report import markup, tables, words
from freqdiff.report.figures import save_figure
from freqdiff.report.page import PAGE_FILE
from freqdiff.report.tables import Sheet, records
from freqdiff.system import without_secrets
from freqdiff.training.postprocessing import EvalSpec
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Report, Run
from freqdiff.training.trial import Task


@dataclass(frozen=True)
class Arm:
    """One experimental condition, which is trained once for each seed."""

    spec: str
    band: BandSettings = field(default_factory=BandSettings)
    # Further evaluations of the same samples, keyed by the prefix of their score names.
    extra_evals: Mapping[str, EvalSpec] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return self.band.describe()

    def among(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if (run.spec, run.group) == (self.spec, self.group)]

    def scores(self, runs: Sequence[Run], metric: str, scale: str = "") -> Scores | None:
        """Return the seeds' scores, or None if fewer than two seeds finished.

        If `scale` names a metric, the scores are put on the scale that it is tested on (logs for FID).
        """
        values = [run.final(metric) for run in self.among(runs)]
        found = Scores.of([None if value is None else on_test_scale(scale, value) for value in values])
        return found if found.seeds > 1 else None


@dataclass(frozen=True)
class Reproduction:
    """An experiment's tables, notes and figures. The command fills in `folder` and `tracking_uri`."""

    title: str
    sheets: Sequence[Sheet] = field(repr=False)
    notes: list[str]
    figures: Mapping[str, Figure] = field(repr=False)
    caption: str = field(default="", repr=False)  # how to read the figures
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
        return {
            "rows": self.rows,
            "notes": self.notes,
            "files": files,
            "tracking_uri": without_secrets(self.tracking_uri),
        }

    def write(self, name: str, runs: Sequence[Run]) -> None:
        (folder := self.folder).mkdir(parents=True, exist_ok=True)
        figures = [
            markup.figure(save_figure(figure, folder / stem), stem, self.caption)
            for stem, figure in self.figures.items()
        ]
        parts = [markup.columns(figures, [markup.paragraph(note) for note in self.notes])]
        for sheet in self._to_read:
            parts += [markup.tag("h2", sheet.heading), markup.table(*sheet.texts())]
        (folder / PAGE_FILE).write_text(markup.document(self.title, parts), encoding="utf-8")
        pictures = "".join(f"\n![{stem}]({stem}.png)\n\n{self.caption}\n" for stem in self.figures)
        (folder / f"{name}.md").write_text(self.markdown + pictures, encoding="utf-8")
        tables.write_csv(tables.table_of(self.rows), folder / f"{name}.csv")
        if runs:
            tables.write_csv(tables.runs_table(runs), folder / "seeds.csv")

    @property
    def _to_read(self) -> list[Sheet]:
        """Return the sheets to display. One with no heading is a figure's data, and goes only to the CSV."""
        return [sheet for sheet in self.sheets if sheet.heading]


class Experiment(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    papers_dataset: ClassVar[str]

    @abstractmethod
    def arms(self, protocol: Protocol | None) -> list[Arm]:
        """Return the conditions. `protocol` is None when planning, before the images have been read."""

    @abstractmethod
    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        """Turn the runs into tables and figures. `grids` maps each run's name to its sample grid."""


@dataclass(frozen=True)
class TasksByGroup:
    """Sends each run to its condition's task, so all share one phase and no worker idles."""

    tasks: Mapping[str, Task]

    def trial(self, run: Run) -> Iterator[Report]:
        return self.tasks[run.group].trial(run)
