"""Tables of estimates, as Markdown to read and as columns to analyse."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error over seeds
    seeds: int
    diverged: int = 0

    @classmethod
    def of(cls, scores: Sequence[float | None]) -> Self | None:
        """None stands for a seed that diverged, and for too few to show a spread."""
        finished = [score for score in scores if score is not None]
        if len(finished) < 2:
            return None
        error = statistics.stdev(finished) / len(finished) ** 0.5
        return cls(statistics.fmean(finished), error, len(finished), len(scores) - len(finished))

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.error:.2g}" + f" ({self.diverged} diverged)" * bool(self.diverged)


Cell = Estimate | float | str | None


@dataclass(frozen=True)
class Sheet:
    heading: str
    rows: Sequence[Mapping[str, Cell]]

    def texts(self) -> list[list[str]]:
        """The header, then each row."""

        def text(cell: Cell) -> str:
            return "–" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else str(cell)

        return [list(self.rows[0]), *([text(cell) for cell in row.values()] for row in self.rows)]

    def markdown(self) -> str:
        header, *body = (f"| {' | '.join(row)} |" for row in self.texts())
        return "\n".join([header, "|---" * len(self.rows[0]) + "|", *body])


def records(sheets: Sequence[Sheet]) -> list[dict[str, float | str | None]]:
    """Sheets with the same first column side by side. An estimate takes two columns, the second `…_se`."""
    merged = []
    for parts in zip(*(sheet.rows for sheet in sheets), strict=True):
        record: dict[str, float | str | None] = {}
        for title, cell in (pair for part in parts for pair in part.items()):
            name = re.sub(r"[^a-z0-9]+", "_", title.lower().replace("γ", "gamma_").replace("%", "percent"))
            name = name.strip("_")
            record |= (
                {name: cell.mean, f"{name}_se": cell.error} if isinstance(cell, Estimate) else {name: cell}
            )
        merged.append(record)
    return merged
