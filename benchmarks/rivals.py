"""The rival's recipe for the work that our settings describe, tuned on each data set.

Its tuning, and the pilot runs that size its t-test, are never counted in its time.
"""

from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import torch
from scipy import stats

from benchmarks.stock.judge import Judge
from benchmarks.stock.recipe import Recipe
from benchmarks.stock.trial import run_trial
from freqdiff.metrics.significance import ErrorRates
from freqdiff.metrics.weights import find_weights
from freqdiff.training.model import new_network

OURS = "freqdiff"
ALPHA = -0.3  # of the power law that both sides are timed with
# Each setting in turn takes its best value. The first value is the default.
CHOICES = {
    "prediction": ["v_prediction", "epsilon"],
    "betas": ["linear", "squaredcos_cap_v2"],
    "lr": [5e-3, 2.5e-3, 1e-2, 2e-2],
    "lr_schedule": ["cosine", "linear"],
    "solver": ["sde-dpmsolver++", "dpmsolver++"],
    "zero_init": [False, True],
    "highest_sigma": [1e6, 20],
    "karras_sigmas": [False, True],
}
PILOT_SEEDS = 6


def stock_recipe(settings, channels, data_dir=None, size=(32, 32), **changes):
    same = {
        "unet": dict(new_network(settings, (channels, *size), torch.device("meta")).unet.config),
        "steps": settings.train.steps,
        "batch": settings.train.batch,
        "samples": settings.eval.samples,
        "sampler_steps": settings.eval.steps,
        "inception_weights": str(find_weights("inception", data_dir)),
        "inception_px": settings.eval.input_px,
    }
    # diffusers lists the keys that were left at their defaults in no fixed order.
    same["unet"].pop("_use_default_values", None)
    return Recipe(**same | changes)


def tuning_and_pilot(recipe, test_steps, images, pool):
    """Return the settings with the lowest validation FID, and the FIDs that they give on further seeds.

    The first row of those is white noise's, and the second a power law's on the same seeds.
    """
    best = pool.submit(validation_fid, recipe, images, 0, 0)
    for name, (_, *others) in CHOICES.items():
        recipes = [recipe, *(replace(recipe, **{name: value}) for value in others)]
        jobs = [best, *(pool.submit(validation_fid, other, images, 0, 0) for other in recipes[1:])]
        recipe, best = min(zip(recipes, jobs, strict=True), key=lambda pair: pair[1].result())
    tested, seeds = replace(recipe, sampler_steps=test_steps), range(1, 1 + PILOT_SEEDS)
    jobs = [[pool.submit(validation_fid, tested, images, a, seed) for seed in seeds] for a in (0, ALPHA)]
    pilot = [[round(job.result(), 4) for job in side] for side in jobs]
    return {"tuned": {name: getattr(recipe, name) for name in CHOICES}, "pilot": pilot}


def seeds_needed(spread, margin):
    """Return the seeds at which a paired t-test has the two error rates of our first test."""
    errors = ErrorRates.of_test(1, 1)

    def chance_to_miss(seeds):
        shift = -np.log1p(-margin) / spread * seeds**0.5
        return stats.nct.cdf(stats.t.isf(errors.false_win, seeds - 1), seeds - 1, shift)

    return next(seeds for seeds in count(2) if chance_to_miss(seeds) <= errors.false_loss)


def validation_fid(recipe, images, alpha, seed):
    train, judge = loaded(images, recipe.inception_weights, recipe.inception_px, recipe.samples)
    return run_trial(recipe, train, judge, alpha, 1, seed)["fid"]


@cache
def loaded(images, weights, px, samples):
    """Return the training images, and a judge that holds the validation images' statistics."""
    recipe = Recipe({}, 0, 0, samples, 0, weights, px)
    with np.load(images) as data:
        return torch.tensor(data["train"]), Judge(recipe, torch.tensor(data["validation"]))
