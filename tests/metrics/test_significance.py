import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from freqdiff.metrics.significance import Comparison, Difference, ErrorRates
from freqdiff.report import words

ERRORS = ErrorRates(0.025, 0.025)
RIVAL = [10, 10.2, 10.4]


def comparison(challenger, rival=RIVAL, metric="fid", looks=1):
    by_seed = list(zip(challenger, rival, strict=True))
    return Comparison(("a", "b"), by_seed, "b", metric, 0.1, ERRORS, looks, ERRORS, seconds_a_seed=90)


@given(seed=st.integers(0, 999), count=st.integers(2, 9))
def test_the_interval_is_scipys_paired_one_shared_between_the_looks(seed, count):
    a, b = np.random.default_rng(seed).normal(0, 1, (2, count))
    found = comparison(a, b, "kid", looks=5).difference
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(a, b).confidence_interval(0.99))


def test_all_tests_together_spend_five_per_cent():
    rates = [ErrorRates.of_test(number, number) for number in range(1, 10_000)]
    assert 0.0499 < sum(rate.false_win for rate in rates) < 0.05
    assert 0.0499 < sum(rate.false_loss for rate in rates) < 0.05


@pytest.mark.parametrize("truth", [-0.09, -0.05, 0])
def test_the_suggested_seeds_decide_about_four_times_in_five(truth):
    seeds = Difference(truth, -1, 1, spread=0.15).seeds_to_settle(0.1, 4, ERRORS)
    draws = np.random.default_rng(0).normal(truth, 0.15, (1000, seeds))
    undecided = [Difference.of(row.tolist(), ERRORS).verdict(0.1) == "undecided" for row in draws]
    assert np.mean(undecided) == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize(
    ("challenger", "verdict", "needs_seeds"),
    [
        ([5, 5.2, 5.2], "better", False),
        ([9.7, 9.9, 10.1], "better", False),  # a gain, though less than the margin
        ([10.1, 10.1, 10.4], "no_gain", False),
        ([9, 10, 11], "undecided", True),
        ([20, 21, 22], "worse", False),
        ([5, 5.11, None], "undecided", False),
        ([5, None, None], "undecided", True),
        ([None] * 3, "worse", False),
    ],
)
def test_verdicts(challenger, verdict, needs_seeds):
    assert (comparison(challenger).verdict, comparison(challenger).needs_seeds) == (verdict, needs_seeds)


def test_a_rival_that_diverged_is_not_recommended():
    assert comparison([10.1, 10.1, 10.4, 10], [*RIVAL, None]).verdict == "undecided"


def test_kid_may_be_negative_and_its_margin_is_a_share_of_the_rivals():
    rival = [0.02, 0.021, 0.022]
    assert comparison([-0.002, -0.002, 0.0], rival, "kid").verdict == "better"
    assert comparison([0.0201, 0.0208, 0.022], rival, "kid").verdict == "no_gain"
    assert comparison([0.021, 0.019, 0.022], rival, "kid").verdict == "undecided"


@pytest.mark.parametrize("challenger", [[80, 80, 150], [80, None, 150]])
def test_the_means_agree_with_the_change(challenger):
    found = comparison(challenger, [100, 101, 102])
    assert found.challenger.mean / found.rival.mean == pytest.approx(math.exp(found.difference.estimate))


def test_undecided_says_what_is_ruled_out_and_what_more_would_cost():
    found = comparison([80, 80, 150], [100, 101, 102])
    sentence = words.comparison_sentence(found)
    assert "FID 98.65 against 101, -2.3 % (95 % interval -59.5 % to +135.6 %)" in sentence
    assert "rules out a gain above 59.5 % and a loss above 135.6 %" in sentence
    seeds = found.seeds_to_settle
    assert (
        f"seeds={seeds} would probably decide, in about {math.ceil(1.5 * (seeds - 3))} min more" in sentence
    )
