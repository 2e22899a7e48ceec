"""The search: Ray Tune with default Optuna, then the best trial and white noise on fresh seeds.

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
from scipy.stats import ttest_ind

from benchmarks.stock.trial import Judge, Recipe, run_trial

WHITE = {"alpha": 0.0, "dc_gain": 1.0}
SPACE = {"alpha": tune.uniform(-1, 0.5), "dc_gain": tune.loguniform(1, 4)}


def objective(config, recipe, images, judge):
    operator, seed = config.get("operator", config), int(np.random.default_rng().integers(2**31))
    for scores in run_trial(
        recipe, torch.tensor(images), judge, operator["alpha"], operator["dc_gain"], seed
    ):
        tune.report(scores)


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


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    recipe = Recipe(**job["recipe"])
    ray.init("local", num_cpus=job["cores"], include_dashboard=False, log_to_driver=False)
    optuna = OptunaSearch(points_to_evaluate=[WHITE])
    trials = fit(job, recipe, "validation", SPACE, search_alg=optuna, num_samples=job["trials"])
    best = min((trial for trial in trials if trial.config != WHITE), key=lambda t: t.metrics["fid"]).config
    comparison = {"operator": tune.grid_search([best, WHITE])}
    runs = fit(job, replace(recipe, evaluations=1), "test", comparison, num_samples=job["seeds"])
    fids = [[run.metrics["fid"] for run in runs if run.config["operator"] == side] for side in (best, WHITE)]
    p = ttest_ind(*np.log(fids), equal_var=False).pvalue
    print(json.dumps({"operator": best, "fid": np.mean(fids[0]), "white_fid": np.mean(fids[1]), "p": p}))


if __name__ == "__main__":
    main()
