import sys

import pytest
import torch
from safetensors.torch import load_file

from freqdiff.cli import run
from tests.support import ROOT


def test_two_workers_match_one_and_stay_on_loopback(shell):
    assert run(["fetch", "--to", str(shell.folder / "fetched")]) == 0
    train = [
        sys.executable,
        ROOT / "jobs/train.py",
        "--dataset",
        "mnist-5k",
        "--operator",
        "power_law:alpha=-0.5",
    ]
    train += [
        "--settings",
        "tiny.yaml",
        "--set",
        "run.cores=2",
        "--set",
        "eval.samples=250",
        "--data-dir",
        "fetched",
    ]
    train += ["--set", "train.optimizer=adam", "--set", "train.lr=0.001", "--json"]
    one, two = (
        shell.start(*train, "--workers", count, "--out", f"model-{count}", prefix=shell.traced()).result()
        for count in (1, 2)
    )
    weights = [load_file(shell.folder / f"model-{count}/weights.safetensors") for count in (1, 2)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    assert two["fid"] == pytest.approx(one["fid"], rel=1e-3)
    assert shell.addresses() == {"127.0.0.1"}
