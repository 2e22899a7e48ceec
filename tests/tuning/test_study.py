import math
from collections import Counter
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pytest

from freqdiff import FreqdiffError, PowerLaw
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.serialization import BuiltinFamily
from freqdiff.report.result import Edge
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.records import Report
from freqdiff.tuning import proposals
from freqdiff.tuning.proposals import MOST_RUNS_MODELLED, observations, surrogate_means
from freqdiff.tuning.space import Choice, Range, Space, find_spaces
from freqdiff.tuning.study import Study
from tests.support import tiny_settings


@pytest.fixture
def explored(tmp_path):
    def explored(spaces, fid_of, trials, metric="fid", bad="diverged", **changes):
        with Ledger.open(tmp_path, {}) as ledger:
            study = Study(ledger, spaces, tiny_settings(search__trials=trials, **changes), metric)
            for run in islice(chain(study.runs(), study.control_runs()), 100):
                fid = fid_of(run.operator.parameters | {"family": run.operator.family})
                state = "complete" if fid else bad
                ledger.put(Report(replace(run, state=state, curves={metric: [(1, fid)]} if fid else {})))
        return study

    return explored


def bowl(p):
    return math.exp((p.get("alpha", 0) + 0.6) ** 2 + math.log(p["dc_gain"] / 2) ** 2)


def test_white_is_first_and_optuna_closes_in(explored):
    study = explored(find_spaces("power_law", None), bowl, 12)
    trials = study.ledger.of_role("trial")
    assert [run.spec for run in trials].index("white") == 0
    assert next(run for run in trials if run.spec == study.sides()[0]).fid < 1.02


@pytest.mark.parametrize("bad", ["diverged", "failed"])
def test_the_search_leaves_a_region_that_diverges_or_fails(explored, bad):
    study = explored(
        find_spaces("power_law", None), lambda p: p.get("alpha", 0) > -0.4 and bowl(p), 14, bad=bad
    )
    states = [run.state for run in study.ledger.of_role("trial")]
    assert bad in states[:5]
    assert states[5:].count("complete") >= 6
    modelled = observations(study.ledger.of_role("trial"), "fid")
    assert [run.state for run, _ in modelled[-states.count(bad) :]] == [bad] * states.count(bad)


def test_with_many_slots_most_proposals_still_follow_results(tmp_path, monkeypatch):
    asked, ask = [], proposals._ask_optuna
    monkeypatch.setattr(proposals, "_ask_optuna", lambda *given: asked.append(given) or ask(*given))
    with Ledger.open(tmp_path, {}) as ledger:
        study, running = Study(ledger, find_spaces("power_law", None), tiny_settings(search__trials=24)), []
        at_once = min(study.phase().at_once, 32)  # eight GPUs
        for run in study.runs():
            ledger.put(Report(run))
            running.append(run)
            if len(running) == at_once:
                ended = running.pop(0)
                fid = bowl({"dc_gain": 1} | ended.operator.parameters)
                ledger.put(Report(replace(ended, state="complete", curves={"fid": [(1, fid)]})))
    assert len(asked) >= 12


@pytest.mark.parametrize("name", ["trial-001", "trial-004", "control-000"])
def test_a_run_whose_file_is_deleted_comes_back_as_it_was(explored, tmp_path, name):
    def runs():
        study = explored(find_spaces("power_law", None), bowl, 5, confirm__control_trials=1)
        return {run.name: (run.spec, run.seed) for run in study.ledger.runs.values()}

    before = runs()
    (tmp_path / "runs" / f"{name}.json").unlink()
    assert runs() == before


def test_auto_tries_every_family_and_favours_the_best(explored):
    study = explored(find_spaces("auto", None), lambda p: 10 if p["family"] == "exp_decay" else 20, 22)
    counts = Counter(run.group for run in study.ledger.of_role("trial"))
    assert set(counts) == {"baseline", *FAMILIES} - {"white"}
    assert counts.most_common(1)[0][0] == "exp_decay"
    assert study.sides()[0].startswith("exp_decay")


