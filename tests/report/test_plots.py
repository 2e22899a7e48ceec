"""What the figures draw, read back from matplotlib's own objects."""

import math
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from freqdiff.noise.families import PowerLaw
from freqdiff.report import captions
from freqdiff.report.figures import png, wrapped
from freqdiff.report.plots import noise_figure, samples_figure
from freqdiff.report.result import Axis
from freqdiff.report.seed_plot import seeds_figure
from freqdiff.report.trial_plots import trials_figure
from freqdiff.report.trials import Trials
from freqdiff.training.postprocessing import grid
from tests.report.results import CANDIDATE, OTHER_FAMILIES, TRIALS, WIN, comparison, result_of, trial_runs

ALPHA = [Axis("power_law", "alpha", False)]


def drawn(plot, label, axis=0):
    """The coordinates of everything that is drawn under a label."""
    return [value for line in plot.lines if label in line.get_label() for value in line.get_data()[axis]]


def seeds_plot(duel):
    return seeds_figure([duel], ["a title"]).axes[0]


def test_each_seed_is_a_point_beside_the_interval_and_the_margin():
    plot = seeds_plot(duel := comparison())
    assert drawn(plot, "seed") == pytest.approx([100 * (ours / theirs - 1) for ours, theirs in WIN])
    assert drawn(plot, "93.5 % interval") == pytest.approx([100 * math.expm1(end) for end in duel.interval])
    assert drawn(plot, "margin") == pytest.approx([-5, -5])
    assert plot.get_xlim()[0] < min(drawn(plot, "interval")) < 0 < plot.get_xlim()[1]


def test_a_score_that_can_be_negative_is_drawn_as_a_plain_difference():
    plot = seeds_plot(comparison([(-3, -2.1), (-2, -1.9), (-2.5, -2)], metric="score"))
    assert drawn(plot, "seed") == pytest.approx([-0.9, -0.1, -0.5])
    assert drawn(plot, "margin") == pytest.approx([-0.1, -0.1])


def test_a_diverged_seed_is_a_cross_and_no_interval_is_made_up():
    plot = seeds_plot(comparison([(None, 20), (15, None), (15, 20)]))
    assert [len(drawn(plot, label)) for label in ("seed", "diverged", "interval")] == [1, 2, 0]


def test_a_vast_interval_ends_in_an_arrow_and_leaves_the_seeds_apart():
    plot = seeds_plot(duel := comparison([(15, 20), (24, 21)]))
    assert 100 * math.expm1(duel.interval[1]) > 3 * plot.get_xlim()[1]
    assert ">" in [line.get_marker() for line in plot.lines]


def test_trials_without_a_score_stand_above_all_scores_where_the_axis_says_none():
    plot = trials_figure(Trials(trial_runs(), "fid", "white", CANDIDATE, ALPHA)).axes[0]
    assert [drawn(plot, label) for label in ("diverged", "failed", "candidate")] == [[-1], [0.5], [-0.5]]
    heights = {
        line.get_label(): line.get_transform().transform(line.get_xydata())[:, 1] for line in plot.lines
    }
    assert min(*heights["diverged"], *heights["failed"]) > max(heights["trial"])
    assert plot.get_yticklabels()[-1].get_text() == "none"


def test_a_failure_in_any_family_is_plotted():
    trials = Trials(trial_runs(TRIALS + OTHER_FAMILIES), "fid", "white", CANDIDATE, ALPHA)
    plot = trials_figure(trials).axes[0]
    families = [label.get_text() for label in plot.get_xticklabels()]
    assert [families[round(x)] for x in drawn(plot, "failed")] == ["power_law", "two_band"]


def test_the_baselines_trials_are_plotted_against_a_searched_setting():
    tuned = [("baseline", f"white:train.lr={rate}", score) for rate, score in [(0.001, 22.0), (0.01, 20.0)]]
    runs = trial_runs([*tuned, ("power_law", "power_law:alpha=-0.5,train.lr=0.003", 16.0)])
    axes = [*ALPHA, Axis("power_law", "train.lr", True)]
    alpha, rate = trials_figure(Trials(runs, "fid", runs[1].spec, runs[2].spec, axes)).axes
    assert (drawn(alpha, "baseline's"), drawn(rate, "baseline's")) == ([], [0.001, 0.01])
    assert drawn(alpha, "baseline", axis=1) == [20, 20]
    assert alpha.get_ylim() == rate.get_ylim()


def test_the_band_is_dotted_and_called_assumed(protocol, tmp_path):
    trials = Trials.of(result := result_of(protocol, tmp_path))
    plot, reach = trials_figure(trials).axes[0], math.exp(2 * result.duels[0].difference.spread)
    assert drawn(plot, "assumed", axis=1)[::2] == pytest.approx([21 / reach, 21 * reach])
    assert {line.get_linestyle() for line in plot.lines if "assumed" in line.get_label()} == {":"}
    assert "not measured on these trials" in captions.of_trials(trials)


@pytest.mark.parametrize("duels", [[], [comparison([(15, 20)] * 4)]], ids=["unconfirmed", "pinned seed"])
def test_there_is_no_band_without_a_measured_spread(protocol, tmp_path, duels):
    trials = Trials.of(result_of(protocol, tmp_path, duels))
    assert not drawn(trials_figure(trials).axes[0], "assumed")
    assert "dotted" not in captions.of_trials(trials)


@pytest.mark.parametrize(("channels", "count"), [(1, 64), (3, 9), (5, 64)])
def test_real_images_stand_beside_whole_tiles_of_each_grid(tmp_path, channels, count):
    pictures = channels < 5
    images = torch.rand(3, 64, channels, 16, 16, generator=torch.manual_seed(0))
    real, *sampled = (255 * images).byte() if pictures else images
    for name, samples in zip("ab", sampled, strict=True):
        grid(samples[:count], pictures).save(tmp_path / f"{name}.png")
    figure = samples_figure(real.numpy(), pictures, {name: tmp_path / f"{name}.png" for name in "ab"})
    assert [plot.get_title() for plot in figure.axes] == ["real images", "a", "b"]
    for plot, source in zip(figure.axes, [real, *(samples[:count] for samples in sampled)], strict=True):
        shown = Image.fromarray(np.asarray(plot.images[0].get_array()))
        assert shown == grid(source, pictures).convert("RGB").crop((0, 0, *shown.size))
        assert np.asarray(shown)[-1].min() == np.asarray(shown)[:, -1].min() == 255  # It ends on padding.


def test_names_are_drawn_as_text_whatever_the_users_own_settings():
    operators = {r"_my$\nonsense$.py:f": PowerLaw(-1), "white": replace(PowerLaw(0), size=(8, 8))}
    plain = png(figure := noise_figure(operators, (8, 8), None))
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == list(operators)
    with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight"}):
        assert png(noise_figure(operators, (8, 8), None)) == plain
        assert matplotlib.rcParams["font.size"] == 30


def test_wrapping_loses_nothing():
    assert wrapped(CANDIDATE, 12) == "power_law:\nalpha=-0.5,\ndc_gain=1.5"
    assert wrapped("a" * 7, 3) == "aaa\naaa\na"
