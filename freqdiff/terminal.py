"""Progress bars and message helpers. Output goes to stderr, so that stdout holds only results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Markup is off because users' file names may contain square brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_MOST_NAMED = 10


@dataclass(frozen=True)
class Download:
    """A download, described so that it can be announced before it starts."""

    what: str
    source: str
    size_bytes: int
    licence: str
    bound: str = ""  # words such as "at most ", if the size is not yet known

    def __str__(self) -> str:
        return f"{self.what} from {self.source} ({self.bound}{decimal(self.size_bytes)}; {self.licence})"


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. The bar is drawn on terminals only."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


def announce(lines: Mapping[str, str], title: str = "Plan") -> None:
    console.print(title, style="bold")
    for topic, text in lines.items():
        console.print(f"  {topic:<10} " + text.replace("\n", "\n" + " " * 13))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def change_text(metric: str, difference: float) -> str:
    """Format a difference on the test scale: as a percentage for FID, and as it is for other metrics."""
    return f"{100 * math.expm1(difference):+.1f} %" if metric == "fid" else f"{difference:+.3g}"
