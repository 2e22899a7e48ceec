"""A running job: it locks the ledger, trains runs, shows progress, and writes the report and record."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from freqdiff.commands.forecast import Estimate, Forecast
from freqdiff.commands.prepared import Prepared, PreparedObjective
from freqdiff.commands.request import Request
from freqdiff.errors import FreqdiffError
from freqdiff.metrics.significance import Comparison
from freqdiff.noise.families import White
from freqdiff.noise.operator import Operator
from freqdiff.report import words
from freqdiff.report.page import PAGE_FILE, write_report
from freqdiff.report.result import Result
from freqdiff.runtime.pool import Pool
from freqdiff.system import without_logins
from freqdiff.terminal import announce, console, counted, progress_bar
from freqdiff.tracking.descriptions import Progress
from freqdiff.tracking.ledger import ERROR_TAG, Ledger, Summary
from freqdiff.tracking.mirror import Mirror
from freqdiff.tracking.publish import summary_of
from freqdiff.tracking.recorder import Recorder
from freqdiff.tracking.storage import open_ledger
from freqdiff.tracking.unfinished import FAILURE_FILE, failure_page
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.objective import SEEDS
from freqdiff.training.protocol import AnyProtocol, ObjectiveProtocol
from freqdiff.training.records import WHITE, Report, Run
from freqdiff.tuning.budget import Budget, Phase


@dataclass(frozen=True)
class Session:
    prepared: Prepared | PreparedObjective
    ledger: Ledger
    checkpoints: Checkpoints
    recorder: Recorder
    forecast: Forecast
    budget: Budget

    @classmethod
    @contextmanager
    def open(
        cls,
        request: Request,
        prepared: Prepared | PreparedObjective,
        new: Ledger,
        forecast_for: Callable[[Ledger], Forecast],
    ) -> Iterator[Self]:
        """Start the ledger `new`, or resume the one that its folder already holds."""
        storage, placement = request.settings.run.storage, request.placement
        with (
            open_ledger(new, storage) as ledger,
            Recorder(request.store, ledger) as recorder,
            _reporting_failure(ledger),
            (forecast := forecast_for(ledger)).pool,
        ):
            ledger.measured = {split: prepared.protocol.describe(split) for split in ("validation", "test")}
            name, done = ledger.folder.name, ledger.settled
            console.print(f"Found {name}, with {done} runs done." if ledger.runs else f"Starting {name}.")
            if storage or placement.address:
                checkpoints = Checkpoints(storage, f"freqdiff-{ledger.id}")
            else:
                checkpoints = Checkpoints(str(ledger.folder / "checkpoints"))
            budget = Budget(request.settings.run.budget_seconds, ledger, forecast)
            try:
                yield cls(prepared, ledger, checkpoints, recorder, forecast, budget)
            except KeyboardInterrupt:
                console.print("Stopping. Nothing that finished is lost.")
                raise

    @property
    def pool(self) -> Pool:
        return self.forecast.pool

    @cached_property
    def estimate(self) -> Estimate | None:
        """Probe the workers and state the job's time, once, and only if there is something to train."""
        if estimate := self.forecast.estimate(self.budget.limit):
            announce(estimate.as_plan(), "Expected")
        return estimate

    def train(self, phase: Phase, runs: Iterator[Run], keep: Callable[[Report], None] | None = None) -> None:
        """Train a phase's runs. `keep` is given a final model's report before its run is recorded as done."""
        if not phase.runs:
            return
        label = "Training" if keep else "Confirming" if phase.split == "test" else "Searching"
        self.recorder.progress = Progress(label, 0, phase.runs, None)
        self.recorder.follow()  # A new database is created while the workers start.
        self.pool.expect(phase.at_once)
        self.estimate  # noqa: B018 (reading the property runs the probe)
        for work in self.prepared.cached_work(phase.split):
            if not work.load():
                work.save(self._computed(work.compute))
        if isinstance(self.prepared, PreparedObjective):
            runs = (replace(run, seed=run.seed % SEEDS) for run in runs)
        most = "up to " if self.budget.is_set and label == "Searching" else ""
        console.print(f"{label}: {most}{counted(phase.runs, 'run')} to go.")
        with progress_bar(label, phase.runs) as advance:
            show, ended = PhaseProgress(self.prepared.protocol, phase.runs, advance), set[str]()
            self.recorder.progress = self._progress(label, phase, 0)

            def listen(report: Report) -> None:
                if keep and report.weights:
                    keep(report)
                self.ledger.put(report)
                if report.run.settled:
                    self.checkpoints.delete(report.run.name)
                    self.forecast.observe(report.run, phase)
                    self.budget.note_time()
                if report.run.state != "running":
                    ended.add(report.run.name)
                    self.recorder.progress = self._progress(label, phase, len(ended))
                show(report.run)

            task_for = partial(self.prepared.task, phase.split, self.checkpoints)
            self.pool.run(task_for, runs, listen, phase.at_once, label == "Searching")

    def _progress(self, label: str, phase: Phase, done: int) -> Progress:
        """Return how far a phase has come, and when the job will end if its next test decides."""
        forecast = self.forecast
        if not forecast.is_known:
            return Progress(label, done, phase.runs, None)
        # The forecast knows only of the first seeds, and this phase may come after them.
        planned = forecast.seconds(forecast.work(forecast.settings.confirm.stops[0]))
        left = max(planned, forecast.seconds([phase._replace(runs=max(0, phase.runs - done))]))
        return Progress(
            label, done, phase.runs, time.monotonic() + min(left, self.budget.limit - forecast.elapsed)
        )

    def _computed(self, compute: Callable[[], Any]) -> Any:
        """Return `compute()`. On a cluster a worker computes it, because the head has no GPU."""
        return self.pool.call(lambda placement: compute)[0] if self.pool.placement.address else compute()

    def confirm(self, rounds: Iterable[Sequence[Run]]) -> None:
        """Train whichever of these test runs the ledger lacks, one round after another."""
        for number, planned in enumerate(rounds):
            owed = [run for run in planned if not self.ledger.runs.get(run.name, run).settled]
            if number and owed:
                console.print(f"Not decided yet. Going on to {counted(planned[-1].number + 1, 'seed')}.")
            self.train(Phase.of_tests(len(owed)), iter(owed))
            if failed := [ended for run in owed if not (ended := self.ledger.runs[run.name]).settled]:
                spec, cause = failed[0].spec, failed[0].error
                raise FreqdiffError(f"confirming {spec} failed, and running this again retries it: {cause}")

    def operators(self, more: Mapping[str, Operator] = {}) -> dict[str, Operator]:
        """Return every operator by its spec, with the size and recipe that it was tried under."""
        found = {WHITE: White(), **self.ledger.operators(), **more}
        return {spec: self.prepared.protocol.recorded(operator) for spec, operator in found.items()}

    def result(self, comparisons: list[Comparison], shown: Sequence[str], splits: Sequence[str]) -> Result:
        """Build the result, with samples of the `shown` operators and the floors of the scored `splits`."""
        return Result(
            name=self.ledger.folder.name,
            protocol=self.prepared.protocol,
            operators=self.operators(),
            duels=comparisons,
            samples={spec: grid for spec in shown if (grid := self._samples(spec))},
            floors=self.prepared.floors(splits),
            untrained=self.prepared.untrained_score() if comparisons else None,
            tracking_uri=self.recorder.store.address,
            report=self.ledger.report / PAGE_FILE,
        )

    def report(self, result: Result, repeat: Mapping[str, str]) -> None:
        """Write the report unless an intact one of this result exists, and put it on the parent run."""
        summary = summary_of(result)
        if summary.edition != self.ledger.summary.edition or self.ledger.damaged_report_files():
            write_report(result, self.ledger.of_role("confirm"))
            self.publish(summary, repeat)
        else:
            self.recorder.when_caught_up(Mirror.publish)

    def publish(self, summary: Summary, repeat: Mapping[str, str]) -> None:
        """Complete a new report with the files that repeat its job, and record it."""
        report = self.ledger.report
        for name, text in repeat.items():
            (report / name).write_text(text, encoding="utf-8")
            if name.endswith(".sh"):
                (report / name).chmod(0o755)
        if isinstance(self.prepared, Prepared) and (network := self.prepared.blueprint.code):
            (report / network.path.name).write_bytes(network.code)
        sizes = {path.name: path.stat().st_size for path in report.iterdir() if path.is_file()}
        self.ledger.summary = replace(summary, report_bytes=sizes)
        self.ledger.save()
        self.recorder.when_caught_up(Mirror.publish)

    def _samples(self, spec: str) -> Path | None:
        """Return the sample grid of an operator's first run, confirmation first, never picking by score."""
        runs = self.ledger.of_role("confirm") + self.ledger.of_role("trial")
        grids = (
            self.ledger.samples(run, run.step) for run in runs if (run.spec, run.state) == (spec, "complete")
        )
        return next(filter(None, grids), None)


