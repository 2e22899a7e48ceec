"""The report folder: one self-contained page, with its figures and tables beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyarrow import csv, parquet

from freqdiff.files import stamp, write_json
from freqdiff.noise.forms import OPERATOR_FILE, write_operator
from freqdiff.report import plots, tables, words
from freqdiff.report.findings import CANDIDATE_FILE, Findings
from freqdiff.report.markup import document, picture, table, tag
from freqdiff.training.run import Run

PAGE_FILE, OVERVIEW_FILE, VERDICT_FILE = "report.html", "overview.png", "verdict.json"


def write_report(findings: Findings, confirmations: Sequence[Run], folder: Path) -> None:
    protocol = findings.protocol
    data = protocol.images
    figures = {"overview": plots.overview(findings, data.spectrum() if data else None)}
    if data:
        figures["forward"] = plots.forward_process(findings.compared, data.dataset.train[0])
    folder.mkdir(parents=True, exist_ok=True)
    pictures = {name: plots.save_figure(figure, folder / name) for name, figure in figures.items()}
    if findings.trials:
        parquet.write_table(tables.runs_table(findings.trials), folder / "trials.parquet")
        write_operator(findings.operators[findings.chosen], folder / OPERATOR_FILE)
        write_operator(findings.operators[findings.candidate], folder / CANDIDATE_FILE)
    if findings.duels:
        csv.write_csv(tables.runs_table(confirmations), folder / "seeds.csv")
        (folder / "table.tex").write_text(tables.latex_table(findings), encoding="utf-8")
    write_json(folder / VERDICT_FILE, verdict_json(findings))
    (folder / PAGE_FILE).write_text(_page(findings, **pictures), encoding="utf-8")


def verdict_json(findings: Findings) -> dict[str, Any]:
    duels = [duel.as_json() for duel in findings.duels]
    content = {"duels": duels, "real_images": dict(findings.floors), "protocol": findings.protocol.as_json()}
    return stamp("verdict", 2, content)


def _page(findings: Findings, overview: bytes, forward: bytes | None = None) -> str:
    parts = [tag("h2", f"Verdict at {findings.protocol.budget}")]
    parts += [tag("p", line) for line in words.verdict_lines(findings)]
    if findings.duels:
        parts.append(tag("p", words.measured(findings, "test")))
    parts.append(picture(overview, "scores, weights and samples"))
    if forward:
        parts += [tag("h2", "The forward process"), picture(forward, "one image at rising timesteps")]
    if findings.trials:
        unscored = [run for run in findings.trials if run.state != "complete"]
        rows = [
            (r.number, r.spec, words.outcome(r, findings.metric)) for r in findings.ranked_trials() + unscored
        ]
        parts += [tag("h2", "Trials"), tag("p", words.measured(findings, "validation"))]
        parts.append(table(("trial", "operator", findings.metric.upper()), *rows))
    return document(findings.name, parts)
