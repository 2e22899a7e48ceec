"""How often searches say `better`, through the real study, selection and confirmation code.

    python benchmarks/error_rate.py

Scores are drawn instead of trained. Trials are spread evenly instead of asked of Optuna, which would take
hours here and has no part in the error rate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from freqdiff.metrics.duel import Duel
from freqdiff.noise.operator import Operator
from freqdiff.settings.presets import override, preset_settings
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.run import Report, Run
from freqdiff.tuning.confirmation import confirm, look_at
from freqdiff.tuning.space import shipped_space
from freqdiff.tuning.study import CANDIDATE, Study

SPACE = shipped_space("power_law")
MOST_SEEDS = 40


class Simulation(Ledger):
    """A search whose ledger stays in memory, and whose log FID is `truth` plus seed noise."""

    def __init__(self, seed: int, preset: str, truth: Callable[[Operator], float], spread: float) -> None:
        super().__init__(Path("simulated"), {"seed": seed})
        self.settings = override(preset_settings(preset), {"confirm.control_trials": 0})
        self.truth, self.spread = truth, spread

    def _write(self, name: str, content: dict) -> None:
        pass

    def execute(self, split: str, runs: Iterator[Run], count: int) -> None:
        for run in runs:
            fid = 20 * math.exp(
                self.truth(run.operator) + np.random.default_rng(run.seed).normal(0, self.spread)
            )
            self.put(Report(replace(run, state="complete", curves={"fid": [(1, fid)]})))

    def ask(self, more_trials: int = 0, seeds: int = 0) -> Duel:
        trials = max(len(self.of_role("trial")), self.settings.search.trials) + more_trials
        study = Study(self, [SPACE], override(self.settings, {"search.trials": trials}))
        with patch("freqdiff.tuning.proposals.observations", return_value=[]):
            self.execute("validation", study.runs(), study.remaining())
        look = look_at(self, [study.choices()[CANDIDATE]], max(seeds, self.settings.confirm.seeds))
        return confirm(self, look, {"white": "white"}, "fid", self.execute)[0]


def once(search: Simulation) -> bool:
    return search.ask().verdict == "better"


def as_advised(search: Simulation) -> bool:
    """Raises the seeds to the number suggested, up to three times."""
    duel = search.ask()
    for _ in range(3):
        if duel.verdict == "undecided" and duel.seeds < MOST_SEEDS:
            duel = search.ask(seeds=min(duel.seeds_to_settle or MOST_SEEDS, MOST_SEEDS))
    return duel.verdict == "better"


def until_it_wins(search: Simulation) -> bool:
    """Looks twelve times, adding a seed each time and four trials every third time, and stops at a win."""
    first = search.settings.confirm.seeds
    return any(search.ask(4 * (n % 3 == 2), first + n).verdict == "better" for n in range(12))


def all_equal(operator: Operator) -> float:
    return 0.0


def ten_per_cent(operator: Operator) -> float:
    """A bowl in α: 10 % below white at α = −0.5, level with it at 0 and −1, and worse above 0."""
    alpha = operator.parameters.get("alpha", 0.0)
    return math.log(0.9) * (1 - ((alpha + 0.5) / 0.5) ** 2)


def rate(user: Callable[[Simulation], bool], count: int, *arguments: object) -> float:
    return sum(user(Simulation(seed, *arguments)) for seed in range(count)) / count


def main() -> None:
    print("| Truth | Seed spread | User | `quick` | `standard` |\n|---|---|---|---|---|")
    rows = [(all_equal, 0.05, user, 2000) for user in (once, as_advised, until_it_wins)]
    rows += [(ten_per_cent, spread, user, 500) for spread in (0.02, 0.05, 0.1) for user in (once, as_advised)]
    for truth, spread, user, count in rows:
        rates = [
            f"{100 * rate(user, count, preset, truth, spread):.1f} %" for preset in ("quick", "standard")
        ]
        print(f"| {truth.__name__} | {spread:.0%} | {user.__name__} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
