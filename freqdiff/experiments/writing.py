"""An experiment's outcome as files."""

from collections.abc import Sequence
from pathlib import Path

from pyarrow import csv

from freqdiff.experiments.design import Outcome
from freqdiff.report import markup, tables, words
from freqdiff.report.page import PAGE_FILE
from freqdiff.report.plots import save_figure
from freqdiff.report.sheet import Sheet, records
from freqdiff.training.run import Run


def markdown(outcome: Outcome, title: str) -> str:
    sheets = [f"## {sheet.heading}\n\n{sheet.markdown()}" for sheet in _to_read(outcome)]
    return "\n\n".join([f"# {words.plain(title)}", *sheets, *outcome.notes]) + "\n"


def write_outcome(outcome: Outcome, name: str, title: str, runs: Sequence[Run], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parts = [
        markup.picture(save_figure(figure, folder / stem), stem) for stem, figure in outcome.figures.items()
    ]
    for sheet in _to_read(outcome):
        parts += [markup.tag("h2", sheet.heading), markup.table(*sheet.texts())]
    parts += [markup.tag("p", note) for note in outcome.notes]
    (folder / PAGE_FILE).write_text(markup.document(title, parts), encoding="utf-8")
    pictures = "".join(f"\n![{stem}]({stem}.png)\n" for stem in outcome.figures)
    (folder / f"{name}.md").write_text(markdown(outcome, title) + pictures, encoding="utf-8")
    csv.write_csv(tables.table_of(records(outcome.sheets)), folder / f"{name}.csv")
    if runs:
        csv.write_csv(tables.runs_table(runs), folder / "seeds.csv")


def _to_read(outcome: Outcome) -> list[Sheet]:
    """A sheet with no heading is a figure's data, which goes only into the CSV."""
    return [sheet for sheet in outcome.sheets if sheet.heading]
