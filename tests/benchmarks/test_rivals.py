"""The benchmarks still run, and their rival does the work that we do. Nothing here is timed."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import ttest_1samp

from benchmarks.rivals import seeds_needed, stock_recipe
from benchmarks.stock.judge import Judge
from benchmarks.stock.trial import PowerLawNoise
from freqdiff import PowerLaw
from freqdiff.metrics.extractors import FeatureNetwork
from freqdiff.metrics.scorer import Scorer
from freqdiff.metrics.weights import find_weights
from freqdiff.noise.grid import half_plane
from freqdiff.settings.presets import flatten
from tests.support import ROOT, TINY, tiny_settings


def test_the_rival_has_our_noise():
    ours = half_plane(PowerLaw(-0.7, dc_gain=2).weights(32, 32)).float()
    torch.testing.assert_close(PowerLawNoise(-0.7, 2, 32, "cpu").weights, ours)


def test_the_rival_measures_our_fid():
    real, fake = (
        np.random.default_rng(top).integers(0, top, (24, 1, 16, 16), np.uint8) for top in (256, 128)
    )
    judge = Judge(stock_recipe(tiny_settings(eval__input_size=75), 1), torch.tensor(real))
    scorer = Scorer.build(
        FeatureNetwork.read("inception", 75, find_weights("inception", None)), real, "rival"
    )
    assert judge.score(torch.tensor(fake))["fid"] == pytest.approx(scorer.score(fake)["fid"], rel=0.01)


@pytest.mark.parametrize("spread", [0.04, 0.12])
def test_the_rivals_t_test_is_just_large_enough_to_find_a_gain_of_the_margin(spread):
    def missed(seeds):
        gaps = np.random.default_rng(0).normal(np.log(0.9), spread, (20_000, seeds))
        return np.mean(ttest_1samp(gaps, 0, axis=1, alternative="less").pvalue > 0.025)

    seeds = seeds_needed(spread, 0.1)
    assert missed(seeds) < 0.04 < missed(seeds - 1)


def test_the_gpu_benchmark_runs_without_ray_or_mlflow(tmp_path):
    for absent in "ray", "mlflow":
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    np.save(tmp_path / "images.npy", np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3), np.uint8))
    tiny = flatten(TINY) | {
        "network.groups": 1,
        "network.layers": 1,
        "network.unshuffle": 1,
        "run.trials_per_gpu": 1,
    }
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--device=cpu",
        "--dataset=images.npy",
        "--sizes=8",
        "--modes",
    ]
    command += ["--time-seconds=0.01", *(f"--set={key}={value}" for key, value in tiny.items())]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "gradient: 0.00% from float32" in printed
    sides = [line.split(" | ")[0][2:] for line in printed.splitlines() if "× |" in line]
    assert sides == [
        "freqdiff",
        "stock",
        "freqdiff, 8 px",
        "stock, eager, 8 px",
    ]
