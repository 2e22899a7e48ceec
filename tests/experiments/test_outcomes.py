"""What each experiment makes of scores that the test chooses."""

import math
from dataclasses import replace

import pytest
from scipy import stats

from freqdiff.experiments import paper
from freqdiff.experiments.forward import Figure2
from freqdiff.experiments.selective import Table2
from freqdiff.experiments.sweep import Figure3, Table1, holm, welch_p_value
from freqdiff.metrics.significance import Scores
from freqdiff.noise.serialization import parse_operator
from freqdiff.report.tables import records
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run
from tests.report.reading import assert_fits_a_journal, captions, tables
from tests.support import tiny_settings

SEED_FACTORS = 0.99, 1.0, 1.01


@pytest.fixture
def protocol(digits):
    return Protocol(digits, tiny_settings(), "cpu")


def outcome(experiment, protocol, fid_of):
    """`fid_of(arm, prefix)` is the mean FID, or None for a run that diverged."""
    runs = []
    for arm in experiment.arms(protocol):
        for factor in SEED_FACTORS:
            fids = {prefix: fid_of(arm, prefix) for prefix in ["", *arm.extra_evals]}
            curves = {
                p + name: [(1, factor * (fid or 0))] for p, fid in fids.items() for name in ("fid", "kid")
            }
            state, operator = "complete" if fids[""] else "diverged", parse_operator(arm.spec)
            runs.append(Run("", "confirm", arm.group, 0, operator, 0, state, curves=curves))
    return experiment.outcome(protocol, runs, {"": None})


def test_table_1_allows_for_its_eight_comparisons(protocol):
    # 0.4's lead has p = 0.02 by itself.
    fids = {0.1: None, 0.2: 20, 0.4: 10 * math.exp(-0.03), 0.7: 8}
    found = outcome(Table1(), protocol, lambda arm, _: fids.get(parse_operator(arm.spec).gamma_l, 10))
    rows = {row["gamma_l"]: row for row in records(found.sheets)}
    verdicts = [rows[gamma]["fid_verdict"] for gamma in (0.1, 0.2, 0.4, 0.5, 0.7)]
    assert verdicts == ["diverged", "worse", "not significant", "baseline", "better"]
    assert (rows[0.7]["fid"], rows[0.7]["fid_se"]) == pytest.approx((8, 0.08 / 3**0.5))
    assert (rows[0.5]["paper_s_fid"], rows[0.5]["paper_s_fid_se"]) == (0.0168, 0.001)
    assert "better than γl = 0.5: 0.7. Significantly worse: 0.2." in " ".join(found.notes)


def test_a_sweep_states_its_trend(protocol):
    found = outcome(Table1(), protocol, lambda arm, _: 1 / parse_operator(arm.spec).gamma_l)
    assert "The rank correlation of FID with γl is -0.99, over 27 runs." in found.notes


def test_unscaled_noise_is_eq_12_as_written(protocol):
    for arm, gamma in zip(Table1(unscaled=True).arms(protocol), paper.GAMMAS, strict=True):
        w = parse_operator(arm.spec).weights(32, 32)
        assert (w[0, 1], w[16, 16]) == pytest.approx((gamma, 1 - gamma), rel=1e-5)


def test_figure_3_keeps_its_two_references_apart(protocol):
    row = records(outcome(Figure3(), protocol, lambda _, prefix: 3 if prefix else 50).sheets)[0]
    assert (row["fid_to_corrupted"], row["fid_to_clean"]) == pytest.approx((3, 50))


def test_table_2_measures_the_excess_and_reports_a_control_that_wins(protocol):
    def fid_of(arm, prefix):
        return (
            10
            if not arm.group
            else {"control_": 12, "unrefilled_": 40}.get(prefix, 20 if arm.band.omit else 50)
        )

    found = outcome(Table2(), protocol, fid_of)
    rows = records(found.sheets)
    assert [row["band"] for row in rows[::7]] == ["[0.1, 0.2)", "[0.8, 0.9)"]
    removed = [rows[0][f"{method}_excess_removed_percent"] for method in ("omit", "omit_refill", "control")]
    assert removed == pytest.approx([25, 75, 95])
    changes = [row["paper_s_change_percent"] for row in rows]
    assert (round(max(changes)), round(min(changes))) == (-14, -27)
    assert "below that of omit + refill in 8 of 8 bands" in found.notes[-1]


def test_no_share_is_given_of_an_excess_that_is_only_noise(protocol):
    found = outcome(Table2(["0.5:0.6"]), protocol, lambda arm, _: 10.05 if arm.group else 10)
    assert records(found.sheets)[0]["control_excess_removed_percent"] is None


@pytest.mark.parametrize("experiment", [Figure2(), Table1(), Table2(["0.5:0.6"])], ids=lambda kind: kind.name)
def test_each_experiment_writes_a_captioned_figure_for_a_journal(protocol, tmp_path, experiment):
    found = replace(outcome(experiment, protocol, lambda *_: 110.3), folder=tmp_path)
    found.write(experiment.name, [])
    page, (stem,) = (tmp_path / "report.html").read_text(), found.figures
    assert captions(page)[stem] == found.caption != ""
    assert tables(page) == [sheet.texts()[1:] for sheet in found.sheets if sheet.heading]
    assert_fits_a_journal(tmp_path / f"{stem}.pdf")


def test_a_sweeps_figure_marks_what_diverged(protocol):
    found = outcome(Table1(), protocol, lambda arm, _: None if arm.spec.endswith("0.9") else 10)
    crosses = [line for line in found.figures["table1"].axes[0].lines if line.get_marker() == "x"]
    assert [list(line.get_xdata()) for line in crosses] == [[0.9]]


def test_the_tests_are_scipys_and_holms():
    a, b = [1.0, 1.3, 0.9], [2.0, 1.1, 2.9, 2.2]
    sides = [Scores.of(a), Scores.of(b)]
    p = welch_p_value(*sides)
    assert p == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mnist-5k", "MNIST"),
        ("fashion-mnist", None),
        ("CIFAR_10", "CIFAR-10"),
        ("cifar100", None),
        ("scans", None),
    ],
)
def test_only_the_papers_own_sets_get_its_values(name, expected):
    assert paper.counterpart(name) == expected
