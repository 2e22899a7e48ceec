"""Tiny trainers, and the switches that make a CPU take a card's paths."""

import json

import numpy as np
import torch

from freqdiff import PowerLaw
from freqdiff.data.spectrum import Spectrum
from freqdiff.training import card, compilation, precision
from freqdiff.training.model import new_process
from freqdiff.training.trainer import Trainer
from tests.support import tiny_settings

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (24, 3, 8, 8), np.uint8)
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


def new_trainer(operator=None, images=IMAGES, device=CPU, **changes):
    settings = tiny_settings(**{"network__widths": [8], "network__unshuffle": 1} | changes)
    process = new_process(settings, operator or PowerLaw(-0.5), Spectrum.measure(images))
    return Trainer(images, process, settings, 0, device)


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
