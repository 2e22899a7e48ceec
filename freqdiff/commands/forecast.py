"""The time that a job will take, from a probe on its workers and then from its finished runs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from freqdiff.runtime.placement import Placement
from freqdiff.runtime.pool import Pool
from freqdiff.runtime.prices import price_text
from freqdiff.settings.sections import Settings
from freqdiff.system import head_config
from freqdiff.terminal import console, counted, duration
from freqdiff.training.probe import Pace, Probe
from freqdiff.training.records import Run
from freqdiff.tuning.budget import Phase
from freqdiff.tuning.confirmation import DRIVER_SECONDS_A_RUN

MOST_PROBES_AT_ONCE = 8
SECONDS_TO_START_TUNE = 3
SECONDS_TO_CLOSE = 5  # for the report and the record


@dataclass(frozen=True)
class Estimate:
    """A job's seconds from start to end, as a range, since seeds are added until there is a decision."""

    expected: float
    least: float
    most: float
    price: str | None

    def as_plan(self) -> dict[str, str]:
        text = f"about {duration(self.expected)}"
        if (least := duration(self.least)) != (most := duration(self.most)):
            text += f" ({least} to {most}, by how many seeds the decision takes)"
        return {"time": text} | ({"price": self.price} if self.price else {})


@dataclass
class Forecast:
    pool: Pool
    settings: Settings
    probe_for: Callable[[Placement], Probe] | None  # None for a user's objective, whose cost is unknown
    references_for: Callable[[str], int]  # how many real images of a split have no cached features
    work: Callable[[int], list[Phase]]  # what is left to run, if confirmation takes this many seeds
    started: float

    def __post_init__(self) -> None:
        self._slowdowns: list[float] = []  # each finished run's time over its forecast

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def is_known(self) -> bool:
        return bool(self.probe_for or self._slowdowns)

    @cached_property
    def pace(self) -> Pace | None:
        """Run the probe, and fit the placement to what it finds."""
        if not self.probe_for:
            return None
        pool, placement = self.pool, self.pool.placement
        console.print("Timing a few steps and a small evaluation.")
        # Trials on CPUs slow each other down, so they are timed together. A card is measured alone.
        widest = max((phase.at_once for phase in self.work(self.settings.confirm.stops[0])), default=1)
        copies = 1 if placement.gpus else max(1, min(placement.slots, widest, MOST_PROBES_AT_ONCE))
        pace = Pace.mean(pool.call(self.probe_for, copies))
        if pace.trials_that_fit and pace.trials_that_fit < pool.placement.trials_per_gpu:
            console.print(f"A GPU has the memory for {counted(pace.trials_that_fit, 'trial')} at a time.")
            pool.placement = pool.placement.changed(trials_per_gpu=pace.trials_that_fit)
        return pace

    def observe(self, run: Run, phase: Phase) -> None:
        if run.state == "complete":
            self._slowdowns.append(run.seconds / self._run_seconds(phase))

    def run_seconds(self, phase: Phase) -> float:
        """Return the time of one run of the phase, beside the others that run at once."""
        return self._run_seconds(phase) * fmean(self._slowdowns or [1]) + DRIVER_SECONDS_A_RUN

    def seconds(self, phases: Sequence[Phase]) -> float:
        """Return the time from now to the job's end, if these phases are all that is left."""
        phases, pace, placement = [phase for phase in phases if phase.runs], self.pace, self.pool.placement
        total = float(SECONDS_TO_CLOSE)
        for phase in phases:
            waves = math.ceil(phase.runs / min(phase.at_once, placement.slots))
            total += waves * self.run_seconds(phase) + (0 if phase.split == "test" else SECONDS_TO_START_TUNE)
        # On one machine the driver computes the reference features, with all of the trials' cores.
        sharers = 1 if placement.gpus or placement.address else placement.slots
        references = sum(map(self.references_for, {phase.split for phase in phases}))
        return total + (references * pace.features / sharers if pace else 0)

    def estimate(self, limit: float = math.inf) -> Estimate | None:
        """Return the job's time, which a budget may `limit`, or None for a user's objective."""
        if not self.probe_for:
            return None
        totals = [self.seconds(self.work(seeds)) for seeds in self.settings.confirm.stops]
        totals = [min(self.elapsed + total, max(limit, self.elapsed)) for total in totals]
        expected = fmean(totals[:2])  # Most tests are decided at their first or second stop.
        placement = self.pool.placement
        price = price_text(head_config(), placement.worker_nodes, expected) if placement.address else None
        return Estimate(expected, totals[0], totals[-1], price)

    def _run_seconds(self, phase: Phase) -> float:
        alone = self.pace.run_seconds(self.settings, phase.split) if self.pace else 1
        # Processes on one card take turns.
        return alone * self.pool.placement.sharing(min(phase.runs, phase.at_once))
