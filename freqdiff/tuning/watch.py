"""A phase's progress on the terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from freqdiff.data.wording import counted
from freqdiff.progress import console, progress_bar
from freqdiff.report import words
from freqdiff.training.protocol import AnyProtocol, OwnProtocol
from freqdiff.training.run import Run


@contextmanager
def watching(protocol: AnyProtocol, label: str, count: int) -> Iterator["Watch"]:
    console.print(f"{label}: {counted(count, 'run')} to go.")
    with progress_bar(label, count) as advance:
        yield Watch(protocol, count, advance)


class Watch:
    def __init__(self, protocol: AnyProtocol, count: int, advance: Callable[[float], None]) -> None:
        self.metric, self.count, self.advance = protocol.metric, count, advance
        settings = protocol.settings
        # In passes through the network, a training image costs about three.
        training, sampling = (
            3 * settings.train.steps * settings.train.batch,
            settings.eval.samples * settings.eval.steps,
        )
        own = isinstance(protocol, OwnProtocol)  # whose length is unknown
        self.share_a_step = 0 if own else training / (training + sampling) / settings.train.steps
        self.spoke = time.monotonic()
        self.first: tuple[float, float] | None = None  # (time, done): the pace is measured after start-up
        self.shares: dict[str, float] = {}
        self.done = 0.0

    def __call__(self, run: Run) -> None:
        metric = self.metric
        share = self.share_a_step * run.step if run.state == "running" else 1.0
        gained = share - self.shares.get(run.name, 0.0)
        self.shares[run.name], self.done = share, self.done + gained
        if gained:  # or the bar would take start-up for the pace
            self.advance(gained)
        if self.done and not self.first:
            self.first = time.monotonic(), self.done
        if run.state != "running":
            label = f"{metric.upper()} " * (run.state == "complete")
            self._say(f"{run.title}  {label}{words.outcome(run, metric)}")
        elif not console.is_terminal and time.monotonic() - self.spoke > 60:
            self._say(f"{100 * self.done / self.count:.0f} % done")

    def _say(self, text: str) -> None:
        self.spoke = time.monotonic()
        # A terminal's bar shows the time itself.
        if not console.is_terminal and self.first and self.first[1] < self.done < self.count - 1e-6:
            left = (self.spoke - self.first[0]) * (self.count - self.done) / (self.done - self.first[1])
            text += f"  ({timedelta(seconds=round(left))} left)"
        console.print(f"  {text}")
