"""How many trials each way of searching needs to come within seed noise of the best operator.

    python -m benchmarks.strategies --dataset mnist-5k --dataset CIFAR --dataset QUICKDRAW

Scores are drawn from surfaces fitted to real trials. Ours is the product's own study and choice of candidate.
"""

import argparse
from itertools import count, product

import numpy as np
import optuna
import torch

from benchmarks.error_rate import Simulation
from benchmarks.measurements import prepared
from benchmarks.surfaces import PAPERS_SEEDS, surfaces
from freqdiff.noise.serialization import parse_operator
from freqdiff.settings.presets import override
from freqdiff.tuning.proposals import choose
from freqdiff.tuning.study import Study

RELIABILITY, STREAK, MOST_TRIALS, GRID_POINTS = 0.8, 3, 60, 9


def ours(surface, seed):
    """Each strategy yields the operator that it would answer with, after each trial."""
    ledger = Simulation(seed, "quick", surface, surface.spread)
    for run in Study(
        ledger, [surface.space], override(ledger.settings, {"search.trials": MOST_TRIALS})
    ).runs():
        ledger.execute([run])
        yield parse_operator(choose([surface.space], ledger.of_role("trial"), "fid") or "white")


def default_tpe(surface, seed):
    study, rng = (
        optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)),
        np.random.default_rng(seed),
    )
    for _ in count():
        trial = study.ask()
        operator = surface.space.at([trial.suggest_float(name, 0, 1) for name in surface.space.searched])
        study.tell(trial, np.exp(surface(operator) + rng.normal(0, surface.spread)))
        yield surface.space.at(study.best_params.values())


def papers_grid(surface, seed):
    """Its one answer: the lowest mean of three seeds at nine points."""
    dimensions = len(surface.space.searched)
    axis = np.linspace(0, 1, round(GRID_POINTS ** (1 / dimensions)))
    operators = [surface.space.at(point) for point in product(axis, repeat=dimensions)]
    luck = np.random.default_rng(seed).normal(0, surface.spread, (GRID_POINTS, PAPERS_SEEDS))
    return operators[np.exp([[surface(operator)] for operator in operators] + luck).mean(1).argmin()]


def trials_needed(strategy, surface, repeats):
    """The first of three counts running at which four searches in five have a good answer."""
    searches, streak = zip(*(strategy(surface, seed) for seed in range(repeats)), strict=True), 0
    for trials, answers in zip(range(1, MOST_TRIALS + 1), searches, strict=False):
        streak = streak + 1 if np.mean([surface.is_good(answer) for answer in answers]) >= RELIABILITY else 0
        if streak == STREAK:
            return trials - STREAK + 1
    return f"over {MOST_TRIALS - STREAK}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", action="append", required=True)
    parser.add_argument("--repeats", type=int, default=100)
    given = parser.parse_args()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("| Data | Family | Seed noise | Good share | Ours | Default TPE | The grid is right |")
    print("|---" * 7 + "|")
    for protocol in (prepared(dataset).protocol for dataset in given.dataset):
        for surface in surfaces(protocol):
            needed = [trials_needed(strategy, surface, given.repeats) for strategy in (ours, default_tpe)]
            grid = np.mean([surface.is_good(papers_grid(surface, seed)) for seed in range(given.repeats)])
            about = f"{protocol.subject} | {surface.space.family} | {surface.spread:.1%}"
            print(
                f"| {about} | {surface.good_share:.0%} | {needed[0]} | {needed[1]} | {grid:.0%} |", flush=True
            )


if __name__ == "__main__":
    main()
