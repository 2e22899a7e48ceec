"""Fitting trials and seeds into a time budget, so that a job ends in time and with a verdict."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

from freqdiff.errors import InputError
from freqdiff.settings.sections import ConfirmSettings
from freqdiff.terminal import console, counted, duration
from freqdiff.tracking.ledger import Ledger

FEWEST_TRIALS = 2  # white noise and a candidate
FEWEST_SEEDS = 2
SPARE_TIME = 1.2  # A suggested budget allows for the next probe being slower.
# Seeds beyond the first stop are kept back from the trials only within this share of the budget.
CONFIRMATION_SHARE = 2 / 3


class Phase(NamedTuple):
    """Runs that must all end before the next ones start."""

    split: str
    runs: int
    at_once: int

    @classmethod
    def of_tests(cls, runs: int) -> "Phase":
        return cls("test", runs, max(1, runs))


def confirmation_phases(settings: ConfirmSettings, operators: int, seeds: int, done: int = 0) -> list[Phase]:
    """Return the rounds that bring each of the operators to `seeds` seeds, when `done` runs have ended."""
    stops = [0, *(stop for stop in settings.stops if stop < seeds), seeds]
    return [Phase.of_tests(max(0, operators * b - max(operators * a, done))) for a, b in pairwise(stops)]


class Clock(Protocol):
    @property
    def elapsed(self) -> float: ...

    @property
    def is_known(self) -> bool: ...

    def seconds(self, phases: list[Phase]) -> float: ...

    def run_seconds(self, phase: Phase) -> float: ...


@dataclass
class Budget:
    """The ledger keeps the time spent and the counts that fit, so a job that resumes keeps to both."""

    total: float  # in seconds, and infinite if there is no budget
    ledger: Ledger
    clock: Clock

    def __post_init__(self) -> None:
        self.limit = self.total - self.ledger.seconds_spent  # for this command
        self._spent_before = self.ledger.seconds_spent

    @property
    def is_set(self) -> bool:
        return math.isfinite(self.total)

    def note_time(self) -> None:
        if self.is_set:
            self.ledger.seconds_spent = self._spent_before + self.clock.elapsed
            self.ledger.save()

    def affords(self, phases: list[Phase]) -> bool:
        if not self.is_set or not any(phase.runs for phase in phases) or not self.clock.is_known:
            return True
        return self.clock.seconds(phases) <= self.limit - self.clock.elapsed

    def affords_tests(self, runs: int) -> bool:
        return self.affords([Phase.of_tests(runs)])

    def require(self, phases: list[Phase]) -> None:
        """Refuse a new job whose smallest form does not fit."""
        if not self.ledger.runs and not self.affords(phases):
            needed = self.clock.elapsed + self.clock.seconds(phases)
            minutes = math.ceil(SPARE_TIME * (self._spent_before + needed) / 60)
            raise InputError(
                f"--budget is too short: the fewest runs that give a verdict take about {duration(needed)}. "
                f"Try --budget {minutes}m, or lower train.steps."
            )

    def affords_a_trial(self, trials: Phase, confirm: ConfirmSettings) -> bool:
        """Return whether one more trial, begun now, would leave the time to confirm a candidate."""
        if not self.is_set or len(self.ledger.of_role("trial")) < FEWEST_TRIALS or not self.clock.is_known:
            return True
        first, *later = (confirmation_phases(confirm, 2, seeds) for seeds in confirm.stops)
        kept = (
            later[0] if later and self.clock.seconds(later[0]) <= CONFIRMATION_SHARE * self.total else first
        )
        trial = self.clock.run_seconds(trials)
        return self.clock.seconds(kept) + trial <= self.limit - self.clock.elapsed

    def fix(self, confirm: ConfirmSettings, operators: int, done: int, trials: int = 0) -> ConfirmSettings:
        """Return `confirm` with as many seeds as there is time for. A search gives the `trials` it wanted."""
        if not self.is_set:
            return confirm
        if not self.ledger.fitted_to(self.total):
            fitting = (
                seeds
                for seeds in range(confirm.max_seeds, FEWEST_SEEDS, -1)
                if self.affords(confirmation_phases(confirm, operators, seeds, done))
            )
            seeds = next(fitting, FEWEST_SEEDS) if confirm.seeds is None else confirm.max_seeds
            fitted = self.ledger.fitted[f"{self.total:g}"] = {"confirm.max_seeds": seeds}
            if (tried := len(self.ledger.of_role("trial"))) < trials:
                fitted["search.trials"] = tried
                console.print(f"The budget ends the search at {tried} of {trials} trials.")
            self.note_time()
            if seeds < confirm.max_seeds:
                console.print(f"The budget leaves time for {counted(seeds, 'seed')}.")
        seeds = min(confirm.max_seeds, self.ledger.fitted_to(self.total)["confirm.max_seeds"])
        return confirm.model_copy(update={"max_seeds": seeds})
