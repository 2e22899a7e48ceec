from dataclasses import replace

import numpy as np

import freqdiff
from freqdiff.report import words
from tests.support import TINY


def slope(operator, seed):
    alpha = operator.parameters.get("alpha", 0)
    return 10 + alpha + np.random.default_rng(seed).normal(0, 0.01) * (2 + alpha)


def test_a_candidate_at_the_edge_names_the_bound_to_widen(workplace, tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text("family: power_law\nparameters: {alpha: {low: -0.8, high: 0.4}}")
    (note,) = freqdiff.search(objective=slope, space=space, trials=7).notes
    assert "alpha is at the edge of the space" in note
    assert "set its low below -0.8" in note


def test_models_that_score_like_gaussian_noise_have_learnt_too_little(workplace):
    result = freqdiff.search("mnist-5k", "power_law", settings=TINY)
    assert "learnt too little" in result.notes[-1]
    assert "Train longer before you rely on this." in result.report.read_text()
    far_ahead = replace(result.findings, untrained=2 * result.findings.best_mean)
    assert "learnt too little" not in " ".join(words.verdict_lines(far_ahead))
