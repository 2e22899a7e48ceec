import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import freqdiff
from freqdiff import InputError
from freqdiff.commands.prepared import stand_in_probe
from freqdiff.diffusion import batches
from freqdiff.diffusion.unet import Denoiser
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.training import probe
from freqdiff.training.card import compile_problem
from freqdiff.training.labels import Classes, guided
from freqdiff.training.trainer import DistributedContext
from tests.manual import run_commands, shrink_quick
from tests.support import TINY, example, refusal, tiny_settings
from tests.training.trainers import (
    CLASSES,
    IMAGES,
    LABELS,
    WITH_DROPOUT,
    compile_with,
    copy_of_state,
    gradient,
    losses,
    new_trainer,
)

GUIDED = {"data__labels": True, "eval__guidance": 3}
UNET = json.loads(WITH_DROPOUT) | {"in_channels": 1, "out_channels": 1}
SETTINGS = {section: values for section, values in TINY.items() if section != "network"} | {"train.steps": 2}


def labels_seen_by(network):
    seen = []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2].tolist()))
    return seen


@pytest.mark.parametrize("count", [1, 7, 100])
def test_each_class_gets_its_share_of_the_labels(count):
    classes = Classes(("a", "b", "none", "c"), (70, 25, 0, 5))
    shares = count * torch.tensor(classes.counts) / 100
    drawn = torch.stack([classes.draw(count, seed).bincount(minlength=4) for seed in range(400)])
    assert (drawn - shares).abs().max() < 1
    torch.testing.assert_close(drawn.float().mean(0), shares, atol=0.08, rtol=0)
    assert len(set(classes.draw(100, 0)[:20].tolist())) > 1
    with pytest.raises(InputError, match="no class 'none': its classes are a, b, c"):
        classes.label_of("none")


@pytest.mark.parametrize(("scale", "expected", "calls"), [(0, [9, 9], 1), (1, [2, 5], 1), (3, [-12, -3], 2)])
def test_guidance_extrapolates_from_no_label_to_the_label(scale, expected, calls):
    made = []
    predict = guided(lambda x, t, labels: made.append(t) or x + labels, torch.tensor([2, 5]), 9, scale)
    assert (predict(torch.zeros(2), torch.zeros(2)).tolist(), len(made)) == (expected, calls)


def test_a_batch_has_its_images_labels_but_for_the_dropped_share():
    images = np.broadcast_to(LABELS[:, None, None, None], IMAGES.shape).astype(np.uint8)
    trainer = new_trainer(images=images, data__labels=True, train__batch=1000, train__label_dropout=0.25)
    clean, _, _, labels = trainer._draw_batch()
    kept = labels != CLASSES.null
    assert torch.equal(labels[kept], (127.5 * (clean[kept, 0, 0, 0] + 1)).round().long())
    assert kept.float().mean() == pytest.approx(0.75, abs=0.04)


