"""Files that a release with version 1 of every format wrote, under the settings `TINY`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import freqdiff
from freqdiff import InputError
from freqdiff.diffusion.process import Process
from freqdiff.tracking.ledger import Ledger
from tests.support import TINY

STORED = Path(__file__).parent / "version-1"
SEARCH = "mnist-5k-auto-f507fd6e"


def test_a_model_draws_the_same_images_from_the_same_timesteps(monkeypatch):
    assert freqdiff.sample(STORED / "model", 2).shape == (2, 1, 32, 32)
    monkeypatch.setattr(Process, "noise_range", lambda process: range(1000))
    drawn = freqdiff.sample(STORED / "model", 2).numpy().astype(int)
    assert np.abs(drawn - np.load(STORED / "samples.npy")).max() <= 1
    # It records no size, so it is its formula at any size.
    assert freqdiff.load_operator(STORED / "model").size is None


def test_a_search_opens_whole():
    ledger = Ledger.read(STORED / "searches" / SEARCH)
    assert [run.state for run in ledger.runs.values()] == ["complete"] * 9
    assert [(look.challengers[0] in ledger.operators(), look.seeds) for look in ledger.looks] == [(True, 2)]


def test_its_scores_never_meet_new_ones(workplace):
    def files():
        return {path: path.read_bytes() for path in Path("freqdiff-runs/searches", SEARCH).rglob("*.json")}

    shutil.copytree(STORED / "searches", "freqdiff-runs/searches")
    before = files()
    with pytest.raises(InputError, match="scores cannot be compared"):
        freqdiff.search("mnist-5k", trials=5, settings=TINY, name=SEARCH)
    assert (workplace, files()) == ([], before)
