"""Tiny trainers, and the switches that make a CPU take a card's paths."""

import json
from pathlib import Path

import numpy as np
import torch

from freqdiff import PowerLaw
from freqdiff.data.spectrum import Spectrum
from freqdiff.training import card, compilation, precision
from freqdiff.training.blueprint import Blueprint
from freqdiff.training.labels import Classes
from freqdiff.training.model import new_process
from freqdiff.training.trainer import Trainer
from tests.support import tiny_settings

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (24, 3, 8, 8), np.uint8)
CLASSES = Classes(("cat", "dog", "owl"), (12, 8, 4))
LABELS = np.repeat(range(3), CLASSES.counts)
# This network has all that a U-Net lacks.
AWKWARD = f"{Path(__file__).with_name('awkward.py')}:Awkward"
WITH_DROPOUT = json.dumps(
    {
        "block_out_channels": [8],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "add_attention": False,
        "dropout": 0.3,
    }
)


def new_trainer(operator=None, images=IMAGES, device=CPU, seed=0, **changes):
    settings = tiny_settings(**{"network__widths": [8], "network__unshuffle": 1} | changes)
    process = new_process(settings, operator or PowerLaw(-0.5), Spectrum.measure(images))
    classes, labels = (CLASSES, LABELS) if settings.data.labels else (None, None)
    return Trainer(images, process, settings, seed, device, Blueprint.of(settings, classes), labels)


def losses(trainer, steps):
    return [float(trainer.step()) for _ in range(steps)]


def gradient(trainer):
    return torch.cat([weight.grad.flatten() for weight in trainer.weights])


def copy_of_state(trainer):
    return {name: value.clone() for name, value in trainer.state().items()}


def compile_with(monkeypatch, backend):
    torch.compiler.reset()
    monkeypatch.setitem(compilation.BACKENDS, "cpu", backend)


def compute_in(monkeypatch, dtype):
    for module in precision, card:
        monkeypatch.setattr(module, "half_precision", lambda device: dtype)
