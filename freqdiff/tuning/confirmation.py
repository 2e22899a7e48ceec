"""Confirmation: fresh seeds on the test split, added until there is a decision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from freqdiff.errors import FreqdiffError
from freqdiff.files import digest
from freqdiff.metrics.duel import Duel
from freqdiff.metrics.statistics import ErrorRates
from freqdiff.noise.operator import Operator
from freqdiff.settings.sections import ConfirmSettings
from freqdiff.tracking.ledger import Ledger, Look
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Run, saved_form

Execute = Callable[[str, Iterator[Run], int], None]  # (split, runs, how many)
DRIVER_SECONDS_A_RUN = 0.4  # to start and record it, which is most of the cost of a fast objective


@dataclass
class Confirmation:
    """Holds no state of its own, so asking again finds the same seeds and gives the same verdict."""

    ledger: Ledger
    challengers: list[str]
    settings: ConfirmSettings
    metric: str
    execute: Execute
    operators: Mapping[str, Operator] = field(default_factory=dict)  # supplies any tables
    slots: int = 1  # how many runs train at once
    enter: Callable[[Look], object] = lambda look: None  # numbers a look among its registered model's

    @property
    def look(self) -> Look | None:
        return next((look for look in self.ledger.looks[::-1] if look.challengers == self.challengers), None)

    def decide(self, title: str, baseline: str) -> list[Duel]:
        """Each challenger against the baseline. Asking for more seeds than before is a further test."""
        look, typed = self.look, self.settings.seeds
        if look is None or (typed or 0) > look.seeds:
            look = self._open(self.settings.stops)
        self.enter(look)
        duels = self.against(title, baseline)
        further = [stop for stop in self.settings.stops if stop > look.seeds]
        if further and any(duel.needs_seeds for duel in duels):
            self.enter(self._open(further))
            duels = self.against(title, baseline)
        return duels

    def against(self, title: str, rival: str) -> list[Duel]:
        """Each challenger against one rival, with seeds added to those that are still undecided."""
        look, duels = self.look, dict[str, Duel]()
        assert look
        most = self.settings.max_seeds if self.settings.seeds is None else 0
        stops = [stop for stop in look.stops if stop <= max(most, look.seeds)]
        for stop in stops:
            pending = [spec for spec in self.challengers if spec not in duels or duels[spec].needs_seeds]
            if pending and stop > look.seeds:
                look.seeds = stop
                self.ledger.save()
            self._train([*pending, rival] if pending else [], stop)
            # Seeds that have been run are never dropped, even where fewer would have decided.
            ready = [spec for spec in self.challengers if self._has_run([spec, rival], stop)]
            duels |= {spec: self._duel(spec, title, rival, stop) for spec in ready}
        return list(duels.values())

    def beside(self, rivals: Mapping[str, str], duel: Duel) -> list[Duel]:
        """The challenger of `duel` against further rivals, which are specs by title, on the same seeds."""
        self._train(list(rivals.values()), duel.seeds)
        return [self._duel(duel.challenger.spec, title, spec, duel.seeds) for title, spec in rivals.items()]

    def _open(self, stops: list[int]) -> Look:
        number = 1 + max((look.number for look in self.ledger.looks), default=0)
        self.ledger.looks.append(Look(self.challengers, stops[0], stops=stops, number=number))
        self.ledger.save()
        return self.ledger.looks[-1]

    def _train(self, specs: Sequence[str], seeds: int) -> None:
        saved = {spec: saved_form(self.operators[spec]) for spec in specs if spec in self.operators}
        planned = [
            replace(self._run(spec, number), saved=saved.get(spec, ""))
            for number in range(seeds)
            for spec in dict.fromkeys(specs)
        ]
        settle(self.ledger, planned, self.execute)

    def _has_run(self, specs: Sequence[str], seeds: int) -> bool:
        return all(self._run(spec, number).settled for spec in specs for number in range(seeds))

    def _duel(self, challenger: str, title: str, rival: str, seeds: int) -> Duel:
        look, looks, count = self.look, self.ledger.looks, len(self.challengers)
        assert look
        pairs = [(self._run(challenger, number), self._run(rival, number)) for number in range(seeds)]
        training = fmean(ours.seconds + theirs.seconds for ours, theirs in pairs) / self.slots
        # Several challengers share the error rate. Several rivals need not: a win must be over each.
        return Duel(
            specs=(challenger, rival),
            by_seed=[(ours.score(self.metric), theirs.score(self.metric)) for ours, theirs in pairs],
            rival_title=title,
            metric=self.metric,
            margin=self.settings.margin,
            errors=ErrorRates.of_test(look.number, looks.index(look) + 1).shared_by(count),
            looks=len(look.stops),
            next_errors=ErrorRates.of_test(looks[-1].number + 1, len(looks) + 1).shared_by(count),
            seconds_a_seed=training + 2 * DRIVER_SECONDS_A_RUN,
        )

    def _run(self, spec: str, number: int) -> Run:
        """As it ended, or as it is planned. Operators share a seed, which no trial or other search has.

        So both sides start from the same weights and see the same images and draws, and that luck cancels.
        """
        name = f"confirm-{digest(spec)[:8]}-{number:03}"
        if (run := self.ledger.runs.get(name)) and run.settled:
            return run
        seed = derive_seed(digest(self.ledger.identity), "confirm", number)
        return Run(name, "confirm", "", number, spec, seed)


def settle(ledger: Ledger, planned: Sequence[Run], execute: Execute) -> list[Run]:
    """The planned test runs as they ended, after running those that the ledger lacks."""
    if owed := [run for run in planned if not ledger.runs.get(run.name, run).settled]:
        execute("test", iter(owed), len(owed))
    runs = [ledger.runs[run.name] for run in planned]
    if failed := [run for run in runs if not run.settled]:
        raise FreqdiffError(
            f"confirming {failed[0].spec} failed, and running this again retries it: {failed[0].error}"
        )
    return runs
