"""Estimates and budgets of real searches, on a clock that only the stand-in trials move."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import freqdiff
from freqdiff import InputError, White
from freqdiff.training.records import derive_seed
from tests.stand_ins import PACE, scored, without_ray
from tests.support import TINY

RUN_SECONDS = 600
SETTINGS = TINY | {"confirm": {}, "train": {"steps": RUN_SECONDS // PACE.step}, "search": {"trials": 8}}


class Timed:
    """Trials whose scores never decide, unless a family is given a `fid` of its own."""

    def __init__(self):
        self.now, self.slowdown, self.fid = 0.0, 1, {}

    def trial(self, run):
        self.now += (seconds := RUN_SECONDS * self.slowdown)
        luck = np.random.default_rng(derive_seed(run.seed, run.spec)).lognormal(0, 0.5)
        fid = self.fid.get(run.operator.family, 20) if self.fid else 20 * luck
        yield scored(replace(run, seconds=seconds), fid)


@pytest.fixture
def clock(monkeypatch, inception_weights):
    timed = Timed()
    timed.runs = without_ray(monkeypatch, timed)
    for module in "job", "forecast":
        monkeypatch.setattr(f"freqdiff.commands.{module}.time", SimpleNamespace(monotonic=lambda: timed.now))
    return timed


@pytest.fixture
def search(home, clock):
    def search(family="power_law", settings=(), **options):
        return freqdiff.search("mnist-5k", family, home=home, settings=SETTINGS | dict(settings), **options)

    return search


def test_a_dry_run_expects_the_time_that_the_search_then_takes(search, clock, home):
    adaptive, fixed = search(dry_run=True), search(settings={"confirm.seeds": 3}, dry_run=True)
    assert not clock.runs and not (home / "searches").exists()
    assert np.array(adaptive.as_json()["estimated_range"]) / RUN_SECONDS == pytest.approx([16, 40], rel=0.01)
    assert adaptive.plan["time"].startswith("about 3.0 h (2.7 h to 6.7 h")
    search(settings={"confirm.seeds": 3})
    assert fixed.estimated_seconds == pytest.approx(clock.now, rel=0.01)
    assert search(settings={"confirm.seeds": 3}, dry_run=True).estimated_seconds < 60


@pytest.mark.parametrize(("budget", "slowdown"), [("2h", 1), ("190m", 1), ("4h", 1.5)])
def test_a_budget_is_kept_and_ends_in_a_verdict_even_if_trials_are_slower_than_the_probe(
    search, clock, budget, slowdown
):
    clock.slowdown = slowdown
    result = search(budget=budget)
    seconds = {"2h": 7200, "190m": 11_400, "4h": 14_400}[budget]
    assert 0.8 * seconds < clock.now <= seconds
    assert len(result.trials) >= 2 and result.duels[0].seeds >= 4


def test_a_budget_holds_over_restarts_and_a_larger_one_goes_on(search, clock, monkeypatch):
    trial = clock.trial

    def interrupted(run):
        if len(clock.runs) == 6:
            raise KeyboardInterrupt
        return trial(run)

    monkeypatch.setattr(clock, "trial", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search(budget="2h")
    first = search(budget="2h")
    assert clock.now <= 7200
    spent = clock.now
    assert json.dumps(search(budget="2h").as_json()) == json.dumps(first.as_json())
    assert clock.now == spent
    assert len(search(budget="6h").trials) == 8 > len(first.trials)
    assert clock.now <= 6 * 3600


def test_a_winner_with_no_time_for_the_incumbent_does_not_take_best(search, clock):
    clock.fid = {"exp_decay": 15, "power_law": 10}
    incumbent = search("exp_decay").best
    assert incumbent != White()
    controlled = {"confirm.control_trials": 2}
    hurried = search(budget="105m", settings=controlled)
    assert (hurried.verdict, hurried.best) == ("better", incumbent)
    assert "no time to test the candidate against the holder of best or the controls" in hurried.notes[-1]
    assert (unhurried := search(settings=controlled)).best == unhurried.candidate


def test_a_comparison_takes_the_seeds_that_fit(clock, home):
    result = freqdiff.compare("mnist-5k", ["power_law:alpha=-1"], home=home, settings=SETTINGS, budget="105m")
    assert (result.duels[0].seeds, clock.now) == (5, 6000)


def test_a_budget_that_cannot_give_a_verdict_is_refused_before_any_trial(search, clock):
    for dry_run in True, False:
        with pytest.raises(InputError, match="the fewest runs that give a verdict take about 100 min"):
            search(budget="1h", dry_run=dry_run)
    assert not clock.runs
