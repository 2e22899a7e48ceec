"""Whole searches against real MLflow, with scores that the test chooses."""

import json
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

import freqdiff
from freqdiff import InputError, White, cli
from freqdiff.runtime.pool import Pool
from freqdiff.tracking.export import export_search
from freqdiff.tracking.publish import Registration
from freqdiff.tracking.recorder import Recorder
from freqdiff.tracking.registry import BestIsWhite
from freqdiff.tracking.store import Store
from freqdiff.tracking.ui import free_port
from tests.servers import mlflow_server, wait_until
from tests.tracking.chosen_scores import FID, TINY

pytestmark = pytest.mark.usefixtures("trained")


def test_best_moves_only_by_beating_the_holder(search, home, trained):
    def holders(result):
        uris = result.model_uri, result.model_uri.replace("@best", "@candidate")
        return [freqdiff.load_operator(uri, result.tracking_uri) for uri in uris]

    loser = search("band_pass")
    assert (loser.verdict, loser.best, loser.operator) == ("worse", White(), White())
    files = [freqdiff.load_operator(loser.as_json()[key]) for key in ("operator_file", "candidate_file")]
    assert files == [White(), loser.candidate]
    with pytest.warns(BestIsWhite, match="still white noise"):
        assert holders(loser) == [White(), loser.candidate]

    first = search("power_law")
    assert (first.verdict, holders(first)) == ("better", [first.operator] * 2)

    second = search("exp_decay")
    assert [comparison.verdict for comparison in second.duels] == ["better", "worse"]
    assert holders(second) == [second.operator, second.candidate]
    assert second.operator == first.candidate
    assert f"Train with {first.candidate}: it was confirmed earlier" in second.report.read_text()
    assert len({run.seed for run in trained if run.role == "confirm" and run.operator == first.operator}) == 8

    third = search("two_band")
    assert (third.best, holders(third)) == (third.operator, [third.operator] * 2)

    count = len(trained)
    assert search("power_law").best == third.operator
    assert (len(trained), holders(third)) == (count, [third.operator] * 2)

    client = Store.of(home).connect()
    (model,) = client.search_registered_models()
    assert model.name.startswith("mnist-5k-32px-ddpm-12steps-")
    versions = sorted(client.search_model_versions(), key=lambda version: int(version.version))
    assert [v.tags["verdict"] for v in versions] == ["baseline", "worse", "better", "lost_to_best", "better"]
    assert float(versions[-1].tags["test_fid"]) == pytest.approx(10, rel=0.01)
    assert json.loads(versions[-1].tags["protocol"])["train"]["steps"] == 12
    with pytest.raises(InputError, match="did you mean"):
        freqdiff.load_operator(f"models:/{model.name[:-1]}@best", home=home)


def test_extending_runs_only_what_is_new_and_records_it_once(search, home, trained):
    search("power_law", confirm__seeds=0)
    assert [run.role for run in trained] == ["trial"] * 3
    search("power_law", search__trials=4, confirm__seeds=2)
    result = search("power_law", search__trials=4, confirm__seeds=3)
    assert len({run.name for run in trained}) == len(trained) == 4 + 2 * 3
    assert result.duels[0].errors.false_win < 0.025
    assert search("power_law", confirm__seeds=0).duels == result.duels  # asking for less drops nothing

    runs = Store.of(home).connect().search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * (1 + len(trained))
    assert pq.read_table(result.report.parent / "trials.parquet")["number"].to_pylist() == [0, 1, 2, 3]


def test_the_searches_of_a_registered_model_share_its_error_rate(search, monkeypatch):
    monkeypatch.setitem(FID, "radial", 20)
    results = [search("radial"), search("band_pass"), search("radial", seed=1), search("radial")]
    assert [result.duels[0].errors.false_win for result in results] == pytest.approx(
        [0.025, 0.025 / 2, 0.025 / 6, 0.025]
    )
    assert (results[0].verdict, results[0].operator) == ("no_gain", White())
    assert "Train with white noise" in results[0].report.read_text()
    assert search("radial", train__steps=13).duels[0].errors.false_win == 0.025


def test_a_verdict_reached_while_the_registry_was_away_is_judged_again(search, monkeypatch):
    search("band_pass")
    with monkeypatch.context() as away:
        away.setattr(Recorder, "when_caught_up", lambda recorder, action: None)
        unregistered = search("power_law")
    assert (unregistered.best, unregistered.operator) == (None, unregistered.candidate)
    search("band_pass", seed=1)
    monkeypatch.setattr(
        Registration, "number", lambda registration, look: setattr(registration, "look", look)
    )
    again = search("power_law")  # the registry comes back only once the seeds have been judged
    assert (again.duels[0].errors.false_win, again.best) == (pytest.approx(0.025 / 6), again.candidate)


def test_the_verdict_says_what_limits_it(search, monkeypatch, tmp_path):
    assert not any("too little" in note for note in search("power_law").notes)
    monkeypatch.setitem(FID, "white", 2e4)
    monkeypatch.setitem(FID, "power_law", 1e4)
    space = tmp_path / "space.yaml"
    space.write_text("family: power_law\nparameters: {alpha: {low: -2, high: -1}}")
    result = freqdiff.search("mnist-5k", space=space, trials=2, home=tmp_path, settings=TINY)
    edge, learnt = result.as_json()["notes"]
    assert "set its high above -1" in edge
    assert "Train longer before you rely on this." in result.report.read_text()
    assert "learnt too little" in learnt
    assert "learnt too little" in result.report.read_text()


