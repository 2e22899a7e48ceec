from collections import Counter

import pytest

from benchmarks.error_rate import Simulation, default_searches, first_false_wins, gain_of
from freqdiff.settings.presets import override


def test_seven_pressed_searches_share_one_error_rate():
    assert len(first_false_wins(100, 7)) <= 5


def test_with_an_error_rate_for_each_search_they_would_not(monkeypatch):
    monkeypatch.setattr(Simulation, "number_looks", lambda ledger, tests: None)
    assert len(first_false_wins(100, 7)) > 10


@pytest.mark.parametrize(("preset", "margin", "spread"), [("quick", 0.1, 0.05), ("standard", 0.03, 0.015)])
def test_a_gain_of_the_margin_is_seldom_denied_and_twice_that_is_found(preset, margin, spread):
    def verdicts(gain):
        return Counter(comparison.verdict for comparison in default_searches(100, preset, gain, spread))

    assert verdicts(0)["no_gain"] >= 85
    assert verdicts(margin)["no_gain"] <= 5
    assert verdicts(2 * margin)["better"] >= 90


def test_seeds_are_added_until_there_is_a_decision_or_the_cap():
    quiet, noisy, hopeless = (default_searches(20, "quick", 0, spread) for spread in (0.005, 0.06, 1))
    assert {comparison.seeds for comparison in quiet} == {4}
    assert {comparison.seeds for comparison in noisy} >= {6, 10}
    assert {comparison.seeds for comparison in noisy + hopeless if comparison.verdict == "undecided"} == {16}


def test_typed_seeds_are_exact_and_never_dropped():
    search = Simulation(0, "quick", gain_of(0), 0.3)
    first = search.ask(seeds=3)
    assert (first.seeds, first.verdict, search.ask(seeds=3)) == (3, "undecided", first)
    before = dict(search.runs)
    more = search.ask(seeds=5)
    assert more.errors == first.next_errors
    assert more.errors.false_win < first.errors.false_win
    assert (more.seeds, more.by_seed[:3]) == (5, first.by_seed)
    assert all(search.runs[name] is run for name, run in before.items())
    assert search.ask(seeds=3) == more
    assert search.ask().seeds == 16
    assert [look.stops for look in search.looks] == [[3], [5], [6, 10, 16]]


def test_a_decided_search_runs_nothing_more_until_its_margin_is_narrowed():
    search = Simulation(0, "quick", gain_of(0), 0.02)
    first, runs = search.ask(), len(search.runs)
    assert (first.verdict, search.ask(), len(search.runs)) == ("no_gain", first, runs)
    wide, search.settings = search.settings, override(search.settings, {"confirm.margin": 0.001})
    assert (search.ask().seeds, len(search.looks)) == (16, 1)
    search.settings = wide
    assert search.ask().seeds == 16


def test_an_interrupted_confirmation_ends_as_an_unbroken_one():
    whole, broken = (Simulation(3, "quick", gain_of(0.05), 0.1) for _ in range(2))
    expected, execute = whole.ask(), broken.execute
    assert expected.seeds > 4

    def one_run_and_stop(runs):
        for run in runs:
            execute([run])
            raise KeyboardInterrupt

    broken.execute = one_run_and_stop
    for _ in whole.runs:
        with pytest.raises(KeyboardInterrupt):
            broken.ask()
    assert (broken.ask(), broken.runs) == (expected, whole.runs)


def test_both_sides_share_each_seed_and_no_trial_or_other_search_has_it():
    searches = [Simulation(seed, "quick", gain_of(0), 0.05) for seed in (0, 1)]
    for search in searches:
        search.ask(trials=5, seeds=3)
    uses = Counter(run.seed for search in searches for run in search.runs.values())
    assert sorted(uses.values()) == [2] * 6 + [5] * 2
