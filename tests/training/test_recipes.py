"""The `flow` and `edm` recipes, from a search to an exported pipeline."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline

import freqdiff
from freqdiff import InputError
from tests.support import TINY, example
from tests.training.trainers import WITH_DROPOUT

GREY_UNET = json.loads(WITH_DROPOUT) | {"in_channels": 1, "out_channels": 1}
SETTINGS = {section: values for section, values in TINY.items() if section != "network"} | {"train.steps": 2}


def saved(model):
    settings = json.loads(Path(model, "model.json").read_text())["settings"]
    return settings["recipe"], json.loads(settings["own"]["scheduler"] or "null")


def test_the_manuals_search_under_flow(tiny_quick):
    exec(example("how-to/recipes.md", "python", 0), names := {})
    assert (saved("model"), names["images"].shape) == (("flow", None), (16, 1, 32, 32))


def test_the_manuals_schedulers_are_exported_with_their_models(tiny_quick):
    exec(example("how-to/recipes.md", "python", 1), {})
    for model, key, value in ("edm", "sigma_max", 40), ("flow", "shift", 3):
        freqdiff.export_pipeline(model, f"{model}-pipeline")
        pipeline = DiffusionPipeline.from_pretrained(f"{model}-pipeline", trust_remote_code=True)
        assert pipeline.scheduler.config[key] == value
        drawn = pipeline(2, torch.Generator().manual_seed(5), output_type="pt").images
        seed = int(torch.randint(2**62, (), generator=torch.Generator().manual_seed(5)))
        assert (255 * drawn - freqdiff.sample(model, 2, seed=seed)).abs().max() < 1.01
        with pytest.raises(InputError, match="already samples with its operator's noise"):
            freqdiff.with_noise(pipeline, freqdiff.White())
        with pytest.raises(InputError, match=f"under the {model} recipe"):
            freqdiff.sample_unet(pipeline.unet, DDIMScheduler(), freqdiff.White(), torch.randn(4, 1, 8, 8), 1)
        pipeline.scheduler = type(pipeline.scheduler)()
        with pytest.raises(InputError, match="cannot be changed"):
            pipeline()


def test_weights_and_schedules_carry_over_only_within_their_recipe(workplace):
    def train(operator, out, **options):
        freqdiff.train("mnist-5k", operator, out, settings=SETTINGS, **options)
        return saved(out)

    train("white", "model", recipe="flow", unet=GREY_UNET, scheduler={"shift": 2})
    freqdiff.export_pipeline("model", "pipeline")
    assert train("white", "tuned", recipe="flow", weights="pipeline")[1]["shift"] == 2
    assert train("./model", "other", recipe="edm", unet=GREY_UNET) == ("edm", None)
    with pytest.raises(InputError, match="use --recipe flow"):
        train("white", "wrong", weights="pipeline")
    with pytest.raises(InputError, match="trained under the flow recipe"):
        train("white", "wrong", recipe="edm", weights="pipeline", scheduler={"sigma_max": 40})
    learned = GREY_UNET | {"time_embedding_type": "learned", "num_train_timesteps": 1000}
    with pytest.raises(InputError, match="needs continuous time"):
        train("white", "wrong", recipe="flow", unet=learned)
