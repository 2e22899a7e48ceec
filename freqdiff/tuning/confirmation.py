"""Confirmation: fresh seeds, the test split, and an error rate spent across looks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from freqdiff.errors import FreqdiffError
from freqdiff.files import digest
from freqdiff.metrics.duel import Duel, Side
from freqdiff.metrics.statistics import error_at_look
from freqdiff.noise.operator import Operator
from freqdiff.tracking.ledger import Ledger, Look
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Run, saved_form

Execute = Callable[[str, Iterator[Run], int], None]  # (split, runs, how many)
WHITE_TITLE, HOLDER_TITLE = "white noise", "the holder of best"


def look_at(ledger: Ledger, challengers: Sequence[str], seeds: int) -> Look:
    """The look for these challengers, entered in the ledger before any of its scores is known.

    Seeds already run are never dropped, and asking the same question again is not a new look.
    """
    seeds = max([seeds, *(look.seeds for look in ledger.looks)])
    for look in ledger.looks:
        if (look.challengers, look.seeds) == (list(challengers), seeds):
            return look
    ledger.looks.append(Look(list(challengers), seeds))
    ledger.save()
    return ledger.looks[-1]


def confirm(
    ledger: Ledger,
    look: Look,
    rivals: Mapping[str, str],
    metric: str,
    execute: Execute,
    operators: Mapping[str, Operator] = {},
) -> list[Duel]:
    """Each challenger against each of `rivals`, specs by their titles. `operators` supplies any tables."""
    specs = list(dict.fromkeys([*look.challengers, *rivals.values()]))
    saved = {spec: saved_form(operators[spec]) for spec in specs if spec in operators}
    planned = [
        replace(confirmation_run(ledger, spec, number), saved=saved.get(spec, ""))
        for number in range(look.seeds)
        for spec in specs
    ]
    runs = settle(ledger, planned, execute)

    def side(spec: str) -> Side:
        scores = [run.score(metric) for run in runs if run.spec == spec]
        return Side(spec, tuple(score for score in scores if score is not None), scores.count(None))

    # Several challengers share the look's error. Several rivals need not: a win must be over each.
    error = error_at_look(ledger.looks.index(look) + 1) / len(look.challengers)
    next_error = error_at_look(len(ledger.looks) + 1) / len(look.challengers)
    return [
        Duel(side(challenger), side(rival), title, metric, error, next_error)
        for challenger in look.challengers
        for title, rival in rivals.items()
    ]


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


def confirmation_run(ledger: Ledger, spec: str, number: int) -> Run:
    """No trial, no other operator and no other search has this seed."""
    seed = derive_seed(digest(ledger.identity), "confirm", spec, number)
    return Run(f"confirm-{digest(spec)[:8]}-{number:03}", "confirm", "", number, spec, seed)
