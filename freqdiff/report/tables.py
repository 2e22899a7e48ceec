"""Results as tables: Markdown to read, Parquet and CSV to analyse, and LaTeX to publish."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from freqdiff.metrics.significance import Comparison, Scores
from freqdiff.report import words
from freqdiff.report.result import Result
from freqdiff.terminal import change_text
from freqdiff.training.records import Run

LATEX_WORDS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


Cell = Scores | float | str | None


@dataclass(frozen=True)
class Sheet:
    heading: str
    rows: Sequence[Mapping[str, Cell]]

    def texts(self) -> list[list[str]]:
        """Return the header and then each row, as text."""

        def text(cell: Cell) -> str:
            return "–" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else str(cell)

        return [list(self.rows[0]), *([text(cell) for cell in row.values()] for row in self.rows)]

    def markdown(self) -> str:
        header, *body = (f"| {' | '.join(row)} |" for row in self.texts())
        return "\n".join([header, "|---" * len(self.rows[0]) + "|", *body])


def records(sheets: Sequence[Sheet]) -> list[dict[str, float | str | None]]:
    """Join sheets that share a first column. A `Scores` cell becomes two columns: its mean and `…_se`."""
    merged = []
    for parts in zip(*(sheet.rows for sheet in sheets), strict=True):
        record: dict[str, float | str | None] = {}
        for title, cell in (pair for part in parts for pair in part.items()):
            name = re.sub(r"[^a-z0-9]+", "_", title.lower().replace("γ", "gamma_").replace("%", "percent"))
            name = name.strip("_")
            record |= (
                {name: cell.mean, f"{name}_se": cell.error} if isinstance(cell, Scores) else {name: cell}
            )
        merged.append(record)
    return merged


def runs_table(runs: Sequence[Run]) -> pa.Table:
    rows = [
        {"number": run.number, "role": run.role, "split": run.split, "state": run.state, "operator": run.spec}
        | ({"condition": run.group} if run.role == "confirm" and run.group else {})
        | {"family": run.operator.name, **_parameters(run), "seed": run.seed, "seconds": run.seconds}
        | {name: run.final(name) for name in run.curves}
        for run in runs
    ]
    return table_of(rows)


def _parameters(run: Run) -> dict[str, float]:
    """Return the operator's parameters, prefixing any that a user's function named like a fixed column."""
    taken = {"number", "role", "split", "state", "operator", "family", "seed", "seconds", *run.curves}
    return {f"parameter_{name}" if name in taken else name: v for name, v in run.operator.values.items()}


def table_of(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Build a table with every column that any row has."""
    columns = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in columns})


def latex_table(result: Result) -> str:
    """Return a LaTeX table with one row for each comparison. It needs the booktabs package."""
    metric, comparison = result.metric.upper(), result.duels[0]
    tails = comparison.errors.shared_by(comparison.looks)
    caption = (
        f"{result.protocol.subject}, {result.protocol.budget}. "
        f"Each figure is the {words.mean_name(result.metric)} over shared seeds, "
        f"with Student's paired intervals that leave {words.percent(tails.false_loss)} below "
        f"and {words.percent(tails.false_win)} above. "
        f"{words.measured(result, 'test')}"
    )
    header = ["Operator", metric, "Against", metric, "Seeds", "Change", "Verdict"]
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(caption)}}}",
        r"\begin{tabular}{lrlrrrl}",
    ]
    lines += [
        r"\toprule",
        _row(header),
        r"\midrule",
        *(_row(_cells(comparison)) for comparison in result.duels),
    ]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _cells(comparison: Comparison) -> list[str]:
    def side(side: Scores) -> list[str]:
        if len(side.scores) < 2:
            return [_escaped(side.operator), "diverged"]
        note = f" ({side.diverged} diverged)" if side.diverged else ""
        return [_escaped(side.operator), words.figure(side.mean) + note]

    change = ""
    if gap := comparison.difference:
        change = "{} ({} to {})".format(
            *(change_text(comparison.metric, v) for v in (gap.estimate, gap.low, gap.high))
        )
    return [
        *side(comparison.challenger),
        *side(comparison.rival),
        str(comparison.seeds),
        _escaped(change),
        _escaped(comparison.verdict),
    ]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    return re.sub(r"[\\~^&%$#_{}]", lambda match: LATEX_WORDS.get(match[0], "\\" + match[0]), text)
