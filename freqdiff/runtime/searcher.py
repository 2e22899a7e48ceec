"""The driver's side of a phase, as a Tune searcher: handing out runs and retrying them."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from freqdiff.errors import FreqdiffError
from freqdiff.runtime.crash import ATTEMPTS, KILLED, Crash
from freqdiff.training.records import Report, Run

# This many failures in a row end the job, unless all are exploratory: a search can avoid a bad region.
FAILURES_TO_GIVE_UP = 3
TICK_SECONDS = 1


class RunSearcher(Searcher):
    """Asks `runs` for the next run only when a slot is free, so that proposals use the latest results."""

    def __init__(
        self, runs: Iterator[Run], listen: Callable[[Report], None], dispatcher: Any, remediable: set[str]
    ) -> None:
        super().__init__()
        self.runs, self.listen, self.dispatcher = runs, listen, dispatcher
        self.again: deque[Run] = deque()
        self.active: dict[str, Run] = {}
        self.losses: Counter[str] = Counter()
        self.failures_in_a_row: list[Run] = []
        self.remediable = remediable
        self.setback: Crash | None = None  # After such a crash, no run starts until the placement changes.

    def suggest(self, trial_id: str) -> dict[str, bytes] | str | None:
        run = None
        if not self.setback:
            run = self.again.popleft() if self.again else next(self.runs, None)
        if run is None:
            return None if self.active else Searcher.FINISHED  # An active run may yet need a retry.
        self.active[trial_id] = run = replace(run, state="running", error="")
        self.listen(Report(run))
        return {"run": pickle.dumps(run)}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.collect_progress()
        run, ending = (
            self.active.pop(trial_id),
            pickle.loads(result["ending"]) if result["ending"] else KILLED,
        )
        if not isinstance(ending, Crash):
            self.failures_in_a_row = []
            self.listen(ending)
        elif ending.cause in self.remediable:
            self.setback = ending
            self.again.append(run)
        elif ending.cause == "lost":
            self._lose(run, ending.message)
        elif ending.cause == "card":
            raise FreqdiffError(ending.message)
        elif ending.cause == "disk":
            raise FreqdiffError(f"the disk is full ({ending.message}): free some space and run this again.")
        else:
            self._fail(run, ending.message)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        # Without a result, Tune's actor or the dispatcher died, and the run may still be training.
        if run := self.active.pop(trial_id, None):
            raise FreqdiffError(f"Ray lost track of {run.title}, perhaps for lack of memory: run this again.")

    def collect_progress(self) -> None:
        for message in ray.get(self.dispatcher.take_reports.remote()):
            report = pickle.loads(message)
            for trial_id, run in self.active.items():
                if run.name == report.run.name:
                    self.active[trial_id] = run if report.file else report.run
                    self.listen(replace(report, run=self.active[trial_id]))

    def _lose(self, run: Run, hint: str) -> None:
        self.losses[run.name] += 1
        if self.losses[run.name] < ATTEMPTS:
            self.again.append(run)
        else:
            self._fail(run, f"its worker died {ATTEMPTS} times ({hint})")

    def _fail(self, run: Run, cause: str) -> None:
        self.listen(Report(replace(run, state="failed", error=cause)))
        (failures := self.failures_in_a_row).append(run)
        if len(failures) >= FAILURES_TO_GIVE_UP and not all(failure.exploratory for failure in failures):
            raise FreqdiffError(f"{len(failures)} runs in a row failed, the last with {cause}")

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, because a job resumes from its ledger and never from Tune's snapshots."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()  # Tune pickles its configuration as it starts, so it is given an empty stand-in.


class Ticker(tune.Callback):
    def __init__(self, tick: Callable[[], None]) -> None:
        self.tick, self.due = tick, 0.0

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        # Tune steps ten times a second, and ticking that often would take CPU time from the trials.
        if time.monotonic() >= self.due:
            self.tick()
            self.due = time.monotonic() + TICK_SECONDS

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()
