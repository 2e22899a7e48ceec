"""The report folder: one self-contained page, with its figures and tables beside it."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from pyarrow import csv, parquet

from freqdiff.data.spectrum import Spectrum
from freqdiff.files import stamp, write_json
from freqdiff.noise.forms import OPERATOR_FILE, parse_operator, write_operator
from freqdiff.report import plots, tables, words
from freqdiff.report.findings import Findings
from freqdiff.training.run import Run

PAGE_FILE, OVERVIEW_FILE, VERDICT_FILE = "report.html", "overview.png", "verdict.json"
STYLE = """body {font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 1em auto; padding: 0 1em;
background: white; color: #222} img {max-width: 100%} td, th {padding: 0 1.5em 0 0; text-align: left}"""


def write_report(findings: Findings, confirmations: Sequence[Run], folder: Path) -> None:
    dataset = findings.protocol.dataset
    figures = {
        "overview": plots.overview(findings, Spectrum.of(dataset)),
        "forward": plots.forward_process(list(findings.samples), dataset.train[0]),
    }
    pictures = {name: plots.png(figure) for name, figure in figures.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        (folder / f"{name}.png").write_bytes(pictures[name])
        figure.set_layout_engine("none")  # keeps the layout just found, which is half the work
        figure.savefig(folder / f"{name}.pdf")
    if findings.trials:
        parquet.write_table(tables.runs_table(findings.trials), folder / "trials.parquet")
        write_operator(parse_operator(findings.candidate), folder / OPERATOR_FILE)
    if findings.duels:
        csv.write_csv(tables.runs_table(confirmations), folder / "seeds.csv")
        (folder / "table.tex").write_text(tables.latex_table(findings), encoding="utf-8")
    write_json(folder / VERDICT_FILE, verdict_json(findings))
    (folder / PAGE_FILE).write_text(_page(findings, **pictures), encoding="utf-8")


def verdict_json(findings: Findings) -> dict[str, Any]:
    duels = [duel.as_json() for duel in findings.duels]
    content = {"duels": duels, "real_images": dict(findings.floors), "protocol": findings.protocol.as_json()}
    return stamp("verdict", 1, content)


def _page(findings: Findings, overview: bytes, forward: bytes) -> str:
    def tag(name: str, text: object) -> str:
        return f"<{name}>{escape(str(text))}</{name}>"

    def picture(png: bytes, alt: str) -> str:
        return f'<img alt="{alt}" src="data:image/png;base64,{b64encode(png).decode()}">'

    def row(cell: str, *values: object) -> str:
        return f"<tr>{''.join(tag(cell, value) for value in values)}</tr>"

    parts = [tag("h1", findings.name), tag("h2", f"Verdict at {words.budget(findings)}")]
    parts += [tag("p", line) for line in words.verdict_lines(findings)]
    if findings.duels:
        parts.append(tag("p", words.measurement(findings, "test")))
    parts += [picture(overview, "scores, weights and samples"), tag("h2", "The forward process")]
    parts.append(picture(forward, "one image at rising timesteps"))
    if findings.trials:
        parts += [tag("h2", "Trials"), tag("p", words.measurement(findings, "validation")), "<table>"]
        parts.append(row("th", "trial", "operator", findings.metric.upper()))
        unscored = [run for run in findings.trials if run.state != "complete"]
        for run in findings.ranked_trials() + unscored:
            parts.append(row("td", run.number, run.spec, words.outcome(run, findings.metric)))
        parts.append("</table>")
    head = f'<meta charset="utf-8">{tag("title", findings.name)}<style>{STYLE}</style>'
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n"
