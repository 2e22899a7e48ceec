"""How many steps `spectral` with a searched operator needs to reach the FID of two white-noise baselines.

    python -m benchmarks.steps run --folder DIR --dataset cifar10 --dataset fashion-mnist --dataset quickdraw
    python -m benchmarks.steps report --folder DIR

Every training is kept in DIR as it ends, so the first command resumes.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import freqdiff
from benchmarks.common import quick_request
from benchmarks.steps_report import BASELINES, report
from freqdiff.data.bands import to_pixels
from freqdiff.errors import Diverged
from freqdiff.files import digest, write_json
from freqdiff.noise.serialization import parse_operator
from freqdiff.runtime.placement import this_machine
from freqdiff.settings.presets import override
from freqdiff.system import keep_freed_memory
from freqdiff.training.model import new_process
from freqdiff.training.records import derive_seed
from freqdiff.training.trainer import Trainer

# Fixed beforehand. The rate is constant, so a checkpoint is also a shorter run's end.
SHARED = {
    "network": {"widths": [16, 24], "unshuffle": 2},
    "train": {"batch": 8, "optimizer": "adam", "cooldown": 0, "ema": 0.999, "as_sampled": False},
    "eval.sampler": "dpm_solver",
    "run.device": "cpu",
}
ROUGH = {"eval": {"samples": 200, "references": 1000, "input_size": 75, "steps": 14}}
FULL = {"eval": {"samples": 100, "references": 300, "input_size": 299, "steps": 14}}
WARMUP_STEPS = 20
RATES, RATE_STEP, TUNING_STEPS = (2e-3, 5e-3, 1.25e-2), 2.5, 800
FAMILIES, TRIALS, GAIN_TRIALS, SEARCH_STEPS = "power_law,data_matched", 8, 5, 400
SEEDS = 3
CHECKPOINTS = {
    "ddpm": (1600, 3200, 6400),
    "edm": (1600, 3200, 6400),
    "searched": (400, 800, 1600, 3200),
    "white": (800, 1600),
    "gain": (800,),
}


@dataclass(frozen=True)
class Training:
    dataset: str
    arm: str
    recipe: str
    spec: str
    rate: float
    seed: int
    checkpoints: tuple[int, ...]
    final: bool  # scored at 299 px on both splits; otherwise at 75 px on validation

    def path(self, folder):
        return folder / "trainings" / f"{digest(asdict(self))[:12]}.json"


@cache
def prepared(dataset, final):
    return quick_request(dataset, SHARED | (FULL if final else ROUGH)).prepare()


def schedule(steps, rate):
    return {"train.steps": steps, "train.lr": rate, "train.warmup": WARMUP_STEPS / steps}


def train(training, folder):
    if (path := training.path(folder)).exists():
        return json.loads(path.read_text())
    torch.set_num_threads(1)
    keep_freed_memory()
    data = prepared(training.dataset, training.final)
    changes = {"recipe": training.recipe} | schedule(training.checkpoints[-1], training.rate)
    settings = override(data.settings, changes)
    process = new_process(
        settings, data.protocol.fitted(parse_operator(training.spec)), data.protocol.spectrum()
    )
    seed = derive_seed(training.arm, training.final, training.seed)
    trainer = Trainer(np.asarray(data.dataset.train), process, settings, seed, torch.device("cpu"))
    scorers = {split: data.scorer(split) for split in ("validation", "test")[: 1 + training.final]}
    curve, seconds = [], 0.0
    for stop in training.checkpoints:
        started = time.process_time()
        while trainer.steps_done < stop:
            trainer.step()
        seconds += time.process_time() - started
        curve.append({"step": stop, "seconds": seconds} | fids(trainer.ema, seed, scorers))
    write_json(path, result := asdict(training) | {"data": data.dataset.name, "curve": curve})
    print(data.dataset.name, training.arm, training.spec, training.rate, curve, flush=True)
    return result


def fids(model, seed, scorers):
    scoring = model.settings.eval
    try:
        images = to_pixels(torch.cat(list(model.batches(scoring.samples, seed, scoring.steps))))
    except Diverged:
        return dict.fromkeys(scorers, 1e9)
    features = scorers["validation"].network.features(images, images.device)
    return {split: scorer.score(images, features)["fid"] for split, scorer in scorers.items()}


def train_all(trainings, folder):
    """A process for each core, the longest trainings first."""
    trainings = sorted(trainings, key=lambda training: (training.seed, -training.checkpoints[-1]))
    with ProcessPoolExecutor(this_machine().cores, get_context("spawn")) as pool:
        return list(pool.map(train, trainings, [folder] * len(trainings)))


def best_rates(results):
    results = sorted(results, key=lambda result: -min(point["validation"] for point in result["curve"]))
    return {(result["dataset"], result["recipe"]): result["rate"] for result in results}


def tuned_rates(datasets, folder):
    """The same grid and length for each recipe. Where its best is at an end, the grid grows that way."""
    grids = {(dataset, recipe): list(RATES) for dataset in datasets for recipe in ("ddpm", "edm", "spectral")}
    for _ in range(3):
        trainings = [
            Training(dataset, recipe, recipe, "white", rate, 0, (TUNING_STEPS,), False)
            for (dataset, recipe), rates in grids.items()
            for rate in rates
        ]
        best = best_rates(train_all(trainings, folder))
        for key, rates in grids.items():
            if best[key] in (min(rates), max(rates)):
                rates.append(best[key] * RATE_STEP if best[key] == max(rates) else best[key] / RATE_STEP)
    return best


def searched(dataset, rate, folder):
    """The product's own search, for a shape and for `gain` alone."""
    if (path := folder / "searches" / f"{digest(dataset, rate)[:12]}.json").exists():
        return json.loads(path.read_text())
    (gain_only := folder / "gain.yaml").write_text(
        "family: white\nparameters: {gain: {low: 0.25, high: 4, log: true}}"
    )
    settings = SHARED | ROUGH | schedule(SEARCH_STEPS, rate) | {"confirm.seeds": 0, "run.evaluations": 1}
    options = {
        "preset": "quick",
        "recipe": "spectral",
        "settings": settings,
        "home": folder / "home",
        "local": True,
    }
    shape = freqdiff.search(dataset, FAMILIES, trials=TRIALS, **options)
    gain = freqdiff.search(dataset, space=gain_only, trials=GAIN_TRIALS, **options)
    found = {
        "data": shape.result.protocol.subject,
        "searched": str(shape.candidate),
        "gain": str(gain.candidate),
    }
    write_json(path, found := found | {"steps": TRIALS * SEARCH_STEPS})
    return found


