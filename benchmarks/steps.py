"""Test FID against training steps for each recipe, with white noise.

    python -m benchmarks.steps --out FILE.csv --dataset CIFAR --dataset FASHION --dataset QUICKDRAW

Rows that FILE.csv has are not measured again, so the command resumes. It draws FILE.png.
"""

import argparse
from concurrent.futures import as_completed
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmarks.common import process_pool, quick_request, resumed_csv
from freqdiff import White
from freqdiff.data.bands import to_pixels
from freqdiff.settings.presets import override
from freqdiff.training.model import new_process
from freqdiff.training.records import derive_seed
from freqdiff.training.trainer import Trainer

# The rate is constant, so a checkpoint is also the end of a shorter run.
SHARED = {
    "network": {"widths": [16, 24], "unshuffle": 2},
    "train": {"batch": 8, "optimizer": "adam", "cooldown": 0, "ema": 0.999},
    "eval": {"sampler": "dpm_solver", "steps": 14, "samples": 100, "references": 300},
}
WARMUP_STEPS, SEEDS = 20, 3
RATES = 2e-3, 5e-3
TUNING_STEPS = 1600
CHECKPOINTS = {"ddpm": (1600, 3200, 6400), "edm": (1600, 3200, 6400), "spectral": (800, 1600, 3200)}
COLUMNS = ["data", "split", "recipe", "rate", "seed", "steps", "fid"]


@cache
def prepared(dataset):
    return quick_request(dataset, SHARED).prepare()


def train(dataset, split, recipe, rate, number):
    """Return a row for each checkpoint of one run."""
    data, stops = prepared(dataset), CHECKPOINTS[recipe] if split == "test" else [TUNING_STEPS]
    schedule = {"train.steps": stops[-1], "train.lr": rate, "train.warmup": WARMUP_STEPS / stops[-1]}
    settings, seed = override(data.settings, schedule | {"recipe": recipe}), derive_seed(split, number)
    process = new_process(settings, White(), data.protocol.spectrum())
    trainer, rows = Trainer(np.asarray(data.dataset.train), process, settings, seed, torch.device("cpu")), []
    for stop in stops:
        while trainer.steps_done < stop:
            trainer.step()
        signal = torch.cat(list(trainer.ema.batches(settings.eval.samples, seed, settings.eval.steps)))
        fid = data.scorer(split).score(to_pixels(signal))["fid"]
        rows.append([data.dataset.name, split, recipe, rate, number, stop, round(fid, 3)])
    return rows


def train_all(runs, out):
    with resumed_csv(out, COLUMNS, 5) as (append, done), process_pool() as pool:
        left = [run for run in runs if (prepared(run[0]).dataset.name, *map(str, run[1:])) not in done]
        for job in as_completed([pool.submit(train, *run) for run in left]):
            for row in job.result():
                append(row)
    return pd.read_csv(out)


def measure(datasets, out):
    """Choose each recipe's rate on the validation split, and return the test rows of fresh seeds."""
    tuning = train_all(list(product(datasets, ["validation"], CHECKPOINTS, RATES, [0])), out)
    rates = tuning.query("split == 'validation'").sort_values("fid").groupby(["data", "recipe"]).rate.first()
    runs = [
        (dataset, "test", recipe, float(rates[prepared(dataset).dataset.name, recipe]), number)
        for number, dataset, recipe in product(range(SEEDS), datasets, CHECKPOINTS)
    ]
    return train_all(runs, out).query("split == 'test'")


def report(rows, picture):
    curves = rows.groupby(["data", "recipe", "rate", "steps"]).fid.agg(["mean", "sem"])
    print(curves.apply(lambda fid: f"{fid['mean']:.2f} ± {fid['sem']:.2f}", axis=1).unstack().to_string())
    figure = Figure(figsize=(4.2 * rows.data.nunique(), 3.6), layout="constrained")
    plots = figure.subplots(1, rows.data.nunique(), squeeze=False)[0]
    for plot, (data, own) in zip(plots, curves.reset_index().groupby("data"), strict=True):
        for recipe, curve in own.groupby("recipe"):
            plot.errorbar(curve.steps, curve["mean"], curve["sem"], marker="o", capsize=2, label=recipe)
        plot.set(title=data, xlabel="training steps", ylabel="test FID", xscale="log")
        plot.set_xticks(sorted(set(own.steps)))
        plot.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        ours = own.query("recipe == 'spectral'")
        for recipe, mark in own.query("recipe != 'spectral'").groupby("recipe")["mean"].min().items():
            found = next((f"by step {steps}" for steps in ours.steps[ours["mean"] <= mark]), "never")
            print(f"{data}: spectral reaches {recipe}'s best FID, {mark:.2f}: {found}")
    plots[0].legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dataset", action="append", required=True)
    given = parser.parse_args()
    report(measure(given.dataset, given.out), given.out.with_suffix(".png"))
