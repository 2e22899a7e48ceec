import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DiffusionPipeline,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    UNet2DModel,
)
from safetensors.torch import load_file

import freqdiff
from freqdiff import InputError
from freqdiff.settings.presets import from_preset
from tests.support import TINY, as_json, example

CONFIG = {
    "in_channels": 1,
    "out_channels": 1,
    "block_out_channels": [8, 8],
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "add_attention": False,
    "dropout": 0.1,
}
SETTINGS = {section: values for section, values in TINY.items() if section != "network"} | {"train.steps": 3}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    scheduler = DDIMScheduler(500, beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    DDPMPipeline(UNet2DModel(**CONFIG), scheduler).save_pretrained(
        folder := tmp_path_factory.mktemp("theirs")
    )
    return folder


def test_a_saved_pipeline_is_trained_further_and_exports_with_its_noise(workplace, theirs):
    shutil.copytree(theirs, "copy")
    freqdiff.train("mnist-5k", "power_law:alpha=-1", "model", weights="copy", settings=SETTINGS)
    shutil.rmtree("copy")
    before, after = (
        load_file(theirs / "unet/diffusion_pytorch_model.safetensors"),
        load_file("model/weights.safetensors"),
    )
    assert (
        0 < max(float((after[f"unet.{name}"] - value).abs().max()) for name, value in before.items()) < 1e-3
    )

    as_json("export", "model", "--out", "pipeline")
    exec(example("how-to/own-model.md", "python", 0), names := {})
    assert [image.size for image in names["images"]] == [(32, 32)] * 4
    assert names["pipeline"].scheduler.config.prediction_type == "v_prediction"
    names["pipeline"].save_pretrained("again")
    pipeline = freqdiff.ShapedNoisePipeline.from_pretrained("again")
    drawn = pipeline(2, torch.Generator().manual_seed(5), output_type="pt").images
    seed = int(torch.randint(2**62, (), generator=torch.Generator().manual_seed(5)))
    assert (255 * drawn - freqdiff.sample("model", 2, seed=seed)).abs().max() < 1.01
    with pytest.raises(ValueError, match="trust_remote_code"):
        DiffusionPipeline.from_pretrained("pipeline")


def test_configs_count_by_content(theirs, tmp_path):
    def scored(**own):
        return from_preset("quick", {"own": own}).scored()

    config = json.loads((theirs / "unet/config.json").read_text()) | {"_diffusers_version": "0.1"}
    (tmp_path / "unet.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert scored(unet=theirs) == scored(unet=tmp_path / "unet.json", scheduler=theirs / "scheduler")
    assert scored(unet=theirs) != scored(unet=tmp_path / "unet.json")
    assert scored(unet=theirs)["train"]["optimizer"] == "adam"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"unet": CONFIG | {"in_channels": 3}}, "takes 3 channels and gives 1, but the images have 1"),
        ({"unet": CONFIG | {"layer_per_block": 3}}, "did you mean 'layers_per_block'"),
        ({"unet": CONFIG | {"num_class_embeds": 10}}, "class-conditional"),
        ({"unet": CONFIG | {"norm_num_groups": 3}}, "cannot build --unet"),
        ({"unet": {"_class_name": "UNet2DConditionModel"}}, "only UNet2DModel"),
        ({"unet": CONFIG, "settings": {"network.layers": 3}}, "edit its config"),
        ({"unet": CONFIG | {"layers_per_block": 2}, "weights": "theirs"}, "do not load into this network"),
        ({"scheduler": EDMEulerScheduler()}, "use --recipe edm"),
        ({"scheduler": EDMEulerScheduler().config}, "unknown key of --scheduler"),
        ({"weights": "theirs", "recipe": "spectral"}, "drop --weights"),
    ],
)
def test_an_unfit_network_is_refused_before_any_trial(workplace, theirs, keywords, message):
    Path("theirs").symlink_to(theirs)
    with pytest.raises(InputError, match=message):
        freqdiff.search("mnist-5k", "power_law", **keywords)
    assert not Path("freqdiff-runs/searches").exists()


@pytest.fixture(scope="module")
def exported(tmp_path_factory, inception_weights):
    """A pipeline under each recipe. The network of `ddpm` predicts v."""
    folder = tmp_path_factory.mktemp("exported")
    for recipe, scheduler in ("spectral", None), ("ddpm", {"prediction_type": "v_prediction"}):
        options = {"recipe": recipe, "unet": CONFIG, "scheduler": scheduler, "settings": SETTINGS}
        freqdiff.train(
            "mnist-5k", "power_law:alpha=-1", folder / f"{recipe}-model", home=folder / "home", **options
        )
        freqdiff.export_pipeline(folder / f"{recipe}-model", folder / recipe)
    return folder


