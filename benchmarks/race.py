"""freqdiff beside a tuned rival from stock parts, on the CPU under `quick`. It prints the ratios.

    python -m benchmarks.race --rival FILE.json [--dataset NAME|PATH] [--only step|quality|search]

FILE.json keeps the rival's tuning and pilot runs for each data set, so they are done once.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from bisect import bisect_left
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from benchmarks.common import on_one_core, process_pool, quick_request
from benchmarks.rivals import ALPHA, OURS, seeds_needed, stock_recipe, tuning_and_pilot
from benchmarks.stock.trial import PowerLawNoise, Training
from benchmarks.throughput import our_trainer
from benchmarks.timed import run_timed
from freqdiff import White
from freqdiff.files import read_json, write_json
from freqdiff.metrics.significance import ErrorRates
from freqdiff.runtime.placement import this_machine
from freqdiff.runtime.ray_compat import home_without_cloud_probe
from freqdiff.settings.presets import from_preset, parse_assignments
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.records import Run

WIDER = {"network.widths": [32, 64, 64], "network.groups": 8, "network.attention": 1}
STEP_SHAPES = {  # channels, side and settings
    "`quick`, grey, 32 px, batch 16": (1, 32, {}),
    "Colour, 64 px, batch 8": (3, 64, {"train.batch": 8}),
    "Colour, 24 px, batch 64": (3, 24, {"train.batch": 64}),
    "Widths 32, 64, 64, attention, batch 8": (3, 32, WIDER | {"train.batch": 8}),
}
STEP_ROUNDS, STEPS_A_ROUND = 9, 4
SHARES_OF_STEPS = [2 ** (-half / 2) for half in range(6, -1, -1)]
QUALITY_SEEDS = 4


class Race:
    def __init__(self, dataset, assignments, rivals, folder, pool):
        self.dataset, self.assignments, self.folder, self.pool = dataset, assignments, folder, pool
        self.changes = parse_assignments(assignments)
        self.data = quick_request(dataset, self.changes).prepare()
        self.settings, images, name = self.data.settings, self.data.dataset, self.data.protocol.name
        scoring, self.images = self.settings.eval, folder / "images.npz"
        real = {split: getattr(images, split)[: scoring.references] for split in ("validation", "test")}
        np.savez(self.images, train=images.train, **real)

        recipe = stock_recipe(self.settings, images.train.shape[1], size=images.train.shape[2:])
        known = read_json(rivals) if rivals.exists() else {}
        if name not in known:
            known[name] = tuning_and_pilot(recipe, scoring.confirmation_steps, self.images, pool)
            write_json(rivals, known)
        self.recipe, self.pilot = replace(recipe, **known[name]["tuned"]), known[name]["pilot"]
        spread = np.diff(np.log(self.pilot), axis=0).std(ddof=1)
        self.seeds = seeds_needed(spread, self.settings.confirm.margin)
        print(f"The rival's pilot has a spread of {spread:.1%}, so its t-test needs {self.seeds} seeds.")

    def step(self):
        print("\n| A step, ms | Ours, Adam | Ours, Muon | Rival | Rival, compiled | Compiling, s | Ratio |")
        print("|---" * 7 + "|")
        for name, times in zip(STEP_SHAPES, self.pool.map(time_steps, STEP_SHAPES.values()), strict=True):
            ratio = min(times[2:4]) / times[0]
            print(f"| {name} | {' | '.join(f'{value:.0f}' for value in times)} | {ratio:.2f}× |", flush=True)

    def quality(self):
        """Find our shortest run that is as good as the rival's trial, and compare the times of training."""
        mark, whole = geometric_mean(self.pilot[0]), self.settings.train.steps
        self.data.scorer("validation")

        @cache
        def ours(steps):
            changes = self.changes | {
                "train.steps": steps,
                "eval.steps": self.settings.eval.confirmation_steps,
            }
            jobs = [self.pool.submit(our_trial, self.dataset, changes, seed) for seed in range(QUALITY_SEEDS)]
            seconds, fids = zip(*(job.result() for job in jobs), strict=True)
            print(f"Our {steps} steps reach FID {geometric_mean(fids):.3f}.", flush=True)
            return np.median(seconds), geometric_mean(fids)

        lengths = [round(share * whole) for share in SHARES_OF_STEPS]
        steps = lengths[bisect_left(lengths[:-1], True, key=lambda steps: ours(steps)[1] <= mark)]
        jobs = [
            self.pool.submit(stock_training, self.recipe, self.images) for _ in range(this_machine().cores)
        ]
        theirs = np.median([job.result() for job in jobs]), mark
        show("Training to the rival's FID", {f"{OURS}, {steps} steps": ours(steps), "rival": theirs})

    def search(self):
        """Neither side has a cache, other than Inception's weights."""
        show("A whole search", dict([self._our_search(self.folder), self._stock_search(self.folder)]))

    def _our_search(self, folder):
        command = [sys.executable, "-m", "freqdiff", "search", "--dataset", self.dataset, "--json"]
        command += ["--family", "power_law", "--preset", "quick", "--local", "--home", folder / "home"]
        command += [f"--set={assignment}" for assignment in [*self.assignments, "run.device=cpu"]]
        timing = run_timed(command, {"FREQDIFF_CACHE": str(folder / "cache")})
        ledger = Ledger.read(*(folder / "home" / "searches").iterdir())
        # What the driver and Ray's daemons take from running trials is inside those trials' seconds.
        in_runs = sum(run.seconds for run in ledger.runs.values()) - timing.cpu_beside_trials
        overhead = timing.seconds - in_runs / this_machine().cores
        print(f"\nOur overhead is {overhead:.0f} s, or {overhead / timing.seconds:.1%} of our search.")
        print(f"Our peak memory is {timing.peak_bytes / 1e9:.2f} GB.")
        white = [run.final("fid") for run in ledger.of_role("confirm") if run.spec == "white"]
        title = f"{OURS}: {ledger.summary.tags['verdict']} on {len(white)} seeds"
        return title, (timing.seconds, geometric_mean(white))

    def _stock_search(self, folder):
        job = {
            "recipe": asdict(self.recipe),
            "images": str(self.images),
            "storage": str(folder / "tune"),
            "cores": this_machine().cores,
            "trials": self.settings.search.trials,
            "seeds": self.seeds,
            "test_steps": self.settings.eval.confirmation_steps,
            "margin": self.settings.confirm.margin,
            **asdict(ErrorRates.of_test(1, 1)),
        }
        (folder / "job.json").write_text(json.dumps(job))
        variables = home_without_cloud_probe(folder) | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        timing = run_timed([sys.executable, "-m", "benchmarks.stock.search", folder / "job.json"], variables)
        found = json.loads(next(line for line in timing.lines if line.startswith('{"operator"')))
        title = f"rival: {found['verdict']} on {self.seeds} seeds, spread {found['spread']:.1%}"
        return title, (timing.seconds, found["white_fid"])


