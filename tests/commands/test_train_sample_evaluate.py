"""Train, sample and evaluate, for real."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import freqdiff
from freqdiff import InputError
from freqdiff.cli import run
from freqdiff.training.trial import Trial
from tests.support import TINY, as_json, example

OPERATOR = "power_law:alpha=-0.5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, inception_weights):
    folder = tmp_path_factory.mktemp("work")
    (folder / "tiny.yaml").write_text(json.dumps(TINY))
    return folder


def train(folder, out, *more):
    flags = ["--dataset", "mnist-5k", "--settings", folder / "tiny.yaml", "--home", folder / "home"]
    return as_json("train", *flags, "--operator", OPERATOR, "--out", folder / out, *more)


@pytest.fixture(scope="module")
def model(folder):
    train(folder, "model")
    return folder / "model"


def test_a_model_is_safetensors_and_versioned_json(model):
    assert {path.suffix for path in model.iterdir()} == {".json", ".safetensors", ".png"}
    versions = {path.name: json.loads(path.read_text())["version"] for path in model.glob("*.json")}
    assert versions == {"model.json": 5, "operator.json": 4}
    assert str(freqdiff.load_operator(model)) == OPERATOR


def test_an_interrupted_training_ends_in_the_same_model(model, folder, monkeypatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trial, "_score", interrupt)
        settings = TINY | {"run.checkpoint_seconds": 0}
        freqdiff.train("mnist-5k", OPERATOR, folder / "again", home=folder / "home", settings=settings)
    assert list(folder.glob("home/searches/*/checkpoints/*"))
    assert train(folder, "again") == train(folder, "model")
    assert (folder / "again/weights.safetensors").read_bytes() == (model / "weights.safetensors").read_bytes()
    assert not list(folder.glob("home/searches/*/checkpoints/*"))


def test_samples_on_disk_score_as_the_model_does(model, folder):
    assert as_json("sample", model, "-n", 16, "--out", folder / "samples")["count"] == 16
    assert torch.equal(freqdiff.load_images(folder / "samples"), freqdiff.sample(model, 16))
    assert not torch.equal(freqdiff.sample(model, 2), freqdiff.sample(model, 2, seed=1))
    from_model = as_json("evaluate", model, "--dataset", "mnist-5k")
    from_files = as_json(
        "evaluate", folder / "samples", "--dataset", "mnist-5k", "--settings", folder / "tiny.yaml"
    )
    assert (from_files["fid"], from_files["kid"]) == pytest.approx((from_model["fid"], from_model["kid"]))
    assert from_model["fid"] > from_model["real_images"]["fid"] > 0


def test_nothing_is_overwritten(model, folder):
    before = {path: path.read_bytes() for path in model.iterdir()}
    with pytest.raises(InputError, match="already holds a model with other settings"):
        freqdiff.train("mnist-5k", "white", model, home=folder / "home", settings=TINY)
    with pytest.raises(InputError, match="not an empty folder"):
        freqdiff.train("mnist-5k", "white", folder, settings=TINY)
    assert run(["sample", str(model), "-n", "1", "--out", str(model)]) == 2
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_a_pickle_in_place_of_the_weights_is_refused(model, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    torch.save({}, tmp_path / "model" / "weights.safetensors")
    with pytest.raises(InputError, match="damaged or incomplete"):
        freqdiff.sample(tmp_path / "model", 1)


def test_small_non_square_colour_images_train(folder, tmp_path):
    np.save(tmp_path / "own.npy", np.random.default_rng(0).integers(0, 256, (300, 9, 14, 3), np.uint8))
    result = freqdiff.train(
        tmp_path / "own.npy", "white", tmp_path / "model", home=folder / "home", settings=TINY
    )
    assert result.fid > 0
    assert freqdiff.sample(tmp_path / "model", 2).shape == (2, 3, 9, 14)


def test_the_manuals_own_loop_runs(digits, tmp_path, monkeypatch):
    np.save(tmp_path / "pictures.npy", digits.train[:64])
    freqdiff.save_operator(freqdiff.PowerLaw(-1), tmp_path / "operator.json")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        example("how-to/own-loop.md", "python", 0)
        .replace("range(1000)", "range(2)")
        .replace("n=16", "n=2, steps=3"),
        names,
    )
    assert (names["samples"].shape, names["samples"].dtype) == ((2, 1, 32, 32), torch.uint8)
    assert names["unet"].training


def test_an_out_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write in"):
        freqdiff.train("mnist-5k", "white", tmp_path / "file/model", home=tmp_path / "home", settings=TINY)
    assert not (tmp_path / "home").exists()


def test_settings_that_a_saved_model_would_ignore_are_refused(model):
    with pytest.raises(InputError, match="has no effect on sampling"):
        freqdiff.sample(model, 1, settings={"data.size": 64})
    with pytest.raises(InputError, match="fixed when the model was trained"):
        freqdiff.evaluate(model, "mnist-5k", settings={"train.steps": 1})


def test_evaluate_says_when_the_images_differ_or_are_too_few(model, folder, capsys):
    result = freqdiff.evaluate(model, "mnist-5k", settings=TINY | {"data.limit": 60, "eval.samples": 40})
    assert "may have seen test images" in capsys.readouterr().err
    assert "the real images are only 36" in result.measured


def test_interrupted_sampling_leaves_nothing_in_the_way(model, tmp_path, monkeypatch, capsys):
    def interrupt(image, path):
        path.touch()
        raise KeyboardInterrupt

    command = ["sample", str(model), "-n", "2", "--out", str(tmp_path / "samples")]
    with monkeypatch.context() as patch:
        patch.setattr("PIL.Image.Image.save", interrupt)
        assert run(command) == 130
    assert "Interrupted" in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), run(command)) == ([], 0)


def test_samples_can_go_into_the_current_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_json("sample", model, "-n", 2, "--out", ".")
    assert sorted(os.listdir()) == ["0.png", "1.png"]  # noqa: PTH208 (as the user's shell would list it)
