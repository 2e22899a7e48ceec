"""Flips, training on all the images, and continuing a saved model."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import freqdiff
from freqdiff import InputError
from freqdiff.data.bands import to_signal
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.recipes import RECIPES
from freqdiff.training.images import with_flips
from freqdiff.training.trial import Trial
from tests.manual import run_commands, shrink_quick
from tests.support import ROOT, example, refusal
from tests.training.trainers import IMAGES, new_trainer

PAGE = "how-to/final-model.md"
STORED = ROOT / "tests/stored"
BARELY = {"train.steps": 2, "train.lr": 1e-5}


@pytest.fixture
def trials(workplace, monkeypatch):
    """The trials that have begun."""
    shrink_quick(monkeypatch)
    begun, iterate = [], Trial.__iter__
    monkeypatch.setattr(Trial, "__iter__", lambda trial: begun.append(trial) or iterate(trial))
    return begun


def about(model):
    return json.loads(Path(model, "model.json").read_text())


def files_of(model):
    return {path.name: path.read_bytes() for path in Path(model).iterdir()}


def distance(one, other):
    ours, theirs = (load_file(Path(model, "weights.safetensors")) for model in (one, other))
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def test_half_of_a_batch_is_mirrored():
    plain, flipped = (new_trainer(train__batch=400, train__flip=on)._draw_batch()[0] for on in (False, True))
    mirrored = (flipped == plain.flip(-1)).flatten(1).all(1)
    assert torch.equal(flipped[~mirrored], plain[~mirrored])
    assert mirrored.float().mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("width", [8, 7])
def test_the_spectrum_is_that_of_the_images_and_their_mirror_images(width):
    images = to_signal(torch.tensor(IMAGES[..., :width])).cumsum(1)
    images = images + images.roll((1, 1), (2, 3)) + torch.arange(width)
    both, found = torch.cat([images, images.flip(-1)]), with_flips(Spectrum.measure(images))
    along_axes = torch.einsum("ck,nchw->nkhw", found.axes, both - both.mean(0))
    torch.testing.assert_close(found.mean, both.mean(0))
    expected = torch.fft.fft2(along_axes, norm="ortho").abs().square().mean(0)
    torch.testing.assert_close(found.power, expected, rtol=1e-3, atol=1e-5)


def test_the_manuals_model_trains_on_everything_and_never_passes_as_held_out(trials, digits, capsys):
    run_commands(PAGE, 0)
    run_commands(PAGE, 1, "--set", "train.steps=3")
    exec(example(PAGE, "python", 0), names := {})
    everything = np.concatenate([digits.train, digits.validation, digits.test])
    assert [np.array_equal(trial.task.images, everything) for trial in trials] == [True] * 3
    for mean in trials[0].task.spectrum.mean, load_file("model/spectrum.safetensors")["mean"]:
        assert torch.equal(mean, mean.flip(-1))
    for scores in names["scores"], freqdiff.evaluate("longest", "mnist-5k"):
        assert scores.held_out is False
        assert "not held out" in scores.measured
    np.save("inverted.npy", 255 - digits.train[:200])
    assert freqdiff.evaluate("longest", "inverted.npy").held_out is None
    assert [training["steps"] for training in about("longest")["earlier"]] == [12, 3]
    assert about("longest")["operator"] == "power_law:alpha=-0.4"
    assert len({trial.run.seed for trial in trials}) == 3
    hidden = "train --dataset mnist-5k --continue-from model --out other --set train.all_images=false"
    assert "stays true" in refusal(capsys, *hidden.split())


def test_all_images_come_with_their_labels(trials):
    freqdiff.train("mnist-5k", "white", "model", settings={"data.labels": True, "train.all_images": True})
    assert about("model")["classes"]["counts"] == np.bincount(trials[0].task.labels).tolist() == [500] * 10


@pytest.mark.parametrize("command", ["search", "compare --operator white --operator power_law:alpha=1"])
def test_nothing_is_chosen_by_images_that_were_trained_on(trials, capsys, command):
    words = *command.split(), "--dataset", "mnist-5k", "--set", "train.all_images=true"
    assert "only `train` takes it" in refusal(capsys, *words)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_continued_model_starts_from_the_earlier_one_and_leaves_it_whole(trials, recipe):
    freqdiff.train("mnist-5k", "data_matched:k=0.3", "model", recipe=recipe)
    before = files_of("model")
    scores = freqdiff.train("mnist-5k", out="longer", continue_from="model", settings=BARELY)
    assert 0 < distance("model", "longer") < 1e-4
    assert (files_of("model"), scores.held_out) == (before, True)
    assert files_of("longer")["operator.json"] == before["operator.json"]


def test_an_interrupted_continuation_ends_in_the_same_model(trials, monkeypatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    options = {"continue_from": STORED / "version-1/model", "settings": {"run.checkpoint_seconds": 0}}
    freqdiff.train("mnist-5k", out="whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trial, "_score", interrupt)
        freqdiff.train("mnist-5k", out="resumed", **options)
    freqdiff.train("mnist-5k", out="resumed", **options)
    assert "resumed_at_step" in trials[-1].run.curves
    assert distance("whole", "resumed") == 0
    [ledger] = Path().glob("freqdiff-runs/searches/*/search.json")
    assert json.loads(ledger.read_text())["identity"]["steps_before"] == 12


def test_a_model_of_an_earlier_release_is_continued_with_another_operator_and_data(trials):
    with tarfile.open(STORED / "591bc75.tar.xz") as archive:
        archive.extractall(filter="data")
    freqdiff.save_operator(freqdiff.White(recipe="spectral"), "white.json")
    freqdiff.train(
        "mnist-5k", "white.json", "longer", continue_from="model", settings=BARELY | {"data.limit": 500}
    )
    assert 0 < distance("model", "longer") < 1e-4
    assert (about("longer")["operator"], about("longer")["settings"]["recipe"]) == ("white", "ddpm")
    assert freqdiff.evaluate("longer", "mnist-5k").held_out is None


def test_the_average_of_a_continued_model_does_not_start_again(trials):
    shutil.copytree(STORED / "version-1/model", "model")
    content = about("model")
    content["protocol"]["train"]["steps"] = 100_000
    Path("model/model.json").write_text(json.dumps(content))
    freqdiff.train("mnist-5k", out="longer", continue_from="model", settings={"train.ema": 0.9999})
    assert 0 < distance("model", "longer") < 1e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out model", "stays as it is"),
        ("--out model/longer", "stays as it is"),
        ("--recipe spectral", "recipe was fixed"),
        ("--set network.layers=2", "network.layers was fixed"),
        ("--set data.labels=true", "data.labels was fixed"),
        ("--set data.size=16", "check data.size"),
        ("--preset standard", "not a preset's"),
        ("--continue-from freqdiff-runs", "is not a model"),
        ("--continue-from theirs", "if you trust that file"),
    ],
)
def test_what_cannot_be_continued_is_refused(trials, capsys, flags, message):
    for name in "model", "theirs":
        shutil.copytree(STORED / "version-1/model", name)
    content = about("theirs")
    content["settings"]["eval"]["extractor"] = "theirs/features.py:fn"
    Path("theirs/model.json").write_text(json.dumps(content))
    command = f"train --dataset mnist-5k --continue-from model --out longer {flags}"
    assert message in refusal(capsys, *command.split())
    assert not trials


def test_other_classes_are_refused(trials):
    freqdiff.train("mnist-5k", "white", "model", settings=BARELY | {"data.labels": True})
    content = about("model")
    content["classes"]["names"].reverse()
    Path("model/model.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="are not the data's"):
        freqdiff.train("mnist-5k", out="longer", continue_from="model")


def test_only_train_continues_and_it_needs_an_operator_otherwise(trials):
    with pytest.raises(InputError, match="only train continues"):
        freqdiff.search("mnist-5k", continue_from="model")
    with pytest.raises(InputError, match="needs an --operator"):
        freqdiff.train("mnist-5k", out="model")
