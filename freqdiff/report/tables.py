"""Results as tables: Markdown to read, and Parquet and CSV to analyse."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv

from freqdiff.metrics.significance import Scores
from freqdiff.training.records import Run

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


def write_csv(table: pa.Table, path: Path) -> None:
    """Write a table as CSV. A spreadsheet would run text that begins like a formula, so that gets a quote."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    columns = {as_text(name): list(map(as_text, cells)) for name, cells in table.to_pydict().items()}
    csv.write_csv(pa.table(columns), path)
