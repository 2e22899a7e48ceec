"""Whole searches that go on in another home, as they do after `ray down`."""

import json
import shutil
import urllib.request

import pytest

import freqdiff
from freqdiff.runtime.pool import Pool
from freqdiff.tracking import ui
from freqdiff.tracking.copies import ledgers_in, merge
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.store import Store
from tests.report.reading import tables
from tests.support import as_json
from tests.tracking.chosen_scores import TINY
from tests.tracking.ledgers import add_trials, new_ledger


@pytest.fixture
def machine(tmp_path, empty_database):
    def machine(name):
        (tmp_path / name).mkdir()
        shutil.copy(empty_database, tmp_path / name)
        return tmp_path / name

    return machine


def search(family, home, **options):
    settings = TINY | {"confirm.seeds": 2}
    return freqdiff.search("mnist-5k", family, trials=2, name=family, home=home, settings=settings, **options)


def interrupted(family, home, trained, after, **options):
    """Press Ctrl-C when `after` more runs have finished."""
    run, last = Pool.run, len(trained) + after

    def until_interrupted(runs):
        for planned in runs:
            if len(trained) == last:
                raise KeyboardInterrupt
            yield planned

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Pool, "run", lambda pool, task, runs, *rest: run(pool, task, until_interrupted(runs), *rest)
        )
        search(family, home, **options)


def copy(source, target):
    for folder in ledgers_in(source):
        merge(folder, target / "searches" / folder.name, wins_ties=True)


def count_of_tests(home):
    [model] = Store.of(home).connect().search_registered_models()
    return len(json.loads(model.tags["freqdiff.tests"]))


def test_storage_carries_the_runs_the_best_and_the_tests_to_a_new_cluster(machine, trained, tmp_path):
    storage = str(tmp_path / "storage")
    winner = search("power_law", first := machine("first"), storage=storage)
    interrupted("band_pass", first, trained, after=3, storage=storage)
    shutil.rmtree(first)

    # The interrupted search has spent its share of the error rate, although it has no verdict.
    assert search("radial", second := machine("second"), storage=storage).best == winner.candidate
    assert count_of_tests(second) == 3
    trained.clear()
    assert search("band_pass", second, storage=storage).best == winner.candidate
    assert ([run.role for run in trained], count_of_tests(second)) == (["confirm"] * 3, 3)

    flags = ["--dataset", "mnist-5k", "--home", tmp_path / "third", "--storage", storage, "--dry-run"]
    plan = as_json("compare", "--operator", winner.model_uri, *flags)["plan"]
    assert str(winner.candidate) in plan["compare"]


def test_a_copy_follows_best_and_a_stale_machine_does_not_take_it_back(machine, trained, tmp_path):
    head, laptop = machine("head"), machine("laptop")
    first = search("exp_decay", head)
    copy(head, laptop)
    second = search("power_law", head)
    # The laptop has missed the second search, and backs its registry up later than the head did.
    assert search("exp_decay", laptop).best == first.candidate
    copy(laptop, head)
    copy(head, laptop)
    for home in laptop, head:
        assert freqdiff.load_operator(first.model_uri, home=home) == second.candidate
    as_json("export", "--home", laptop, "--name", "exp_decay", "--out", tmp_path / "export")
    assert freqdiff.load_operator(first.model_uri, home=tmp_path / "export") == second.candidate
    assert (search("exp_decay", laptop).best, count_of_tests(laptop)) == (second.candidate, 2)


def test_an_unfinished_search_exports_and_goes_on_from_the_export(machine, trained, tmp_path):
    interrupted("power_law", home := machine("head"), trained, after=3)
    out = tmp_path / "export"
    assert not as_json("export", "--home", home, "--out", out)["finished"]
    assert "no verdict yet" in (page := (out / "report.html").read_text())
    assert ["1", "power_law"] in [[row[0], row[1].partition(":")[0]] for row in tables(page)[0]]
    runs = Store.of(out).connect().search_runs(["1"])
    assert sorted(run.info.status for run in runs) == ["FINISHED"] * 3 + ["KILLED"]
    assert (search("power_law", out).verdict, len(trained)) == ("better", 6)

    assert as_json("export", "--home", out, "--out", tmp_path / "finished")["finished"]
    add_trials(Ledger.read(out / "searches/power_law"), 1, finish=False)
    assert not as_json("export", "--home", out, "--out", tmp_path / "extended")["finished"]


def test_a_model_under_storage_is_not_trained_again(workplace, tmp_path):
    flags = [
        "--dataset",
        "mnist-5k",
        "--operator",
        "white",
        "--settings",
        "tiny.yaml",
        "--storage",
        tmp_path / "s",
    ]
    first = as_json("train", *flags, "--out", "first")
    shutil.rmtree("freqdiff-runs/searches")
    assert as_json("train", *flags, "--out", "second") == first
    assert len(list(tmp_path.glob("freqdiff-runs/searches/*/runs/*"))) == 1
    assert freqdiff.sample("second", 1).equal(freqdiff.sample("first", 1))


def test_the_ui_serves_an_empty_home_and_shows_what_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr(ui, "SECONDS_BETWEEN_LOOKS", 0)
    with ui.serving(Store.of(home := tmp_path / "laptop"), 0) as server:
        links = ui.new_links(server)
        assert list(next(links)) == ["Experiments", "Best operators"]
        add_trials(new_ledger(tmp_path / "head"), 2)
        copy(tmp_path / "head", home)
        assert list(next(links)) == ["mine", "Runs on digits"]
        query = json.dumps({"experiment_ids": ["1"]}).encode()
        address = f"{server.address}/api/2.0/mlflow/runs/search"
        with urllib.request.urlopen(
            urllib.request.Request(address, query, {"Content-Type": "application/json"})
        ) as answer:
            assert len(json.load(answer)["runs"]) == 3
