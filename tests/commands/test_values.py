import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import freqdiff
from freqdiff import InputError
from freqdiff.data.bands import BandSettings
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
from freqdiff.experiments.selective import selective_figure
from freqdiff.settings.presets import PRESETS
from tests.support import TINY, as_json, example


def fields(count, channels):
    """Smooth, skewed, and correlated between channels."""
    noise = freqdiff.PowerLaw(-1).noise_like(
        torch.empty(count, channels + 1, 16, 16), generator=torch.manual_seed(0)
    )
    return (0.4 * (noise[:, 1:] + noise[:, :1])).exp().numpy()


def test_the_manuals_five_channel_search_gives_samples_in_the_cameras_counts(workplace, monkeypatch):
    cells = (
        (fields(120, 5) * np.reshape([8, 60, 300, 1500, 4000], (5, 1, 1)) + 100)
        .clip(0, 65535)
        .astype(np.uint16)
    )
    Path("cells").mkdir()
    for number, image in enumerate(cells):
        tifffile.imwrite(f"cells/{number}.tif", image, imagej=True, metadata={"axes": "CYX"})
    small = {section: PRESETS["quick"].get(section, {}) | values for section, values in TINY.items()}
    small |= {
        "eval": small["eval"] | {"samples": 8, "steps": 7},
        "confirm": {"seeds": 0, "control_trials": 0},
    }
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"] | small)
    exec(example("how-to/values.md", "python", 0), names := {})

    samples = names["samples"].numpy()
    assert (samples.shape, samples.dtype) == ((200, 5, 16, 16), np.float32)
    for measure in np.mean, np.std:
        assert measure(samples, (0, 2, 3)) == pytest.approx(measure(cells, (0, 2, 3)), rel=0.15)
    assert (samples % 1).any()
    assert "on each channel" in names["result"].report.read_text()
    with Image.open("model/samples.png") as grid:
        assert grid.width > 5 * 64

    as_json("sample", "model", "-n", 8, "--out", "samples")
    assert torch.equal(freqdiff.load_images("samples"), freqdiff.sample("model", 8))
    scores = [freqdiff.evaluate(target, "cells").fid for target in ("model", "samples")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


CODE = """import torch
def moments(x):
    assert x.mean() > 500, "not in the original units"
    return torch.cat([x.mean((2, 3)), x.std((2, 3))], 1)
def decode(x):
    return torch.nn.functional.interpolate(x[:, :3] - 1001, scale_factor=2).tanh()
"""


@pytest.fixture
def latents(workplace):
    np.save("latents.npy", 1000 + fields(100, 4))
    np.save("blurred.npy", 1001 + 0.1 * fields(20, 4))
    Path("my.py").write_text(CODE)

    def fid(target, **scoring):
        return freqdiff.evaluate(target, "latents.npy", settings={"eval": TINY["eval"] | scoring})

    return fid


@pytest.mark.parametrize(
    "scoring", [{}, {"extractor": "my.py:moments"}, {"decoder": "my.py:decode"}], ids=str
)
def test_each_way_to_score_latents_tells_real_from_wrong(latents, scoring):
    wrong = latents("blurred.npy", **scoring)
    assert wrong.fid > 2 * wrong.real_images["fid"]
    assert ("my.py" in wrong.measured) == bool(scoring)


def test_the_papers_figures_show_values_too(latents):
    assert (freqdiff.reproduce("figure2", "latents.npy").folder / "figure2.png").exists()
    dataset = prepare(find_source("latents.npy", DataSettings()))
    assert len(selective_figure(dataset, BandSettings(corrupt="0.5:0.6"), None, None).axes) == 2


def test_an_edited_extractor_is_not_scored_against_stale_features(latents):
    before = latents("blurred.npy", extractor="my.py:moments").fid
    Path("my.py").write_text(CODE.replace("return torch.cat", "return 2 * torch.cat"))
    assert latents("blurred.npy", extractor="my.py:moments").fid == pytest.approx(4 * before, rel=1e-3)
    with pytest.raises(InputError, match=r"should decode to \(N, 1 or 3, H, W\), not \(\d+, 8\)"):
        latents("blurred.npy", decoder="my.py:moments")


def test_a_model_cannot_bring_code_to_run(latents):
    freqdiff.train(
        "latents.npy",
        "white",
        "model",
        recipe="spectral",
        settings=TINY | {"eval.extractor": "my.py:moments"},
    )
    assert "my.py:moments" in freqdiff.evaluate("model", "latents.npy").measured
    about = json.loads(Path("model/model.json").read_text())
    about["settings"]["eval"]["extractor"] = "model/theirs.py:moments"
    Path("model/model.json").write_text(json.dumps(about))
    Path("model/theirs.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="if you trust that file"):
        freqdiff.evaluate("model", "latents.npy")