def load(folder, kind=DiffusionPipeline, **options):
    return kind.from_pretrained(folder, trust_remote_code=True, **options)


def drawn(pipeline):
    return pipeline(2, torch.Generator().manual_seed(5), output_type="pt").images


@pytest.mark.parametrize("recipe", ["ddpm", "spectral"])
def test_a_pipeline_that_is_saved_again_samples_rightly_or_not_at_all(exported, recipe, tmp_path):
    (pipeline := load(exported / recipe)).save_pretrained(tmp_path)
    for kind in DiffusionPipeline, DDPMPipeline:
        assert torch.equal(drawn(load(tmp_path, kind)), drawn(pipeline))
        with pytest.raises(ValueError, match="trust_remote_code"):
            kind.from_pretrained(tmp_path)


def test_a_spectral_network_does_not_pass_for_an_epsilon_one(exported, workplace):
    pipeline = load(exported / "spectral")
    with pytest.raises(ValueError, match="prediction_type"):
        DDPMPipeline(pipeline.unet, pipeline.scheduler)(num_inference_steps=2)
    with pytest.raises(InputError, match="spectral recipe"):
        freqdiff.sample_unet(pipeline.unet, DDIMScheduler(), freqdiff.White(), torch.randn(4, 1, 8, 8), 1)
    pipeline.unet.save_pretrained("alone")
    unet = exported / "spectral/unet"
    for weights in unet.parent, unet, unet / "diffusion_pytorch_model.safetensors", "alone":
        with pytest.raises(InputError, match="trained under the spectral recipe"):
            freqdiff.train("mnist-5k", "white", "model", unet=CONFIG, weights=weights, settings=SETTINGS)


def test_weights_inside_a_pipeline_bring_its_schedule(theirs):
    own = from_preset("quick", {"own.weights": theirs / "unet"}).own
    assert own.scheduler_config["prediction_type"] == "v_prediction"


def test_a_replaced_scheduler_is_followed_or_refused(exported, tmp_path):
    pipeline = load(exported / "ddpm")
    config, seed = pipeline.scheduler.config, int(torch.randint(2**62, (), generator=torch.manual_seed(5)))
    for kind, sampler in (DDIMScheduler, "ddim"), (DDPMScheduler, "ddpm"):
        pipeline.scheduler = kind.from_config(config)
        expected = freqdiff.sample(exported / "ddpm-model", 2, seed=seed, settings={"eval.sampler": sampler})
        assert (255 * drawn(pipeline) - expected).abs().max() < 1.01
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(drawn(load(tmp_path)), drawn(pipeline))
    for scheduler, message in [
        (EulerDiscreteScheduler.from_config(config), "cannot sample with shaped noise"),
        (DDIMScheduler(), "not those that the network was trained with"),
        (DDIMScheduler(500, prediction_type="v_prediction"), "not those that the network was trained with"),
    ]:
        with pytest.raises(InputError, match=message):
            drawn(load(exported / "ddpm", scheduler=scheduler))


def test_an_operator_brings_the_recipe_and_schedule_that_it_was_found_under(workplace):
    def trained(operator, out, **options):
        freqdiff.train("mnist-5k", operator, out, settings=TINY, **options)
        settings = json.loads(Path(out, "model.json").read_text())["settings"]
        return settings["recipe"], json.loads(settings["own"]["scheduler"])

    cosine, short = {"beta_schedule": "squaredcos_cap_v2"}, {"num_train_timesteps": 500}
    settings = TINY | {"confirm": {"seeds": 0}}
    found = freqdiff.search(
        "mnist-5k", "power_law", trials=2, recipe="spectral", scheduler=cosine, settings=settings
    )
    uri = found.model_uri.replace("@best", "@candidate")
    for number, operator in enumerate([uri, found.candidate, found.candidate_file, "./model-0"]):
        assert trained(operator, f"model-{number}") == ("spectral", cosine)
    assert trained(uri, "other", recipe="ddpm", scheduler=short) == ("ddpm", short)
    with pytest.raises(InputError, match="different recipes: choose one with --recipe"):
        freqdiff.compare("mnist-5k", [uri, "./other"], settings=TINY)
