"""The report folder: a self-contained HTML page, its figures and tables, and files that repeat the job."""

import json
import platform
import shlex
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pyarrow import csv, parquet

from freqdiff.files import stamp, write_json
from freqdiff.noise.serialization import OPERATOR_FILE, write_operator
from freqdiff.report import plots, tables, words
from freqdiff.report.result import CANDIDATE_FILE, Result
from freqdiff.schema import yaml_text
from freqdiff.settings.sections import Settings
from freqdiff.training.records import Run

PACKAGES = "freqdiff torch torchvision torchmetrics diffusers ray optuna mlflow numpy pillow".split()  # noqa: SIM905
PAGE_FILE, OVERVIEW_FILE, VERDICT_FILE = "report.html", "overview.png", "verdict.json"
TRIALS_IN_A_NOTEBOOK = 5

STYLE = """body {font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 1em auto; padding: 0 1em;
background: white; color: #222} img {max-width: 100%} td, th {padding: 0 1.5em 0 0; text-align: left}"""


def write_report(result: Result, confirmations: Sequence[Run]) -> None:
    data, folder = result.protocol.images, result.report.parent
    figures = {"overview": plots.overview(result, data.spectrum() if data else None)}
    if data:
        figures["forward"] = plots.forward_process(result.compared, data.dataset.train[0])
    folder.mkdir(parents=True, exist_ok=True)
    pictures = {name: plots.save_figure(figure, folder / name) for name, figure in figures.items()}
    if result.trials:
        parquet.write_table(tables.runs_table(result.trials), folder / "trials.parquet")
        write_operator(result.operator, folder / OPERATOR_FILE)
        write_operator(result.candidate, folder / CANDIDATE_FILE)
    for stale in "seeds.csv", "table.tex":  # an earlier candidate's
        (folder / stale).unlink(missing_ok=True)
    if result.duels:
        csv.write_csv(tables.runs_table(confirmations), folder / "seeds.csv")
        (folder / "table.tex").write_text(tables.latex_table(result), encoding="utf-8")
    write_json(folder / VERDICT_FILE, verdict_json(result))
    (folder / PAGE_FILE).write_text(_page(result, **pictures), encoding="utf-8")


def repeat_files(dataset: str, settings: Settings, command: str, *flags: str) -> dict[str, str]:
    """Return the files that repeat a job. They list its settings in full, since a preset may change."""
    line = shlex.join(["freqdiff", command, "--dataset", dataset, *flags, "--settings", "settings.yaml"])
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    values = settings.model_dump(mode="json", exclude={"run"})
    if network := settings.own.network:
        values["own"]["network"] = Path(network).name  # The report holds a copy of its file.
    return {
        "repeat.sh": f'#!/bin/sh\ncd "$(dirname "$0")" && {line} "$@"\n',
        "settings.yaml": yaml_text(values),
        "versions.json": json.dumps(versions, indent=1) + "\n",
    }


def verdict_json(result: Result) -> dict[str, Any]:
    duels = [comparison.as_json() for comparison in result.duels]
    content = {"duels": duels, "real_images": dict(result.floors), "protocol": result.protocol.as_json()}
    return stamp("verdict", 2, content)


def notebook_view(result: Result) -> str:
    """Return the top of the report as HTML that has no style of its own, so that it suits any notebook."""
    overview = result.report.with_name(OVERVIEW_FILE)
    parts = _verdict(result, overview.read_bytes() if overview.exists() else None)
    parts += _trials(result, result.ranked_trials()[:TRIALS_IN_A_NOTEBOOK], "Best trials")
    # Without these classes, Jupyter would read the dollar signs in a name as mathematics.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *parts, tag("p", f"Report: {result.report}"), "</div>"])


def _page(result: Result, overview: bytes, forward: bytes | None = None) -> str:
    parts = _verdict(result, overview)
    if forward:
        parts += [tag("h2", "The forward process"), picture(forward, "one image at rising timesteps")]
    unscored = [run for run in result.trials if run.state != "complete"]
    return document(result.name, parts + _trials(result, result.ranked_trials() + unscored, "Trials"))


def _verdict(result: Result, overview: bytes | None) -> list[str]:
    lines = words.verdict_lines(result) + ([words.measured(result, "test")] if result.duels else [])
    parts = [tag("h2", f"Verdict at {result.protocol.budget}"), *(tag("p", line) for line in lines)]
    return parts + ([picture(overview, "scores, weights and samples")] if overview else [])


def _trials(result: Result, runs: Sequence[Run], title: str) -> list[str]:
    if not runs:
        return []
    rows = [(run.number, run.spec, words.outcome(run, result.metric)) for run in runs]
    header = "trial", "operator", result.metric.upper()
    return [tag("h2", title), tag("p", words.measured(result, "validation")), table(header, *rows)]


def tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def picture(png: bytes, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/png;base64,{b64encode(png).decode()}">'


def table(header: Sequence[object], *body: Sequence[object]) -> str:
    rows = [[tag("th", cell) for cell in header], *([tag("td", cell) for cell in row] for row in body)]
    return "\n".join(["<table>", *(f"<tr>{''.join(row)}</tr>" for row in rows), "</table>"])


def document(title: str, parts: Iterable[str]) -> str:
    head = f'<meta charset="utf-8">{tag("title", title)}<style>{STYLE}</style>'
    return "\n".join([f'<!doctype html>\n<html lang="en">{head}', tag("h1", title), *parts, "</html>\n"])
