import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from freqdiff.errors import Diverged, InputError
from freqdiff.metrics import extractors
from freqdiff.metrics.extractors import FeatureNetwork
from freqdiff.metrics.scorer import Scorer

pytestmark = pytest.mark.filterwarnings("error:The given NumPy array is not writable")


@pytest.fixture
def reference(random_images):
    return random_images(12, 1, 20, 28)


@pytest.fixture
def samples(random_images):
    return random_images(8, 1, 20, 28, seed=1)


@pytest.fixture
def scorer(inception_weights, reference):
    return Scorer.build(FeatureNetwork.read("inception", 75, inception_weights), reference, "noise")


@pytest.fixture
def extracted(monkeypatch):
    """The number of images in each pass through the network from here on."""
    counts, extract = [], FeatureNetwork.features

    def counted(self, images, *rest):
        counts.append(len(images))
        return extract(self, images, *rest)

    monkeypatch.setattr(FeatureNetwork, "features", counted)
    return counts


def through_the_object_store(value):
    """As Ray delivers it: a fresh object whose arrays are read-only."""
    buffers = []
    rest = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    assert len(rest) < 100_000
    return pickle.loads(rest, buffers=[bytes(buffer) for buffer in buffers])


@pytest.mark.parametrize(("extractor", "size"), [("inception", 75), ("dinov2", 42)])
def test_every_metric_prefers_real_photos_to_noisy_ones(extractor, size, photos, request):
    weights = request.getfixturevalue(f"{extractor}_weights")
    scorer = Scorer.build(FeatureNetwork.read(extractor, size, weights), photos[:60], "photos")
    real = photos[60:100]
    noisy = (real + np.random.default_rng(0).normal(0, 60, real.shape)).clip(0, 255).astype(np.uint8)
    good, bad = scorer.score(real), scorer.score(noisy)
    assert list(good) == ["fid", "kid", "precision", "recall", "spectrum_error"]
    assert good["fid"] < bad["fid"]
    assert abs(good["kid"]) < bad["kid"] / 10
    assert good["precision"] + good["recall"] > bad["precision"] + bad["recall"] + 0.3
    assert good["spectrum_error"] < 2 < 10 < bad["spectrum_error"]


def test_a_worker_builds_one_network_and_leaves_the_global_rng_alone(scorer, samples, monkeypatch):
    expected = scorer.score(samples)
    monkeypatch.setattr(extractors, "_built", {})
    rng = torch.get_rng_state()

    arrived = through_the_object_store(scorer)
    assert not arrived.reference_features.flags.writeable
    assert arrived.score(torch.from_numpy(samples)) == expected
    (network,) = extractors._built.values()
    assert through_the_object_store(scorer).score(samples) == expected
    assert list(extractors._built.values()) == [network]
    assert torch.equal(torch.get_rng_state(), rng)


def test_reference_features_are_computed_once(scorer, inception_weights, reference, tmp_path, extracted):
    np.save(tmp_path / "images.npy", reference)
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    again = Scorer.build(FeatureNetwork.read("inception", 75, inception_weights), mapped, "noise")
    assert extracted == []
    np.testing.assert_array_equal(again.reference_features, scorer.reference_features)
    np.testing.assert_array_equal(again.reference_spectrum, scorer.reference_spectrum)

    Scorer.build(FeatureNetwork.read("inception", 75, inception_weights), mapped, "other images")
    Scorer.build(FeatureNetwork.read("inception", 75, inception_weights), mapped[:5], "noise")
    Scorer.build(FeatureNetwork.read("inception", 43, inception_weights), mapped, "noise")
    assert extracted == [12, 5, 12]


def test_a_cached_build_imports_no_network_library(scorer, inception_weights, reference):
    script = f"""
import sys, pathlib, numpy
import freqdiff.metrics.weights
assert "torch" not in sys.modules
from freqdiff.metrics.scorer import Scorer
from freqdiff.metrics.extractors import FeatureNetwork
images = numpy.zeros({reference.shape}, "uint8")
Scorer.build(FeatureNetwork.read("inception", 75, pathlib.Path({str(inception_weights)!r})), images, "noise")
print(sorted(sys.modules.keys() & {{"torchvision", "timm", "torchmetrics"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_real_floor_is_cached_by_content_and_reference(scorer, samples, extracted):
    expected = scorer.score(samples)
    assert scorer.cached_score(samples) == expected
    assert scorer.cached_score(samples.copy()) == expected
    assert extracted == [8, 8]
    assert scorer.cached_score(samples[..., ::-1]) != expected
    replace(scorer, reference_key="other").cached_score(samples)
    assert extracted == [8, 8, 8, 8]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_features_that_are_not_finite_are_an_error_not_a_crash(value, scorer, samples, monkeypatch):
    broken = torch.ones(8, 768)
    broken[3, 5] = value
    monkeypatch.setattr(FeatureNetwork, "features", lambda *args: broken)
    with pytest.raises(Diverged, match="1 of 8 images"):
        scorer.score(samples)


@pytest.mark.parametrize(
    ("images", "complaint"),
    [
        (torch.zeros(4, 1, 20, 28, dtype=torch.int64), "must be uint8"),
        (np.zeros((4, 20, 28, 1), np.uint8), "must be uint8"),
        (np.zeros((4, 3, 20, 28), np.uint8), r"\(3, 20, 28\) cannot be scored against \(1, 20, 28\)"),
        (np.zeros((1, 1, 20, 28), np.uint8), "raise eval.samples"),
    ],
)
def test_unfit_images_are_refused(images, complaint, scorer):
    with pytest.raises(InputError, match=complaint):
        scorer.score(images)