def test_controls_are_tuned_and_met_only_after_a_win(search, trained):
    assert len(search("band_pass", confirm__control_trials=2).duels) == 1
    assert "control" not in {run.role for run in trained}
    result = search("power_law", confirm__control_trials=2)
    assert [(comparison.rival_title, comparison.verdict) for comparison in result.duels] == [
        ("white noise", "better"),
        ("tuned dc_gain", "better"),
        ("tuned gain", "better"),
    ]


def test_auto_names_one_winner_and_kid_can_be_the_objective(search):
    result = search("auto", search__trials=6, eval__objective="kid")
    assert (result.candidate.family, result.verdict, result.duels[0].metric) == ("two_band", "better", "kid")


def test_changed_settings_or_images_never_mix_into_an_old_search(search, digits, tmp_path):
    path = tmp_path / "<b>mine & [yours].npy"
    np.save(path, digits.train[:300])
    first = search("power_law", path, "mine")
    assert "<b>" not in Path(first.report).read_text()
    with pytest.raises(InputError, match=r"train.steps was 12, and is now 13: choose another --name"):
        search("power_law", path, "mine", train__steps=13)
    np.save(path, digits.train[1:301])
    with pytest.raises(InputError, match="its images have changed"):
        search("power_law", path, "mine")
    assert search("power_law", path).model_uri != first.model_uri


def test_compare_shares_the_error_rate_and_leaves_the_registry_alone(home, trained):
    operators = ["power_law:alpha=-1", "white", freqdiff.BandPass(0, 0.5, floor=0.05)]
    result = freqdiff.compare("mnist-5k", operators, seeds=3, home=home, settings=TINY)
    assert [
        (comparison.verdict, comparison.rival.operator, comparison.errors.false_win)
        for comparison in result.duels
    ] == [
        ("worse", "white", 0.0125),
        ("better", "white", 0.0125),
    ]
    assert {run.split for run in trained} == {"test"}
    assert not hasattr(result, "operator")  # which would have to call one of several the winner
    assert not Store.of(home).connect().search_registered_models()


def test_a_deleted_record_is_rebuilt_from_the_ledger(search, home, trained, empty_database, tmp_path):
    first, count = search("power_law"), len(trained)
    moved = tmp_path / "moved"
    shutil.copytree(home / "searches", moved / "searches")
    shutil.copy(empty_database, moved)
    again = freqdiff.search("mnist-5k", "power_law", home=moved, settings=TINY)
    assert (len(trained), again.best, again.trials) == (count, first.operator, first.trials)


def test_an_export_can_be_moved_and_repeated(search, home, trained, tmp_path_factory, monkeypatch):
    holder, result = search("two_band"), search("power_law", search__trials=4)
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert export_search(Store.of(home), None, elsewhere / "first") == result.name
    moved = (elsewhere / "first").rename(elsewhere / "moved here")
    shutil.rmtree(home)
    monkeypatch.chdir(moved)

    assert freqdiff.load_operator("operator.json") == holder.candidate
    assert len(Path("seeds.csv").read_text().splitlines()) == 1 + 3 * 4
    assert r"power\_law" in Path("table.tex").read_text()
    assert Path("overview.pdf").read_bytes().startswith(b"%PDF")
    assert "torch" in json.loads(Path("versions.json").read_text())

    stock = MlflowClient("sqlite:///mlflow.db")
    runs = stock.search_runs(["1"])
    assert len(runs) == 2 + 4 + 3 * 4
    assert all(stock.list_artifacts(run.info.run_id) for run in runs)
    monkeypatch.chdir(elsewhere)
    assert freqdiff.load_operator(result.model_uri, home=moved) == holder.operator

    monkeypatch.chdir(moved)
    command, count = shlex.split(Path("repeat.sh").read_text().partition("&& freqdiff")[2])[:-1], len(trained)
    assert cli.run([*command, "--home", ".", "--set", "run.device=cpu"]) == 0
    assert len(trained) == count  # the very same search, so nothing is left to run


def test_a_database_cut_short_in_the_making_is_not_left_behind(tmp_path, monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", killed)
    with pytest.raises(KeyboardInterrupt):
        Store.of(tmp_path).connect()
    assert not list(tmp_path.iterdir())


def test_a_win_that_more_seeds_overturn_gives_best_back(search, monkeypatch):
    earlier = search("exp_decay")
    winner = search("power_law")
    assert winner.best == winner.operator
    monkeypatch.setitem(FID, "power_law", 60)
    overturned = search("power_law", confirm__seeds=24)
    assert (overturned.verdict, overturned.best) == ("worse", earlier.operator)


def test_the_record_catches_up_when_the_server_comes_during_the_search(search, home, monkeypatch, capsys):
    port, stand_in = free_port(0), Pool.run
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with ExitStack() as servers:

        def run_and_then_start_the_server(*arguments):
            stand_in(*arguments)
            wait_until(lambda: "MLflow is not taking the record" in capsys.readouterr().err)
            servers.enter_context(mlflow_server(home, port))

        monkeypatch.setattr(Pool, "run", run_and_then_start_the_server)
        assert search("power_law", confirm__seeds=0).best == White()
        assert [run.info.status for run in Store.of().connect().search_runs(["1"])] == ["FINISHED"] * 4
