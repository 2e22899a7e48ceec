import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from freqdiff.metrics.duel import Duel, Side
from freqdiff.metrics.statistics import detectable_difference, error_at_look, welch


def duel(challenger, rival, diverged=0, metric="fid"):
    return Duel(Side("a", tuple(challenger), diverged), Side("b", tuple(rival)), "b", metric, 0.025, 0.01)


@given(seed=st.integers(0, 999), counts=st.tuples(st.integers(2, 9), st.integers(2, 9)))
def test_the_interval_is_scipys_welch(seed, counts):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(0, 1, counts[0]), rng.normal(1, 3, counts[1])
    found = welch(a, b, 0.01)
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.98)
    assert (found.low, found.high) == pytest.approx(expected)


def test_all_looks_together_spend_five_per_cent():
    assert 0.0499 < sum(error_at_look(look) for look in range(1, 10_000)) < 0.05


def test_the_detectable_difference_is_found_about_four_times_in_five():
    rng, gap = np.random.default_rng(0), detectable_difference(0.05, 5, 0.025)
    verdicts = [welch(rng.normal(-gap, 0.05, 5), rng.normal(0, 0.05, 5), 0.025).verdict for _ in range(2000)]
    assert verdicts.count("better") / 2000 == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(
    ("challenger", "diverged", "verdict"),
    [
        ([5, 5.1, 5.2], 0, "better"),
        ([9, 10, 11], 0, "undecided"),
        ([20, 21, 22], 0, "worse"),
        ([5, 5.1], 1, "undecided"),
        ([5], 2, "undecided"),
        ([], 3, "worse"),
    ],
)
def test_verdicts(challenger, diverged, verdict):
    assert duel(challenger, [10, 10.2, 10.4], diverged).verdict == verdict


def test_kid_may_be_negative():
    assert duel([-0.002, -0.001, 0.0], [0.02, 0.021, 0.022], metric="kid").verdict == "better"


def test_a_smaller_gap_needs_more_seeds():
    rival = [9.5, 10, 10.5]
    assert 3 < duel([9, 9.5, 10], rival).seeds_to_settle < duel([9.3, 9.8, 10.3], rival).seeds_to_settle
    assert duel(rival, rival).seeds_to_settle is None
