"""The report folder: a self-contained HTML page, its figures and tables, and files that repeat the job."""

import json
import platform
import shlex
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pyarrow import parquet

from freqdiff.files import stamp, write_json
from freqdiff.noise.serialization import OPERATOR_FILE, write_operator
from freqdiff.report import captions, words
from freqdiff.report.drawings import FIGURES, OVERVIEW_FILE, write_figures
from freqdiff.report.latex import latex_table
from freqdiff.report.markup import columns, document, figure, paragraph, picture, table, tag, to_copy
from freqdiff.report.result import CANDIDATE_FILE, Result
from freqdiff.report.tables import runs_table, write_csv
from freqdiff.report.trials import Trials
from freqdiff.schema import yaml_text
from freqdiff.settings.sections import Settings
from freqdiff.system import without_logins
from freqdiff.terminal import some_of
from freqdiff.training.records import Run

PACKAGES = "freqdiff torch torchvision torchmetrics diffusers ray optuna mlflow numpy pillow".split()  # noqa: SIM905
PAGE_FILE, VERDICT_FILE = "report.html", "verdict.json"
TRIALS_IN_A_NOTEBOOK = 5


def write_report(result: Result, confirmations: Sequence[Run]) -> None:
    (folder := result.report.parent).mkdir(parents=True, exist_ok=True)
    # An earlier candidate's report may have had files that this one lacks.
    for stale in "seeds.csv", "table.tex", *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")):
        (folder / stale).unlink(missing_ok=True)
    pictures = write_figures(result, folder)
    if result.trials:
        parquet.write_table(runs_table(result.trials), folder / "trials.parquet")
        write_operator(result.operator, folder / OPERATOR_FILE)
        write_operator(result.candidate, folder / CANDIDATE_FILE)
    if result.duels:
        write_csv(runs_table(confirmations), folder / "seeds.csv")
        (folder / "table.tex").write_text(latex_table(result), encoding="utf-8")
    write_json(folder / VERDICT_FILE, verdict_json(result))
    (folder / PAGE_FILE).write_text(_page(result, pictures), encoding="utf-8")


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
    parts = [tag("h3", words.headline(result)), *_answer(result), *_evidence(result)]
    if (overview := result.report.with_name(OVERVIEW_FILE)).exists():
        parts.append(picture(overview.read_bytes(), "overview"))
    if result.trials:
        parts.append(table(*Trials.of(result).rows()[: 1 + TRIALS_IN_A_NOTEBOOK]))
        parts.append(tag("p", words.measured(result, "validation")))
    # Without these classes, Jupyter would read the dollar signs in a name as mathematics.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *parts, tag("p", f"Report: {result.report}"), "</div>"])


def trial_section(trials: Trials, plot: bytes, measured: str) -> list[str]:
    """Return the trials' figure beside their tables, and why any of them has no score."""
    tables = [table(*trials.family_rows())] if len(trials.families) > 1 else []
    marked = [place for place, run in enumerate(trials.ranked()) if trials.role(run)]
    tables += [table(*trials.rows(), marked=marked), tag("small", measured)]
    drawn = figure(plot, "trials", captions.of_trials(trials))
    return [tag("h2", "Trials"), columns([drawn], tables), *causes(trials.runs)]


def causes(runs: Sequence[Run]) -> list[str]:
    """Return a paragraph for each distinct error, which names the runs that it ended."""
    ended: dict[str, list[str]] = {}
    for run in runs:
        if run.error:
            cause = f"{run.state}: {without_logins(run.error)}"
            ended.setdefault(cause, []).append(f"{run.role} {run.number}")
    return [paragraph(f"{some_of(names).capitalize()} {cause}") for cause, names in ended.items()]


def _page(result: Result, pictures: Mapping[str, bytes]) -> str:
    def section(title: str, name: str, caption: Callable[[Result], str]) -> list[str]:
        return [tag("h2", title), figure(pictures[name], name, caption(result))] if name in pictures else []

    confirmation = section("Confirmation", "confirmation", captions.of_seeds) or [tag("h2", "Confirmation")]
    sections = [
        confirmation + _evidence(result),
        section("Samples", "samples", captions.of_samples),
        section("The noise", "noise", captions.of_noise),
        section("The forward process", "forward", captions.of_forward),
    ]
    parts = [*_answer(result), columns(*sections)]
    if result.trials:
        parts += trial_section(Trials.of(result), pictures["trials"], words.measured(result, "validation"))
    title = f"{result.name}: {result.protocol.subject}, {result.protocol.budget}"
    return document(title, parts, words.headline(result))


def _answer(result: Result) -> list[str]:
    """Return the operator to train with, the line that loads it, and what to know before using it."""
    notes = [tag("aside", note) for note in result.notes]
    if not result.trials:
        return notes
    loading = "Load it in Python."
    if result.best_spec:
        loading += f" A later search may change what this loads. The report's {OPERATOR_FILE} never changes."
    return [to_copy([("The operator to use", result.chosen_spec), (loading, result.loading_text)]), *notes]


def _evidence(result: Result) -> list[str]:
    sentences = [paragraph(line) for line in words.evidence(result) if line not in result.notes]
    return sentences + ([tag("small", words.measured(result, "test"))] if result.duels else [])
