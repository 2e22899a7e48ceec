"""The search: Ray Tune with default Optuna, then a paired t-test of the best trial on fresh seeds.

python -m benchmarks.stock.search JOB.json
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import ray
import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from scipy.stats import ttest_rel

from benchmarks.stock.judge import Judge
from benchmarks.stock.recipe import Recipe
from benchmarks.stock.trial import run_trial

WHITE = {"alpha": 0.0, "dc_gain": 1.0}
SPACE = {"alpha": tune.uniform(-1, 0.5), "dc_gain": tune.loguniform(1, 4)}


def objective(config, recipe, images, judge):
    operator, seed = config.get("operator", config), config.get("seed", 0)
    return run_trial(recipe, torch.tensor(images), judge, operator["alpha"], operator["dc_gain"], seed)


def fit(job, recipe, split, space, **options):
    with np.load(job["images"]) as data:
        shared = {"images": data["train"], "judge": Judge(recipe, torch.tensor(data[split]))}
    config = tune.TuneConfig(
        metric="fid", mode="min", max_concurrent_trials=job["cores"], reuse_actors=True, **options
    )
    trainable = tune.with_parameters(objective, recipe=recipe, **shared)
    storage = tune.RunConfig(storage_path=job["storage"], verbose=0)
    results = tune.Tuner(trainable, param_space=space, tune_config=config, run_config=storage).fit()
    if results.errors:
        raise results.errors[0]
    return results


def judged(fids, job):
    """Return the verdict on the first row of `fids`, whose second row is white noise's."""
    logs = np.log(fids)
    low = ttest_rel(*logs, alternative="greater").confidence_interval(1 - job["false_loss"]).low
    high = ttest_rel(*logs, alternative="less").confidence_interval(1 - job["false_win"]).high
    holds = {"better": high < 0, "worse": low > 0, "no_gain": low > np.log1p(-job["margin"])}
    verdict = next((name for name, true in holds.items() if true), "undecided")
    spread = np.std(logs[0] - logs[1], ddof=1)
    return {"verdict": verdict, "white_fid": np.exp(logs[1].mean()), "spread": spread}


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    recipe = Recipe(**job["recipe"])
    ray.init("local", num_cpus=job["cores"], include_dashboard=False, log_to_driver=False)
    optuna = OptunaSearch(points_to_evaluate=[WHITE], seed=0)
    trials = fit(job, recipe, "validation", SPACE, search_alg=optuna, num_samples=job["trials"])
    best = min((trial for trial in trials if trial.config != WHITE), key=lambda t: t.metrics["fid"]).config
    seeds = range(100, 100 + job["seeds"])
    comparison = {"operator": tune.grid_search([best, WHITE]), "seed": tune.grid_search(list(seeds))}
    runs = fit(job, replace(recipe, sampler_steps=job["test_steps"]), "test", comparison)
    runs = sorted(runs, key=lambda run: run.config["seed"])
    fids = [[run.metrics["fid"] for run in runs if run.config["operator"] == side] for side in (best, WHITE)]
    print(json.dumps({"operator": best} | judged(fids, job)))


if __name__ == "__main__":
    main()
