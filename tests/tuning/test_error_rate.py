from benchmarks.error_rate import Simulation, all_equal, as_advised, once, rate, ten_per_cent, until_it_wins


def test_looking_again_and_again_buys_no_win():
    assert rate(until_it_wins, 300, "quick", all_equal, 0.05) <= 0.05


def test_without_spending_it_would(monkeypatch):
    monkeypatch.setattr("freqdiff.tuning.confirmation.error_at_look", lambda look: 0.025)
    assert rate(until_it_wins, 150, "quick", all_equal, 0.05) > 0.08


def test_a_true_gain_is_found():
    assert rate(once, 40, "standard", ten_per_cent, 0.02) > 0.9
    assert rate(as_advised, 40, "quick", ten_per_cent, 0.05) > 0.6


def test_the_same_question_is_not_a_new_look_and_seeds_are_never_dropped():
    search = Simulation(0, "quick", all_equal, 0.05)
    first = search.ask()
    assert search.ask() == first
    before = dict(search.runs)
    more = search.ask(seeds=5)
    assert more.error < first.error
    assert more.challenger.scores[:3] == first.challenger.scores
    assert all(search.runs[name] is run for name, run in before.items())
    assert search.ask(seeds=3) == more


def test_no_two_runs_share_a_seed():
    searches = [Simulation(seed, "quick", all_equal, 0.05) for seed in (0, 1)]
    for search in searches:
        search.ask()
    seeds = [run.seed for search in searches for run in search.runs.values()]
    assert len(set(seeds)) == len(seeds) == 2 * (8 + 6)
