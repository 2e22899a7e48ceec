"""The rival's recipe for the work that our settings describe."""

import torch

from benchmarks.stock.trial import Recipe
from freqdiff.metrics.weights import find_weights
from freqdiff.training.model import new_network

OURS = "freqdiff"
ALPHA = -0.3  # of the power law that both sides are timed with
ADAM_RATE_OVER_MUONS = 0.5  # `quick`'s rate is too high for Adam alone


def stock_recipe(settings, channels, data_dir=None, size=(32, 32), **changes):
    train, scoring = settings.train, settings.eval
    same = {
        "unet": dict(new_network(settings, (channels, *size), torch.device("meta")).unet.config),
        "steps": train.steps,
        "batch": train.batch,
        "lr": train.lr * (ADAM_RATE_OVER_MUONS if train.optimizer == "muon" else 1),
        "samples": scoring.samples,
        "inception_weights": str(find_weights("inception", data_dir)),
        "inception_px": scoring.input_px,
    }
    return Recipe(**same | changes)
