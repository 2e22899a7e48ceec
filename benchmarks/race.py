"""freqdiff beside the same work from stock parts, on the CPU under `quick`. It prints the ratios.

python -m benchmarks.race [--only trial|search] [--dataset NAME|PATH] [--set KEY=VALUE]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import on_one_core, quick_request
from benchmarks.rivals import ALPHA, OURS, stock_recipe
from benchmarks.stock.trial import Judge, run_trial
from benchmarks.timed import run_timed
from freqdiff.noise.families import PowerLaw
from freqdiff.runtime.ray_compat import home_without_cloud_probe
from freqdiff.settings.presets import parse_assignments
from freqdiff.system import keep_freed_memory
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.records import Run


def prepared(given, **changes):
    request = quick_request(given.dataset, parse_assignments(given.set) | changes)
    return request.prepare(), request.placement.slots


def rivals(data):
    stock = stock_recipe(
        data.settings, data.dataset.train.shape[1], evaluations=data.settings.run.evaluations
    )
    solver = replace(stock, sampler="dpm_solver", sampler_steps=data.settings.eval.steps)
    return {"stock": stock, f"stock, DPM-Solver at {solver.sampler_steps} steps": solver}


def our_trial(given, seed):
    with tempfile.TemporaryDirectory() as folder:
        data = prepared(given, **{"run.evaluations": 1})[0]
        task = data.task("validation", Checkpoints(folder), on_one_core(data.settings))
        task.evaluators[""].scorer.score(task.images[:2])  # builds Inception, as the rival's Judge has
        start = time.perf_counter()
        *_, ending = task.trial(Run("trial", "trial", "", 0, PowerLaw(ALPHA), seed))
        return time.perf_counter() - start, ending.run.final("fid")


def stock_trial(recipe, images, seed):
    torch.set_num_threads(1)
    keep_freed_memory()
    with np.load(images) as data:
        train, judge = torch.tensor(data["train"]), Judge(recipe, torch.tensor(data["validation"]))
    start = time.perf_counter()
    (scores,) = run_trial(replace(recipe, evaluations=1), train, judge, ALPHA, 1, seed)
    return time.perf_counter() - start, scores["fid"]


def race_trials(given, data, cores, images):
    """Each trial has a new process and one core, with the other cores as busy as in a search."""
    data.scorer("validation")
    sides = {OURS: (our_trial, given)} | {name: (stock_trial, r, images) for name, r in rivals(data).items()}
    sides["stock, channels last"] = stock_trial, replace(rivals(data)["stock"], channels_last=True), images
    with ProcessPoolExecutor(cores, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = [
            (name, pool.submit(*job, seed)) for seed in range(given.repeats) for name, job in sides.items()
        ]
    results = {side: [job.result() for name, job in jobs if name == side] for side in sides}
    show("One trial", ((side, np.median(repeats, 0)) for side, repeats in results.items()))


def our_search(given, folder):
    """With no cache but the weights, which the rival has on disk too."""
    command = [
        sys.executable,
        "-m",
        "freqdiff",
        "search",
        "--dataset",
        given.dataset,
        "--family",
        "power_law",
    ]
    command += ["--preset", "quick", "--local", "--home", folder / "home", "--set", "run.device=cpu"]
    command += [f"--set={assignment}" for assignment in given.set]
    timing = run_timed(command, {"FREQDIFF_CACHE": str(folder / "cache")})
    (search,) = (folder / "home" / "searches").iterdir()
    return timing, Ledger.read(search)


def stock_search(recipe, settings, seeds, cores, images, folder):
    job = {"recipe": asdict(recipe), "images": str(images), "storage": str(folder / "tune"), "cores": cores}
    job |= {"trials": settings.search.trials, "seeds": seeds}
    (folder / "job.json").write_text(json.dumps(job))
    quiet = home_without_cloud_probe(folder) | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    quiet["PYTHONPATH"] = os.pathsep.join(sys.path)
    timing = run_timed([sys.executable, "-m", "benchmarks.stock.search", folder / "job.json"], quiet)
    return timing.seconds, json.loads(next(t for t in timing.lines if t.startswith('{"operator"')))[
        "white_fid"
    ]


def race_searches(given, data, cores, images):
    timing, ledger = our_search(given, images.parent)
    # What the driver and Ray's daemons take from running trials is inside those trials' seconds.
    overhead = (
        timing.seconds - (sum(run.seconds for run in ledger.runs.values()) - timing.cpu_beside_trials) / cores
    )
    print(f"\nOur overhead is {overhead:.0f} s, or {overhead / timing.seconds:.1%} of our search.")
    print(f"Our peak memory is {timing.peak_bytes / 1e9:.2f} GB.")

    def results():
        white = [run.final("fid") for run in ledger.of_role("confirm") if run.spec == "white"]
        yield OURS, (timing.seconds, np.mean(white))
        for name, recipe in rivals(data).items():
            yield name, stock_search(recipe, data.settings, len(white), cores, images, images.parent)

    show("A whole search", results())


def show(title, results):
    """Ours comes first."""
    print(f"\n| {title} | Seconds | Over ours | FID |\n|---|---|---|---|")
    ours = None
    for side, (seconds, fid) in results:
        ours = ours or seconds
        print(f"| {side} | {seconds:.1f} | {seconds / ours:.2f}× | {fid:.3g} |", flush=True)


RACES = {"trial": race_trials, "search": race_searches}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RACES)
    parser.add_argument("--dataset", default="mnist-5k")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--repeats", type=int, default=3, help="of each side's trial")
    given = parser.parse_args()
    data, cores = prepared(given)
    with tempfile.TemporaryDirectory() as folder:
        real = {
            split: getattr(data.dataset, split)[: data.settings.eval.references]
            for split in ("validation", "test")
        }
        np.savez(images := Path(folder, "images.npz"), train=data.dataset.train, **real)
        for name in [given.only] if given.only else RACES:
            RACES[name](given, data, cores, images)


if __name__ == "__main__":
    main()
