"""Takes each report of a phase to the ledger and the terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from freqdiff.progress import console, progress_bar
from freqdiff.report import words
from freqdiff.settings.sections import Settings
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.run import Report


@contextmanager
def watching(ledger: Ledger, settings: Settings, label: str, count: int) -> Iterator["Watch"]:
    console.print(f"{label}: {count} run{'s' * (count > 1)} to go.")
    with progress_bar(label, count) as advance:
        yield Watch(ledger, settings, count, advance)


class Watch:
    def __init__(
        self, ledger: Ledger, settings: Settings, count: int, advance: Callable[[float], None]
    ) -> None:
        self.ledger, self.settings = ledger, settings
        self.count, self.advance = count, advance
        self.spoke = time.monotonic()
        self.first: tuple[float, float] | None = None  # (time, done): the pace is measured after start-up
        self.shares: dict[str, float] = {}
        self.done = 0.0

    def __call__(self, report: Report) -> None:
        self.ledger.put(report)
        run, metric = report.run, self.settings.eval.objective
        # The last fifth stands for sampling and scoring.
        share = 0.8 * run.step / self.settings.train.steps if run.state == "running" else 1.0
        gained = share - self.shares.get(run.name, 0.0)
        self.shares[run.name], self.done = share, self.done + gained
        self.advance(gained)
        if self.done and not self.first:
            self.first = time.monotonic(), self.done
        if run.state != "running":
            label = f"{metric.upper()} " * (run.state == "complete")
            self._say(f"{run.role} {run.number}: {run.spec}  {label}{words.outcome(run, metric)}")
        elif not console.is_terminal and time.monotonic() - self.spoke > 60:
            self._say(f"{100 * self.done / self.count:.0f} % done")

    def _say(self, text: str) -> None:
        self.spoke = time.monotonic()
        # A terminal's bar shows the time itself.
        if not console.is_terminal and self.first and self.first[1] < self.done < self.count - 1e-6:
            left = (self.spoke - self.first[0]) * (self.count - self.done) / (self.done - self.first[1])
            text += f"  ({timedelta(seconds=round(left))} left)"
        console.print(f"  {text}")
