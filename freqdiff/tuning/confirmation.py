"""Confirmation: fresh seeds on the test split, added until there is a decision."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from freqdiff.files import digest
from freqdiff.metrics.significance import Comparison, ErrorRates
from freqdiff.noise.operator import Operator
from freqdiff.settings.sections import ConfirmSettings
from freqdiff.tracking.ledger import Ledger, Look
from freqdiff.training.records import WHITE, Run, derive_seed

# The driver takes this long to start and record a run, which is most of the cost of a fast objective.
DRIVER_SECONDS_A_RUN = 0.4


@dataclass
class Confirmation:
    """Plans the confirmation runs and judges their scores. The caller does the training.

    All state is in the ledger, so asking again finds the same seeds and gives the same verdict.
    """

    ledger: Ledger
    challengers: list[str]
    operators: Mapping[str, Operator]  # by spec
    settings: ConfirmSettings
    metric: str
    slots: int = 1  # how many runs train at once
    affords: Callable[[int], bool] = lambda runs: True  # whether there is time for this many more runs
    baseline: str = WHITE  # A search's candidate needs a new test if this changes.

    @property
    def look(self) -> Look | None:
        sides = self.challengers, self.baseline
        return next((k for k in self.ledger.looks[::-1] if (k.challengers, k.baseline) == sides), None)

    def looks(self, baseline: str) -> Iterator[Look]:
        """Yield the test to run, then another if it is undecided and the settings now allow more seeds."""
        look = self.look
        if look is None or (self.settings.seeds or 0) > look.seeds:
            look = self._open(self.settings.stops)
        yield look
        further = [stop for stop in self.settings.stops if stop > look.seeds]
        undecided = [c.specs[0] for c in self.comparisons(baseline, baseline) if further and c.needs_seeds]
        if undecided and self.has_time_for(self.runs([*undecided, baseline], further[0])):
            yield self._open(further)

    def rounds(self, rival: str) -> Iterator[list[Run]]:
        """Yield the runs up to each stop, for `rival` and the challengers still undecided against it."""
        look, stops = self._current()
        for index, stop in enumerate(stops):
            so_far = {spec: self._latest(spec, rival, rival, stops[:index]) for spec in self.challengers}
            if not (pending := [spec for spec, found in so_far.items() if not found or found.needs_seeds]):
                return
            runs = self.runs([*pending, rival], stop)
            if index and not self.has_time_for(runs):
                return
            if stop > look.seeds:
                look.seeds = stop
                self.ledger.save()
            yield runs

    def has_time_for(self, runs: Iterable[Run]) -> bool:
        return self.affords(sum(not run.settled for run in runs))

    def runs(self, specs: Iterable[str], seeds: int) -> list[Run]:
        return [self._run(spec, number) for number, spec in product(range(seeds), dict.fromkeys(specs))]

    def comparisons(self, title: str, rival: str) -> list[Comparison]:
        """Compare each challenger with `rival`. Seeds that have run count, even if fewer had decided."""
        found = (self._latest(spec, title, rival, self._current()[1]) for spec in self.challengers)
        return [comparison for comparison in found if comparison]

    def comparison(self, challenger: str, title: str, rival: str, seeds: int) -> Comparison:
        look, looks, count = self._current()[0], self.ledger.looks, len(self.challengers)
        pairs = [(self._run(challenger, number), self._run(rival, number)) for number in range(seeds)]
        training = fmean(ours.seconds + theirs.seconds for ours, theirs in pairs) / self.slots
        # Challengers split the error rate. Rivals need not, because a challenger must beat every rival.
        return Comparison(
            specs=(challenger, rival),
            by_seed=[(ours.final(self.metric), theirs.final(self.metric)) for ours, theirs in pairs],
            rival_title=title,
            metric=self.metric,
            margin=self.settings.margin,
            errors=ErrorRates.of_test(look.number, looks.index(look) + 1).shared_by(count),
            looks=len(look.stops),
            next_errors=ErrorRates.of_test(looks[-1].number + 1, len(looks) + 1).shared_by(count),
            seconds_a_seed=training + 2 * DRIVER_SECONDS_A_RUN,
        )

    def _open(self, stops: list[int]) -> Look:
        number = 1 + max((look.number for look in self.ledger.looks), default=0)
        look = Look(self.challengers, stops[0], stops=stops, number=number, baseline=self.baseline)
        self.ledger.looks.append(look)
        self.ledger.save()
        return look

    def _current(self) -> tuple[Look, list[int]]:
        """Return the current look, and its stops that have begun or that the settings still allow."""
        look, most = self.look, self.settings.max_seeds if self.settings.seeds is None else 0
        assert look
        return look, [stop for stop in look.stops if stop <= max(most, look.seeds)]

    def _latest(self, challenger: str, title: str, rival: str, stops: Sequence[int]) -> Comparison | None:
        """Return the comparison at the last of `stops` that both operators have reached, or None."""
        for stop in reversed(stops):
            if all(self._run(spec, n).settled for n in reversed(range(stop)) for spec in (challenger, rival)):
                return self.comparison(challenger, title, rival, stop)
        return None

    def _run(self, spec: str, number: int) -> Run:
        """Return the settled run from the ledger, or else a new run to train.

        Runs with the same `number` share a seed, which no trial or other search uses. Both operators thus
        get the same initial weights, images and noise draws, so that this luck cancels.
        """
        name = f"confirm-{digest(spec)[:8]}-{number:03}"
        if (run := self.ledger.runs.get(name)) and run.settled:
            return run
        seed = derive_seed(digest(self.ledger.identity), "confirm", number)
        return Run(name, "confirm", "", number, self.operators[spec], seed, alias=spec)
