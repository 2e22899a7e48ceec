import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention

import freqdiff
from freqdiff.commands.sample import save_pipeline
from freqdiff.settings.presets import from_preset
from freqdiff.training.model import MODEL_FILE, new_network, save_model
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Report
from tests.training.trainers import losses, new_trainer


def maps_with_attention(size, changes):
    maps = set()
    with torch.device("meta"):
        network = new_network(from_preset("standard", changes), (3, *size), torch.device("meta"))
        for module in network.modules():
            if isinstance(module, Attention):
                module.register_forward_pre_hook(lambda _, inputs: maps.add(tuple(inputs[0].shape[2:])))
        network(torch.zeros(1, 3, *size), torch.zeros(1))
    return sorted(maps)


@pytest.mark.parametrize(
    ("size", "changes", "maps"),
    [
        ((32, 32), {}, [(4, 4), (8, 8), (16, 16)]),
        ((33, 33), {}, [(5, 5), (10, 10)]),
        ((16, 64), {}, [(2, 8), (4, 16), (8, 32)]),
        ((128, 128), {}, [(16, 16)]),
        ((128, 128), {"network.unshuffle": 2}, [(8, 8), (16, 16)]),
        ((256, 256), {}, []),
        ((64, 64), {"network.attention_size": None}, [(8, 8), (16, 16), (32, 32)]),
    ],
)
def test_only_small_maps_have_attention(size, changes, maps):
    assert maps_with_attention(size, {"network.widths": [16] * 4, "network.layers": 1} | changes) == maps


@pytest.mark.parametrize(("size", "given", "built"), [(32, 3, 3), (16, 9, 9), (64, 3, 2), (256, 3, 0)])
def test_the_protocol_changes_only_with_the_network(digits, size, given, built):
    dataset = replace(digits, train=np.zeros((1, 1, size, size), np.uint8))
    protocol = Protocol(dataset, from_preset("standard", {"network.attention": given}), "cuda")
    assert json.dumps(protocol.as_json()["network"]) == json.dumps(
        {"widths": [32, 64, 128, 256], "layers": 2, "attention": built, "groups": 8, "unshuffle": 1}
    )


@pytest.mark.parametrize("version", [2, 4, "today's"])
def test_a_saved_model_and_its_pipeline_keep_the_network_that_they_trained(tmp_path, version):
    earlier, images = (
        version != "today's",
        np.random.default_rng(0).integers(0, 256, (8, 1, 20, 20), np.uint8),
    )
    trainer = new_trainer(
        images=images, network__attention=1, network__attention_size=None if earlier else 16
    )
    losses(trainer, 2)
    model, folder = trainer.ema, tmp_path / "model"
    ending, about = Report(None, b"", model.weights()), {"settings": model.settings.model_dump(mode="json")}
    if earlier:
        del about["settings"]["network"]["attention_size"]
    save_model(folder, ending, model.process.operator, model.process.spectrum, about)
    if earlier:
        content = json.loads((folder / MODEL_FILE).read_text())
        (folder / MODEL_FILE).write_text(json.dumps(content | {"version": version}))

    [expected] = model.batches(2, 0, model.settings.eval.confirmation_steps)
    assert torch.equal(freqdiff.sample(folder, 2), model.images(expected))

    save_pipeline(folder, tmp_path / "pipeline")
    if earlier:
        index = tmp_path / "pipeline" / "model_index.json"
        process = json.loads((content := json.loads(index.read_text()))["process"])
        del process["settings"]["network"]["attention_size"]
        index.write_text(json.dumps(content | {"process": json.dumps(process)}))
    pipeline = freqdiff.ShapedNoisePipeline.from_pretrained(tmp_path / "pipeline")
    torch.testing.assert_close(pipeline.unet.state_dict(), model.network.unet.state_dict())
    assert any(isinstance(module, Attention) for module in pipeline.unet.modules()) == earlier
    assert pipeline(1).images[0].size == (20, 20)
