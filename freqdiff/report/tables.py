"""The findings as tables: Parquet and CSV to analyse, LaTeX to publish."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from freqdiff.metrics.duel import Duel, Side
from freqdiff.report import words
from freqdiff.report.findings import Findings
from freqdiff.training.run import Run

LATEX_WORDS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def runs_table(runs: Sequence[Run]) -> pa.Table:
    rows = [
        {"number": run.number, "role": run.role, "split": run.split, "state": run.state, "operator": run.spec}
        | ({"condition": run.group} if run.role == "confirm" and run.group else {})
        | {"family": run.operator.name, **_parameters(run), "seed": run.seed, "seconds": run.seconds}
        | {name: run.score(name) for name in run.curves}
        for run in runs
    ]
    return table_of(rows)


def _parameters(run: Run) -> dict[str, float]:
    """A user's function may call a parameter what we call a column."""
    taken = {"number", "role", "split", "state", "operator", "family", "seed", "seconds", *run.curves}
    return {f"parameter_{name}" if name in taken else name: v for name, v in run.operator.parameters.items()}


def table_of(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """With every column that any row has."""
    columns = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in columns})


def latex_table(findings: Findings) -> str:
    """One row a duel. Needs the booktabs package."""
    metric, duel = findings.metric.upper(), findings.duels[0]
    tails = duel.errors.shared_by(duel.looks)
    caption = (
        f"{findings.protocol.subject}, {findings.protocol.budget}. "
        f"Each figure is the {words.mean_name(findings.metric)} over shared seeds, "
        f"with Student's paired intervals that leave {words.percent(tails.false_loss)} below "
        f"and {words.percent(tails.false_win)} above. "
        f"{words.measured(findings, 'test')}"
    )
    header = ["Operator", metric, "Against", metric, "Seeds", "Change", "Verdict"]
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(caption)}}}",
        r"\begin{tabular}{lrlrrrl}",
    ]
    lines += [r"\toprule", _row(header), r"\midrule", *(_row(_cells(duel)) for duel in findings.duels)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _cells(duel: Duel) -> list[str]:
    def side(side: Side) -> list[str]:
        if len(side.scores) < 2:
            return [_escaped(side.spec), "diverged"]
        note = f" ({side.diverged} diverged)" * bool(side.diverged)
        return [_escaped(side.spec), words.figure(side.mean) + note]

    change = ""
    if gap := duel.difference:
        change = "{} ({} to {})".format(
            *(words.change(duel.metric, v) for v in (gap.estimate, gap.low, gap.high))
        )
    return [
        *side(duel.challenger),
        *side(duel.rival),
        str(duel.seeds),
        _escaped(change),
        _escaped(duel.verdict),
    ]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    return re.sub(r"[\\~^&%$#_{}]", lambda match: LATEX_WORDS.get(match[0], "\\" + match[0]), text)
