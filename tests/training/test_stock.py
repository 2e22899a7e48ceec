import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import freqdiff
from freqdiff import InputError, PowerLaw, cli
from freqdiff.data.spectrum import Spectrum
from freqdiff.settings.presets import PRESETS, from_preset
from freqdiff.training.model import Model, new_network, new_process
from freqdiff.training.pipeline import export_model
from freqdiff.training.records import derive_seed
from freqdiff.training.stock import stock_sampler
from tests.support import TINY, example, tiny_settings
from tests.training.trainers import CPU, IMAGES

STOCK = {"eval.sampler": "stock"}
WHOLE_PIXELS = TINY | {"network": {"widths": [8, 8]}}
LEARNED_TIME = {"time_embedding_type": "learned", "num_train_timesteps": 1000}


def stock_settings(scheduler=None, **changes):
    stock = {"eval__sampler": "stock", "train__as_sampled": False, "network__unshuffle": 1}
    return tiny_settings(**stock | {"own__scheduler": scheduler and json.dumps(scheduler)} | changes)


@pytest.mark.parametrize(
    ("recipe", "scheduler", "kind"),
    [
        ("ddpm", None, "DDPMPipeline"),
        ("ddpm", {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"}, "DDPMPipeline"),
        ("ddpm", {"_class_name": "DPMSolverMultistepScheduler", "thresholding": True}, "DDPMPipeline"),
        ("ddpm", {"_class_name": "EulerAncestralDiscreteScheduler"}, "ConsistencyModelPipeline"),
        ("flow", None, "DDPMPipeline"),
        ("flow", {"_class_name": "FlowMatchHeunDiscreteScheduler", "shift": 3.0}, "DDPMPipeline"),
        ("edm", None, "ConsistencyModelPipeline"),
        ("edm", {"_class_name": "EDMDPMSolverMultistepScheduler"}, "ConsistencyModelPipeline"),
    ],
    ids=str,
)
def test_the_samples_are_those_of_the_real_pipeline(recipe, scheduler, kind, tmp_path):
    settings, generator = stock_settings(scheduler, recipe=recipe), torch.manual_seed(0)
    network = new_network(settings, IMAGES.shape[1:], CPU).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2, generator=generator)
    model = Model(network, new_process(settings, PowerLaw(-1), Spectrum.measure(IMAGES)), settings)
    [ours] = model.batches(3, 7, steps := 30)
    export_model(model, tmp_path / "pipeline")
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    generator.manual_seed(derive_seed(7, "samples", 0))
    theirs = pipeline(3, generator=generator, num_inference_steps=steps, output_type="np").images
    assert type(pipeline).__name__ == kind
    assert (ours.abs() < 0.99).any()
    assert np.abs((ours / 2 + 0.5).clamp(0, 1).movedim(1, -1).numpy() - theirs).max() < 0.5 / 255


def test_an_overflow_is_not_hidden_by_the_schedulers_clipping():
    images = stock_sampler(stock_settings(), (8, 8)).sample(
        lambda x, t: x * torch.inf, torch.randn(1, 1, 2, 2), 2
    )
    assert not images.isfinite().any()


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({"recipe": "spectral"}, (8, 8), "no scheduler for the spectral recipe"),
        ({"train__as_sampled": True}, (8, 8), "train.as_sampled"),
        ({"network__unshuffle": 2}, (8, 8), "network.unshuffle=1"),
        ({"band__omit": "0.4:0.6"}, (8, 8), "without --omit"),
        ({}, (8, 7), "a multiple of 2"),
        ({"own__unet": "{}"}, (28, 28), "a multiple of 8"),
        ({"recipe": "edm"}, (8, 16), "only square images"),
        ({"scheduler": {"_class_name": "UniPCMultistepScheduler"}}, (8, 8), "takes no generator"),
        ({"scheduler": {"num_train_timesteps": 5}}, (8, 8), "lower eval.steps to 2"),
        ({"scheduler": {"timestep_spacing": "even"}}, (8, 8), "cannot take 3 steps"),
        (
            {"scheduler": {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading"}},
            (8, 8),
            "timestep_spacing to trailing",
        ),
        (
            {"scheduler": {"_class_name": "EulerDiscreteScheduler"}, "own__unet": json.dumps(LEARNED_TIME)},
            (8, 8),
            "fractional timesteps",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_pipeline_can_sample_is_refused(changes, size, message):
    with pytest.raises(InputError, match=message):
        stock_sampler(stock_settings(**changes), size)


def test_values_are_refused_before_any_trial(workplace):
    np.save("values.npy", np.random.default_rng(0).normal(size=(200, 2, 8, 8)).astype(np.float32))
    with pytest.raises(InputError, match="this data is values"):
        freqdiff.search("values.npy", "power_law", settings=WHOLE_PIXELS | STOCK)
    assert not Path("freqdiff-runs/searches").exists()


def test_a_saved_model_takes_the_other_sampler_if_it_was_trained_on_every_level(workplace, monkeypatch):
    freqdiff.train("mnist-5k", "power_law:alpha=-1", "stock", settings=WHOLE_PIXELS | STOCK)
    assert not torch.equal(
        freqdiff.sample("stock", 2), freqdiff.sample("stock", 2, settings={"eval.sampler": "ddpm"})
    )
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"] | {"eval": TINY["eval"]})
    assert "(stock, 6 steps)" in freqdiff.evaluate("stock", "mnist-5k", preset="quick").measured
    freqdiff.train("mnist-5k", "power_law:alpha=-1", "ours", settings=WHOLE_PIXELS)
    with pytest.raises(InputError, match=r"train\.as_sampled leaves untrained"):
        freqdiff.sample("ours", 2, settings=STOCK)


@pytest.mark.parametrize("own", [{}, {"own.unet": "{}"}])
def test_asking_for_stock_sampling_trains_every_level(own):
    assert not from_preset("quick", {"eval": {"sampler": "stock"}} | own).train.as_sampled


def test_the_manuals_examples_and_a_pipeline_that_needs_no_freqdiff(tiny_quick, capsys):
    exec(example("how-to/stock.md", "python", 0), {})
    assert cli.run(["export", "model", "--out", "again"]) == 0
    printed = capsys.readouterr().out.splitlines()[-1].strip()
    assert "num_inference_steps=6" in printed
    script = [
        "import sys, diffusers; sys.modules['freqdiff'] = None",
        example("how-to/stock.md", "python", 1),
        f"print([image.size for image in images + {printed}.images])",
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(script)], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.splitlines()[-1:] == [str([(32, 32)] * 5)], done.stderr
    assert not list(Path("pipeline").rglob("*.py"))

    exec(example("how-to/stock.md", "python", 2), names := {})
    assert [image.size for image in names["images"]] == [(32, 32)] * 4
