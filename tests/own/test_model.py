import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DiffusionPipeline, UNet2DModel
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
    exec(example("own-model.md", "python", 0), names := {})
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
        ({"weights": "theirs", "recipe": "spectral"}, "drop --weights"),
    ],
)
def test_an_unfit_network_is_refused_before_any_trial(workplace, theirs, keywords, message):
    Path("theirs").symlink_to(theirs)
    with pytest.raises(InputError, match=message):
        freqdiff.search("mnist-5k", "power_law", **keywords)
    assert not Path("freqdiff-runs/searches").exists()
