"""A dry run refuses what the real run would, and says what it could not check."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import freqdiff
from freqdiff.runtime.cluster import Node
from freqdiff.schema import read_yaml
from tests.support import ROOT, TINY, as_json, refusal

UNET = {
    "block_out_channels": [8],
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "norm_num_groups": 2,
}
WITHOUT_IMAGES = [
    ("search --unet grey.json --weights none.safetensors", "does not exist"),
    ("search --unet colour.json", "takes 3 channels and gives 3, but the images have 1"),
    ("search --scheduler flow.json", "use --recipe flow"),
    ("search --recipe spectral --set eval.sampler=stock", "no scheduler for the spectral recipe"),
    ("reproduce table2 --set eval.sampler=stock", "omits a band"),
    ("search --space band.yaml", "add floor"),
    ("search --omit 0.01:0.02", "holds no frequency"),
    ("search --set eval.extractor=none.py:fn", "cannot read"),
    ("search --home file/home", "choose another --home"),
    ("search --storage /proc/version/below", "cannot write to --storage"),
    ("compare --operator band_pass:a=0.1,b=0.5", "add floor"),
    ("train --operator band_pass:a=0.1,b=0.5 --out model", "add floor"),
    ("train --operator white --out file/model", "choose another --out"),
    ("inspect --operator band_pass:a=0.1,b=0.5", "add floor"),
    ("reproduce table2 --corrupt 0.01:0.02", "holds no frequency"),
]


@pytest.fixture(autouse=True)
def files(workplace):
    Path("file").touch()
    Path("colour.json").write_text(json.dumps(UNET))
    Path("grey.json").write_text(json.dumps(UNET | {"in_channels": 1, "out_channels": 1}))
    Path("flow.json").write_text('{"_class_name": "FlowMatchEulerDiscreteScheduler"}')
    Path("band.yaml").write_text("family: band_pass\nparameters: {a: {low: 0.1, high: 0.2}, b: 0.5}")


@pytest.mark.parametrize(("command", "message"), WITHOUT_IMAGES)
def test_it_gives_the_real_runs_error_and_needs_no_download_for_it(command, message, capsys):
    words = shlex.split(command)
    dry = refusal(capsys, *words, "--dataset", "mnist-5k", "--dry-run")
    assert message in dry
    assert dry == refusal(capsys, *words, "--dataset", "mnist-5k")
    assert message in refusal(capsys, *words, "--dataset", "fashion-mnist", "--dry-run")
    assert not Path("freqdiff-runs/searches").exists()


def test_it_reads_the_images_and_looks_at_earlier_work(capsys):
    np.save("few.npy", np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8))
    assert "too few images" in refusal(capsys, "search", "--dataset", "few.npy", "--dry-run")
    train = shlex.split("train --dataset mnist-5k --settings tiny.yaml --operator white --name mine --out")
    as_json(*train, "model")
    assert "other settings" in refusal(capsys, *train, "model", "--seed", 1, "--dry-run")
    assert "another --name" in refusal(capsys, *train, "second", "--seed", 1, "--dry-run")
    evaluate = "evaluate", "model", "--dataset", "mnist-5k", "--dry-run"
    assert "check data.size" in refusal(capsys, *evaluate, "--set", "data.size=16")


def test_it_says_what_is_left(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def left(dataset):
        return " ".join(
            as_json("search", "--dataset", dataset, "--family", "power_law", "--dry-run")["unchecked"]
        )

    assert "wikiart downloads" in left("wikiart")
    assert "hf:owner/name downloads" in left("hf:owner/name")
    assert left("mnist-5k") == "whether training stays finite"


def test_the_plan_shows_no_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:secret@localhost/runs")
    plan = as_json("search", "--dataset", "mnist-5k", "--family", "power_law", "--dry-run")["plan"]
    assert plan["record"] == "postgresql://localhost/runs"


def test_it_times_a_network_of_any_channels_before_its_images_and_weights_are_downloaded(monkeypatch):
    monkeypatch.setattr("freqdiff.commands.request.pending_downloads", lambda *_: ["the weights"])
    Path("latent.json").write_text(json.dumps(UNET | {"in_channels": 4, "out_channels": 4}))
    command = "search", "--dataset", "hf:owner/name", "--unet", "latent.json", "--set", "eval.input_size=43"
    found = as_json(*command, "--dry-run")
    least, most = found["estimated_range"]
    assert least < found["estimated_seconds"] < most
    assert found["plan"]["time"].startswith("about")


def test_on_an_aws_head_the_plan_has_a_price(monkeypatch):
    monkeypatch.setattr("freqdiff.commands.request.cluster_address", lambda: "auto")
    monkeypatch.setattr("freqdiff.commands.request.survey", lambda address: [Node(1), Node(1)])
    monkeypatch.setattr("freqdiff.commands.forecast.head_config", lambda: read_yaml(ROOT / "cluster.yaml"))
    found = freqdiff.search("mnist-5k", "power_law", settings=TINY, dry_run=True)
    assert "$2.81 an hour for the head and 2 workers" in found.plan["price"]