def test_a_network_learns_to_draw_the_class_that_is_asked_for():
    levels = np.array([20, 128, 235])
    images = (levels[LABELS][:, None, None, None] + IMAGES // 16 - 8).astype(np.uint8)
    trainer = new_trainer(images=images, data__labels=True, train__steps=150, train__batch=12)
    losses(trainer, 150)
    for name, level in zip(CLASSES.names, levels, strict=True):
        [signal] = trainer.ema.batches(8, 0, 12, label=name)
        assert trainer.ema.images(signal).float().mean() == pytest.approx(level, abs=35)


def test_workers_share_the_draws_of_one(monkeypatch):
    monkeypatch.setitem(batches.PIXELS_A_BATCH, "cpu", 4 * 8 * 8)
    trainer = new_trainer(data__labels=True, train__batch=16, train__label_dropout=0.5, train__flip=True)
    whole = trainer._draw_batch()
    trainer.distributed = DistributedContext(1, 2)
    torch.testing.assert_close(trainer._draw_batch(), [values[1::2] for values in whole])

    seen = labels_seen_by(trainer.ema.network)
    list(trainer.ema.batches(12, 0, 2))
    alone = seen[::2]
    assert np.bincount(np.concatenate(alone)).tolist() == [6, 4, 2]
    seen.clear()
    list(trainer.ema.batches(12, 0, 2, trainer.distributed.share))
    assert seen[::2] == alone[1::2]


def test_parts_and_compilation_change_neither_gradients_nor_guided_samples(monkeypatch):
    compile_with(monkeypatch, counter := CompileCounter())
    monkeypatch.setitem(batches.PIXELS_A_BATCH, "cpu", 4 * 8 * 8)
    plain = new_trainer(**GUIDED, train__batch=7, run__compile=False)
    fast = new_trainer(**GUIDED, train__batch=7, run__micro_batches=2)
    losses(plain, 3)
    fast.restore(copy_of_state(plain))
    drawn = [torch.cat(list(trainer.ema.batches(7, 0, 3))) for trainer in (fast, plain)]
    torch.testing.assert_close(*drawn, rtol=0, atol=2e-3)
    torch.testing.assert_close(fast.step(), plain.step())
    torch.testing.assert_close(gradient(fast), gradient(plain))
    assert compile_problem(lambda on: new_trainer(**GUIDED, run__compile=on, run__micro_batches=2)) is None
    assert counter.frame_count == 3  # for sampling, and for training on parts of 4 and of 2


def test_the_probe_counts_both_calls_of_guidance(monkeypatch):
    calls, forward = [], Denoiser.forward
    monkeypatch.setattr(
        probe.Probe, "_seconds", lambda _, work: (calls.clear(), work(), len(calls) + 1e-9)[2]
    )
    monkeypatch.setattr(Denoiser, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    settings = tiny_settings(**GUIDED)
    twice = stand_in_probe(settings, (1, 8, 8), Placement([Node(1)], settings.run))
    once = replace(twice, settings=tiny_settings(data__labels=True))
    assert twice().sampler_step == pytest.approx(2 * once().sampler_step)


def test_the_manuals_model_keeps_its_classes_and_follows_label_and_guidance(workplace, monkeypatch, capsys):
    shrink_quick(monkeypatch)
    run_commands("how-to/labels.md", 0)
    exec(example("how-to/labels.md", "python", 0), names := {})
    classes = json.loads(Path("digits/model.json").read_text())["classes"]
    assert (classes["names"], min(classes["counts"]) > 200) == (list("0123456789"), True)
    assert torch.equal(sevens := freqdiff.load_images("sevens"), freqdiff.sample("digits", 16, label=7))
    for other in names["sevens"], freqdiff.sample("digits", 16, label=1), freqdiff.sample("digits", 16):
        assert not torch.equal(other, sevens)
    assert "at guidance 2" in freqdiff.evaluate("digits", "mnist-5k", preset="quick").measured

    sample = "sample", "digits", "-n", 1, "--out", "none", "--label"
    assert "no class '10': its classes are 0, 1, 2" in refusal(capsys, *sample, 10)
    assert "ignores the label" in refusal(capsys, *sample, 1, "--set", "eval.guidance=0")
    assert not Path("none").exists()


@pytest.mark.parametrize("sampler", ["ddim", "stock"])
def test_an_exported_pipeline_follows_label_and_guidance(workplace, sampler):
    settings = SETTINGS | {"data.labels": True, "eval.sampler": sampler, "train.steps": 8}
    freqdiff.train("mnist-5k", "power_law:alpha=-0.3", "digits", settings=settings)
    exec(example("how-to/labels.md", "python", 1), names := {})

    def drawn(**options):
        return names["pipeline"](2, torch.Generator().manual_seed(0), output_type="pt", **options).images

    seed = int(torch.randint(2**62, (), generator=torch.Generator().manual_seed(0)))
    expected = freqdiff.sample("digits", 2, seed=seed, label=7, settings={"eval.guidance": 3}) / 255
    torch.testing.assert_close(drawn(label=7, guidance_scale=3), expected, atol=2 / 255, rtol=0)
    for other in drawn(label=1, guidance_scale=3), drawn(label=7):
        assert (other - expected).abs().max() > 2 / 255


def test_a_model_without_labels_takes_neither_label_nor_guidance():
    model = Path(__file__).parents[1] / "stored/version-1/model"
    with pytest.raises(InputError, match="this model has no labels"):
        freqdiff.sample(model, 1, label=0)
    with pytest.raises(InputError, match="guidance needs a model with labels"):
        freqdiff.sample(model, 1, settings={"eval.guidance": 2})


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"num_class_embeds": 11}, {"eval.guidance": 2}),
        ({"num_class_embeds": 10}, {"train.label_dropout": 0}),
        ({"class_embed_type": "timestep"}, {"eval.guidance": 2}),
    ],
)
def test_a_class_conditional_config_trains(workplace, config, changes):
    settings = SETTINGS | {"data.labels": True} | changes
    freqdiff.train("mnist-5k", "white", "model", unet=UNET | config, settings=settings)
    assert not torch.equal(*(freqdiff.sample("model", 1, label=label) for label in (0, 9)))


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (None, {"data.labels": False, "eval.guidance": 2}, "guidance needs a model with labels"),
        (None, {"data.labels": False, "train.label_dropout": 0.2}, "dropout needs a model with labels"),
        (None, {"eval.guidance": 2, "train.label_dropout": 0}, "also learns without labels"),
        ({"num_class_embeds": 10}, {}, "raise it to 11, or set train.label_dropout=0"),
        ({"num_class_embeds": 9}, {"train.label_dropout": 0}, "too few for 10 classes: raise it to 10"),
        ({"class_embed_type": "identity"}, {}, "class_embed_type identity"),
        ({}, {}, "--unet takes no labels"),
    ],
)
def test_what_cannot_use_labels_is_refused_before_any_trial(workplace, config, changes, message):
    settings, unet = SETTINGS | {"data.labels": True} | changes, None if config is None else UNET | config
    with pytest.raises(InputError, match=message):
        freqdiff.search("mnist-5k", "power_law", unet=unet, settings=settings)
    assert not Path("freqdiff-runs/searches").exists()
