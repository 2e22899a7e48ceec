"""A home of two searches, a model and an exported pipeline, as commit 591bc75 wrote them.

One search is of `data_matched` under the `spectral` recipe, and the other has an objective of its own. The
model was given an LCMScheduler with thresholding, which that release trained as plain DDPM.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import freqdiff
from freqdiff import InputError
from freqdiff.diffusion.process import Process
from freqdiff.tracking.export import export_search
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import add_loading_lines
from freqdiff.tracking.store import Store


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("591bc75.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    # That release sampled every noise level.
    monkeypatch.setattr(Process, "noise_range", lambda process: range(1000))


@pytest.mark.filterwarnings("ignore:.*still white noise")
@pytest.mark.parametrize("artifacts", ["kept", "deleted"])
def test_the_home_opens_whole(artifacts):
    if artifacts == "deleted":
        shutil.rmtree("home/artifacts")
    for kind, result in json.loads(Path("results.json").read_text()).items():
        ledger = Ledger.read(Path("home/searches", result["name"]))
        scores = [run.final(result["duels"][0]["metric"]) for run in ledger.of_role("trial")]
        assert scores == [trial["score"] for trial in result["trials"]]
        export_search(Store.of("home"), result["name"], Path(kind))
        assert len(Store.of(kind).connect().search_runs(["1"])) == 1 + len(ledger.runs)
        for home in "home", kind:
            candidate = freqdiff.load_operator(result["model_uri"].replace("@best", "@candidate"), home=home)
            assert candidate == freqdiff.load_operator(ledger.report / "operator.json")
            assert (candidate.recipe, candidate.size) == {"spectral": ("spectral", (32, 32))}.get(
                kind, (None, (16, 16))
            )
            assert str(freqdiff.load_operator(result["model_uri"], home=home)) == result["best"]


def test_the_list_of_models_shows_the_operator_that_holds_best():
    client = (store := Store.of("home")).connect()
    for result in json.loads(Path("results.json").read_text()).values():
        add_loading_lines(client, name := result["model_uri"].removeprefix("models:/").split("@")[0], store)
        assert client.get_registered_model(name).tags["best"] == result["best"]


def test_the_model_draws_the_same_images():
    assert (
        np.abs(freqdiff.sample("model", 2).numpy().astype(int) - np.load("samples.npz")["model"]).max() <= 1
    )


def test_the_pipeline_draws_the_same_images_also_when_saved_again():
    for folder in "pipeline", "again":
        pipeline = DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)
        images = pipeline(2, torch.Generator().manual_seed(0), output_type="np").images
        assert np.abs(images - np.load("samples.npz")["pipeline"]).max() <= 1.01 / 255
        pipeline.save_pretrained("again" if folder == "pipeline" else "unused")
    with pytest.raises(InputError, match="trained under the spectral recipe"):
        freqdiff.train(
            "mnist-5k", "white", "further", weights="pipeline/unet", settings={"network.unshuffle": 2}
        )