def test_controls_tune_one_knob_each(explored):
    study = explored(find_spaces("power_law", None), bowl, 3, confirm__control_trials=3)
    choices = study.tuned_controls()
    assert (study.remaining_controls(), len(study.ledger.of_role("control"))) == (0, 6)
    assert choices["tuned gain"].startswith("white:gain=")
    assert choices["tuned dc_gain"].startswith("white:dc_gain=")


def test_choices_repeat_on_new_seeds_once_all_are_tried(explored):
    space = Space("power_law", BuiltinFamily("power_law"), {"alpha": Choice(choices=[-1, -0.5])}, {}, {})
    study = explored([space], bowl, 7)
    assert len({(run.spec, run.seed) for run in study.ledger.of_role("trial")}) == 7
    assert study.sides()[0] == "power_law:alpha=-0.5"


def test_nothing_to_confirm_is_an_error(explored):
    with pytest.raises(FreqdiffError, match=r"3 diverged.*Lower train.lr"):
        explored(find_spaces("power_law", None), lambda p: None, 3).sides()[0]


def test_the_surrogate_picks_better_than_the_lowest_score():
    rng, regrets = np.random.default_rng(0), []
    for _ in range(200):
        points = rng.random((24, 2))
        truth = 0.4 * ((points - 0.3) ** 2).sum(1)
        seen = truth + rng.normal(0, 0.06, 24)
        regrets.append([truth[surrogate_means(points, seen).argmin()], truth[seen.argmin()]] - truth.min())
    surrogate, lowest = np.mean(regrets, 0)
    assert surrogate < 0.8 * lowest


def test_a_long_search_models_a_bounded_number_of_trials(explored):
    run = explored(find_spaces("power_law", None), bowl, 2).ledger.runs["trial-001"]
    runs = [replace(run, number=n, alias=str(n), curves={"fid": [(1, 1 + n)]}) for n in range(500)]
    numbers = [run.number for run, _ in observations(runs, "fid")]
    assert (len(numbers), numbers[0], numbers[-1]) == (MOST_RUNS_MODELLED, 0, 499)


def test_white_under_another_name_is_no_candidate(explored):
    space = Space("power_law", BuiltinFamily("power_law"), {"alpha": Choice(choices=[0, 0.5])}, {}, {})
    study = explored([space], lambda p: 10 + p.get("alpha", 0), 4)
    assert "power_law:alpha=0" in [run.spec for run in study.ledger.runs.values()]
    assert study.sides()[0] == "power_law:alpha=0.5"


def test_an_optimum_in_a_corner_is_not_tried_twice(explored):
    study = explored(find_spaces("power_law", None), lambda p: math.exp(p.get("alpha", 0)) * p["dc_gain"], 16)
    assert len({run.spec for run in study.ledger.of_role("trial")}) == 16
    candidate = study.ledger.operators()[study.sides()[0]]
    assert study.spaces[0].edges(candidate, study.settings) == [
        Edge("alpha", "low", -1),
        Edge("dc_gain", "low", 1),
    ]


def test_only_a_bound_that_can_be_widened_is_an_edge():
    space = Space(
        "power_law", BuiltinFamily("power_law"), {"floor": Range(low=0, high=0.5)}, {"alpha": -1}, {}
    )
    edges = [space.edges(PowerLaw(-1, floor=floor), tiny_settings()) for floor in (0, 0.25, 0.49)]
    assert edges == [[], [], [Edge("floor", "high", 0.5)]]


@pytest.mark.parametrize("wild", [100, -100])
@pytest.mark.parametrize("trial", [2, 6])
def test_one_wild_score_does_not_spoil_the_choice(explored, wild, trial):
    factors = iter([wild if number == trial else 1 for number in range(12)])
    study = explored(find_spaces("power_law", None), lambda p: bowl(p) * next(factors), 12, "score")
    assert bowl(study.ledger.operators()[study.sides()[0]].parameters) < 1.05