def time_steps(shape):
    """Return each side's milliseconds a step, and the seconds of compilation. The sides take turns."""
    channels, side, changes = shape
    images = np.random.default_rng(0).integers(0, 256, (1024, channels, side, side), np.uint8)
    settings = [from_preset("quick", changes | {"train.optimizer": name}) for name in ("adam", "muon")]
    sides = [our_trainer(each, images, torch.device("cpu")) for each in settings]
    for mode in None, "default":
        recipe = stock_recipe(settings[0], channels, size=(side, side), compile_mode=mode)
        sides.append(Training(recipe, torch.tensor(images), PowerLawNoise(ALPHA, 1, side, "cpu")))
    rounds = [[seconds_for(STEPS_A_ROUND, each.step) for each in sides] for _ in range(1 + STEP_ROUNDS)]
    return *np.median(rounds[1:], 0) * 1000 / STEPS_A_ROUND, rounds[0][-1]


def seconds_for(count, step):
    start = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - start


def our_trial(dataset, changes, seed):
    """Return the seconds that training takes, and the FID that it reaches."""
    data = quick_request(dataset, changes).prepare()
    with tempfile.TemporaryDirectory() as folder:
        task = data.task("validation", Checkpoints(folder), on_one_core(data.settings))
        *_, trained, scored = task.trial(Run("trial", "trial", "", 0, White(), seed))
    return trained.run.seconds, scored.run.final("fid")


def stock_training(recipe, images):
    train = torch.tensor(np.load(images)["train"])
    return seconds_for(
        recipe.steps, Training(recipe, train, PowerLawNoise(0, 1, train.shape[-1], "cpu")).step
    )


def show(title, results):
    """Print each side's seconds and FID. Ours comes first."""
    print(f"\n| {title} | Seconds | Over ours | FID |\n|---|---|---|---|")
    ours, _ = next(iter(results.values()))
    for side, (seconds, fid) in results.items():
        print(f"| {side} | {seconds:.1f} | {seconds / ours:.2f}× | {fid:.3g} |", flush=True)


def main():
    parts = ["step", "quality", "search"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", type=Path, required=True)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--dataset", default="mnist-5k")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both sides")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, process_pool() as pool:
        race = Race(given.dataset, given.set, given.rival, Path(folder), pool)
        for part in given.only:
            getattr(race, part)()


if __name__ == "__main__":
    main()