@contextmanager
def _reporting_failure(ledger: Ledger) -> Iterator[None]:
    """Keep an error's cause in the ledger until the job runs again, and write a report of what ran."""
    page = ledger.folder / FAILURE_FILE
    page.unlink(missing_ok=True)
    if ledger.summary.tags.pop(ERROR_TAG, None) is not None:
        ledger.save()
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, FreqdiffError) else f"{type(error).__name__}: {error}"
        ledger.summary = replace(
            ledger.summary, tags=ledger.summary.tags | {ERROR_TAG: without_logins(cause)}
        )
        with suppress(OSError):  # A full disk must not hide the error.
            ledger.save()
            if ledger.runs:
                page.write_text(failure_page(ledger), encoding="utf-8")
                console.print(f"Report of what ran: {page}")
        raise


class PhaseProgress:
    """Prints each run's outcome, and advances the progress bar."""

    def __init__(self, protocol: AnyProtocol, count: int, advance: Callable[[float], None]) -> None:
        self.metric, self.count, self.advance = protocol.metric, count, advance
        settings = protocol.settings
        # A training image costs about three forward passes through the network.
        training, sampling = (
            3 * settings.train.steps * settings.train.batch,
            settings.eval.samples * settings.eval.steps,
        )
        own = isinstance(protocol, ObjectiveProtocol)  # A user's objective has an unknown number of steps.
        self.share_a_step = 0 if own else training / (training + sampling) / settings.train.steps
        self.spoke = time.monotonic()
        self.first: tuple[float, float] | None = None  # (time, done) at the first progress, after start-up
        self.shares: dict[str, float] = {}
        self.done = 0.0

    def __call__(self, run: Run) -> None:
        metric = self.metric
        share = self.share_a_step * run.step if run.state == "running" else 1.0
        gained = share - self.shares.get(run.name, 0.0)
        self.shares[run.name], self.done = share, self.done + gained
        if gained:  # Advancing by zero would count start-up time in the bar's pace.
            self.advance(gained)
        if self.done and not self.first:
            self.first = time.monotonic(), self.done
        if run.state != "running":
            label = f"{metric.upper()} " if run.state == "complete" else ""
            self._say(f"{run.title}  {label}{words.outcome(run, metric)}")
        elif not console.is_terminal and time.monotonic() - self.spoke > 60:
            self._say(f"{100 * self.done / self.count:.0f} % done")

    def _say(self, text: str) -> None:
        self.spoke = time.monotonic()
        # On a terminal, the progress bar already shows the time left.
        if not console.is_terminal and self.first and self.first[1] < self.done < self.count - 1e-6:
            left = (self.spoke - self.first[0]) * (self.count - self.done) / (self.done - self.first[1])
            text += f"  ({timedelta(seconds=round(left))} left)"
        console.print(f"  {text}")
