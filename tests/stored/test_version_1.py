"""Files that a release with version 1 of every format wrote, under the settings `TINY`."""

import shutil
from pathlib import Path

import numpy as np

import freqdiff
from tests.support import TINY

STORED = Path(__file__).parent / "version-1"


def test_a_model_draws_the_same_images():
    drawn = freqdiff.sample(STORED / "model", 2).numpy().astype(int)
    assert np.abs(drawn - np.load(STORED / "samples.npy")).max() <= 1
    assert (
        freqdiff.load_operator(STORED / "model").size is None
    )  # so it is its formula at any size, as it was


def test_training_into_its_folder_again_finds_it_done(workplace):
    shutil.copytree(STORED / "model", "model")
    assert round(freqdiff.train("mnist-5k", "power_law:alpha=-0.5", "model", settings=TINY).fid, 1) == 769.4


def test_an_auto_search_resumes_with_the_families_that_it_began_with(workplace):
    shutil.copytree(STORED / "searches", "freqdiff-runs/searches")
    result = freqdiff.search("mnist-5k", trials=5, settings=TINY)
    assert not workplace
    assert (result.verdict, str(result.best)) == ("better", "exp_decay:beta=12.1,dc_gain=2.09,floor=0.05")
    assert result.model_uri == "models:/mnist-5k-32px-ddpm-12steps-fe6ac1e9@best"
