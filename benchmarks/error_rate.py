"""How often searches reach each verdict, through the real study, selection and confirmation code.

    python -m benchmarks.error_rate

Scores are drawn instead of trained. Trials are spread evenly instead of asked of Optuna, which would take
hours here and has no part in the error rate. The registry is reduced to its count of tests.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from freqdiff.metrics.significance import Comparison
from freqdiff.noise.operator import Operator
from freqdiff.settings.presets import override, preset_settings
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.records import Report, Run, derive_seed
from freqdiff.tuning.confirmation import Confirmation
from freqdiff.tuning.space import builtin_space
from freqdiff.tuning.study import Study

SPACE = builtin_space("power_law")
Truth = Callable[[Operator], float]


class Simulation(Ledger):
    """A search whose ledger stays in memory, and whose log FID is `truth` plus noise.

    Each run has noise of its own, which is the worst case: sharing a seed cancels none of it.
    """

    def __init__(
        self, seed: int, preset: str, truth: Truth, spread: float, tests: dict | None = None
    ) -> None:
        super().__init__(Path("simulated"), {"seed": seed})
        self.settings = preset_settings(preset)
        self.truth, self.spread = truth, spread
        self.tests = {} if tests is None else tests  # those of the registered model

    def _write(self, name: str, content: dict) -> None:
        pass

    def execute(self, runs: Iterable[Run]) -> None:
        for run in runs:
            luck = np.random.default_rng(derive_seed(run.seed, run.spec)).normal(0, self.spread)
            fid = 20 * math.exp(self.truth(run.operator) + luck)
            self.put(Report(replace(run, state="complete", curves={"fid": [(1, fid)]})))

    def ask(self, trials: int = 2, seeds: int | None = None) -> Comparison:
        settings = override(self.settings, {"search.trials": trials, "confirm.seeds": seeds})
        study = Study(self, [SPACE], settings)
        with patch("freqdiff.tuning.proposals.observations", return_value=[]):
            self.execute(study.runs())
        confirmation = Confirmation(self, [study.sides()[0]], self.operators(), settings.confirm, "fid")
        for _ in confirmation.looks("white"):
            self.number_looks(self.tests)
            for runs in confirmation.rounds("white"):
                self.execute(run for run in runs if not run.settled)
        return confirmation.comparisons("white", "white")[0]


def gain_of(share: float) -> Truth:
    """Every operator but white noise gains this much, so the choice of candidate does not matter."""
    return lambda operator: 0.0 if operator.family == "white" else math.log1p(-share)


def wins_when_pressed(search: Simulation) -> bool:
    """Asks once, then with more trials, then twice with more seeds, and stops at a win."""
    comparison = search.ask()
    for more_seeds in False, True, True:
        if comparison.verdict != "better":
            comparison = search.ask(trials=4, seeds=comparison.seeds + 3 if more_seeds else None)
    return comparison.verdict == "better"


def first_false_wins(models: int, searches: int) -> list[int]:
    """All operators are equal. For each registered model whose `best` moves, the search that moves it."""
    found = []
    for model in range(models):
        tests = {}
        for number in range(searches):
            if wins_when_pressed(Simulation(100 * model + number, "quick", gain_of(0), 0.03, tests)):
                found.append(number + 1)
                break
    return found


def default_searches(
    count: int, preset: str, gain: float, spread: float, earlier: int = 0
) -> list[Comparison]:
    """Each follows `earlier` tests of its registered model."""
    return [
        Simulation(seed, preset, gain_of(gain), spread, {"earlier": earlier}).ask() for seed in range(count)
    ]


def main(count: int = 500) -> None:
    moved = np.array(first_false_wins(count, 20))
    for searches in 1, 7, 20:
        print(
            f"All equal, {searches} pressed searches: best moves in {(moved <= searches).sum() / count:.1%}"
        )
    verdicts = "better", "no_gain", "worse", "undecided"
    print(f"| Preset | Spread | True gain | Search | {' | '.join(verdicts)} | Mean seeds |\n{'|---' * 9}|")
    for preset, spread in ("quick", 0.03), ("quick", 0.05), ("standard", 0.015):
        margin = preset_settings(preset).confirm.margin
        for margins, earlier in (0, 0), (0.5, 0), (1, 0), (2, 0), (2, 6):
            duels = default_searches(count, preset, margins * margin, spread, earlier)
            found = Counter(comparison.verdict for comparison in duels)
            cells = [preset, f"{spread:.1%}", f"{margins * margin:.1%}", str(earlier + 1)]
            cells += [f"{found[verdict] / count:.1%}" for verdict in verdicts]
            print(
                f"| {' | '.join(cells)} | {fmean(comparison.seeds for comparison in duels):.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