def final(dataset, arm, spec, rate, seed):
    return Training(
        dataset, arm, arm if arm in BASELINES else "spectral", spec, rate, seed, CHECKPOINTS[arm], True
    )


def retuned_at_length(rates, folder):
    """A long run may prefer a lower rate, so each baseline's first seed tries both. Validation decides."""
    trainings = [
        final(dataset, recipe, "white", rate / slower, 0)
        for (dataset, recipe), rate in rates.items()
        for slower in (1, RATE_STEP)
        if recipe in BASELINES
    ]
    return rates | best_rates(train_all(trainings, folder))


def run(datasets, folder):
    rates = tuned_rates(datasets, folder)
    found = {dataset: searched(dataset, rates[dataset, "spectral"], folder) for dataset in datasets}
    for dataset, split in product(datasets, ("validation", "test")):
        prepared(dataset, True).scorer(split)  # once, and not in every process
    rates = retuned_at_length(rates, folder)
    trainings = [
        final(
            dataset,
            arm,
            found[dataset].get(arm, "white"),
            rates.get((dataset, arm), rates[dataset, "spectral"]),
            seed,
        )
        for dataset, arm, seed in product(datasets, CHECKPOINTS, range(SEEDS))
    ]
    train_all(trainings, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--dataset", action="append", default=[])
    arguments = parser.parse_args()
    if arguments.action == "run":
        arguments.folder.mkdir(parents=True, exist_ok=True)
        run(arguments.dataset, arguments.folder.absolute())
    report(arguments.folder)
