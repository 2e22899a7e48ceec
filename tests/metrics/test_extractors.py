import hashlib
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from freqdiff.errors import InputError
from freqdiff.metrics import extractors, inception
from freqdiff.metrics.distances import fid
from freqdiff.metrics.extractors import FeatureNetwork
from freqdiff.metrics.weights import EXTRACTORS, input_size

CPU = torch.device("cpu")


def test_inception_is_timms_network_up_to_mixed_6e(inception_weights, random_images):
    with torch.device("meta"):
        stock = timm.create_model("inception_v3.tv_in1k").eval()
    stock.load_state_dict(load_file(inception_weights), assign=True)
    images = random_images(3, 3, 32, 48)
    resized = F.interpolate(torch.tensor(images) / 255, 75, mode="bilinear")
    mean, std = (torch.tensor(stock.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    with torch.no_grad():
        expected = stock.forward_preaux((resized - mean) / std).mean(dim=(2, 3))

    network = FeatureNetwork.read("inception", 75, inception_weights)
    torch.testing.assert_close(network.features(images, CPU), expected, rtol=1e-3, atol=1e-4)
    assert max(network.weights).startswith("Mixed_6e")


@pytest.mark.skipif(not inception.cpu_has_bf16(), reason="this CPU has no bf16")
def test_bf16_keeps_inceptions_fid_even_against_float32_references(inception_weights, digits, monkeypatch):
    network, real = FeatureNetwork.read("inception", 299, inception_weights), digits.test[:16]
    faded = (0.8 * digits.train[:16]).astype(np.uint8)
    rounded = network.features(faded, CPU).double()
    monkeypatch.setattr(inception, "cpu_has_bf16", lambda: False)
    references, exact = (network.features(images, CPU).double() for images in (real, faded))
    assert not torch.equal(rounded, exact)
    assert fid(references, rounded) == pytest.approx(fid(references, exact), rel=0.005)


@pytest.mark.parametrize(("extractor", "layer"), [("inception-fid", "2048"), ("inception-fid-768", "768")])
def test_inception_fid_is_torch_fidelitys_network(extractor, layer, tmp_path, monkeypatch, random_images):
    with monkeypatch.context() as patch:  # the published weights cannot be had offline: draw some
        patch.setattr(torch, "load", lambda *args, **kwargs: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda self, state: None)
        stock = FeatureExtractorInceptionV3("stock", [layer], feature_extractor_weights_path="none")
    generator = torch.Generator().manual_seed(0)
    for name, value in stock.state_dict().items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_uniform_(value, generator=generator)
        elif value.is_floating_point():
            value.add_(torch.rand(value.shape, generator=generator) - 0.5, alpha=0.2)
    path = tmp_path / "drawn.pth"
    torch.save(stock.state_dict(), path)
    drawn = replace(EXTRACTORS[extractor], sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setitem(EXTRACTORS, extractor, drawn)
    monkeypatch.setattr(extractors, "_built", {})

    images = random_images(2, 3, 32, 320)  # one side grows and the other shrinks
    ours = FeatureNetwork.read(extractor, 299, path).features(images, CPU)
    torch.testing.assert_close(ours, stock(torch.tensor(images))[0], rtol=1e-4, atol=1e-4)
    assert (ours[0] - ours[1]).abs().max() > 1e-2


def test_features_are_cached_under_the_keys_of_earlier_releases_and_the_768_block_has_its_own():
    sha256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
    for name in "inception-fid", "inception-fid-768":
        assert FeatureNetwork(name, 299, {}).key == f"{name} {sha256} 299"


def test_a_pickle_that_is_not_the_published_one_is_never_opened(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    with pytest.raises(InputError, match=r"other\.pth is not the published inception-fid weights"):
        FeatureNetwork.read("inception-fid", 299, tmp_path / "other.pth")


def test_dinov2_gives_what_transformers_gives(dinov2_weights):
    ramps = (np.arange(3 * 70 * 70) % 251).astype(np.uint8).reshape(1, 3, 70, 70)
    found = FeatureNetwork.read("dinov2", 70, dinov2_weights).features(ramps, CPU)
    assert found.shape == (1, 384)
    # The start of `pooler_output` from transformers' Dinov2Model for this image.
    assert found[0, :6].tolist() == pytest.approx([0.2772, 1.5273, 1.5051, 0.812, 3.6059, 0.4305], abs=1e-3)


@pytest.mark.parametrize("name", ["inception", "dinov2"])
def test_the_smallest_input_size_works(name, request, random_images):
    size = input_size(name, EXTRACTORS[name].smallest_px)
    network = FeatureNetwork.read(name, size, request.getfixturevalue(f"{name}_weights"))
    first, second = network.features(random_images(2, 1, 28, 28), CPU)
    assert 0 < (first - second).norm() < np.inf


def test_features_depend_on_the_pixels_alone(inception_weights, random_images, monkeypatch):
    network = FeatureNetwork.read("inception", 75, inception_weights)
    grey = random_images(5, 1, 28, 28)
    expected = network.features(grey.repeat(3, axis=1), CPU)

    monkeypatch.setattr(extractors, "CPU_BATCH_PIXELS", 2 * 75 * 75)
    batches = []
    with torch.autocast("cpu", torch.bfloat16):
        found = network.features(torch.from_numpy(grey), CPU, batches.append)
    torch.testing.assert_close(found, expected)
    assert batches == [2, 2, 1]
