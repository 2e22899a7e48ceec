"""A home of two finished searches, of which the first holds `best`, and what can happen to its files."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mlflow import MlflowClient

import freqdiff
from freqdiff import FreqdiffError
from freqdiff.tracking.export import export_search
from freqdiff.tracking.mirror import PARENT_TAG
from freqdiff.tracking.store import Store
from freqdiff.tracking.ui import links
from tests.stand_ins import without_ray
from tests.tracking.chosen_scores import TINY, ChosenScores

RUNS_A_SEARCH = 1 + 2 + 2 * 2
KINDS_OF_FILE = [
    "home/mlflow.db",
    "home/artifacts/**/operator.json",
    "home/artifacts/**/*",
    "home/searches/*/*",
    "home/searches/second/runs/*",
    "home/searches/second/report/*",
    "home/searches/*/samples/*",
    "cache/images/*",
    "cache/metrics/*",
    "cache/spectra/*",
]


def search(name, home):
    family = {"first": "power_law", "second": "band_pass"}[name]
    return freqdiff.search(
        "mnist-5k", family, trials=2, name=name, home=home, settings=TINY | {"confirm.seeds": 2}
    )


@dataclass
class Finished:
    root: Path
    result: dict = field(repr=False)
    best: freqdiff.Operator = field(repr=False)

    @property
    def home(self):
        return self.root / "work/home"

    def reset(self):
        shutil.rmtree(self.root / "work", ignore_errors=True)
        shutil.copytree(self.root / "pristine", self.root / "work")

    def assert_whole(self, home, searches):
        """The registry and these searches' runs are all there, with their files."""
        client, name = Store.of(home).connect(), self.result["model_uri"][8:-5]
        runs = client.search_runs(["1"], "tags.`freqdiff.search` != ''")
        parents = {run.info.run_id: run.info.run_name for run in runs if PARENT_TAG not in run.data.tags}
        children = [parents[run.data.tags[PARENT_TAG]] for run in runs if PARENT_TAG in run.data.tags]
        assert [children.count(search) for search in searches] == [RUNS_A_SEARCH - 1] * len(searches)
        ours = {run_id for run_id, title in parents.items() if title in searches}
        assert all(
            client.list_artifacts(r.info.run_id)
            for r in runs
            if {r.info.run_id, r.data.tags.get(PARENT_TAG)} & ours
        )
        model = client.get_registered_model(name)
        assert {alias: int(number) for alias, number in model.aliases.items()} == {"best": 2, "candidate": 3}
        assert len(json.loads(model.tags["freqdiff.tests"])) == 2
        for run_id, path in re.findall(r"run_uuid=(\w+)&path=(.*?)\)", model.description):
            assert Path(client.get_run(run_id).info.artifact_uri.removeprefix("file://"), path).exists()
        assert freqdiff.load_operator(f"models:/{name}/2", home=home) == self.best


@pytest.fixture(scope="module")
def built(tmp_path_factory, inception_weights, empty_database):
    root = tmp_path_factory.mktemp("finished")
    (home := root / "work/home").mkdir(parents=True)
    shutil.copy(empty_database, home)
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch, ChosenScores())
        patch.setenv("FREQDIFF_CACHE", str(root / "work/cache"))
        best, second = search("first", home).candidate, search("second", home)
        assert (second.verdict, second.best) == ("worse", best)
        shutil.copytree(root / "work", root / "pristine")
        yield Finished(root, second.as_json(), best)


@pytest.fixture
def finished(built):
    built.reset()
    return built


def damage_and_run_again(finished, path, share):
    """`share` of the file stays, or with None it is deleted."""
    if share is None:
        path.unlink()
    else:
        os.truncate(path, int(share * path.stat().st_size))
    try:
        assert freqdiff.load_operator(finished.result["model_uri"], home=finished.home) == finished.best
        result = search("second", finished.home)
    except FreqdiffError as error:
        assert str(path) in str(error)
        return
    assert result.as_json() == finished.result
    files = result.operator_file, result.model_uri
    assert [freqdiff.load_operator(file, home=finished.home) for file in files] == [finished.best] * 2
    assert result.report.read_text().endswith("</html>\n")


@pytest.mark.parametrize("pattern", KINDS_OF_FILE)
@settings(max_examples=3, phases=[Phase.generate])
@given(data=st.data(), share=st.none() | st.floats(0, 1, exclude_max=True))
def test_any_one_file_may_be_lost_or_cut_short(built, pattern, data, share):
    built.reset()
    # Run ids are random, so files are ordered by their names alone.
    files = sorted((p for p in (built.root / "work").glob(pattern) if p.is_file()), key=lambda p: p.name)
    damage_and_run_again(built, files[data.draw(st.integers(0, 999)) % len(files)], share)


def delete_row(home, collect):
    client = Store.of(home).connect()
    for parent in client.search_runs(["1"], "tags.`freqdiff.run` = 'parent'"):
        client.delete_run(parent.info.run_id)
        if collect:  # as `mlflow gc` does
            shutil.rmtree(home / "artifacts" / parent.info.run_id)
            client._tracking_client.store._hard_delete_run(parent.info.run_id)


LOSSES = {
    "artifacts": lambda home: shutil.rmtree(home / "artifacts"),
    "database": lambda home: (home / "mlflow.db").unlink(),
    "rows deleted": lambda home: delete_row(home, collect=False),
    "rows collected": lambda home: delete_row(home, collect=True),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_record_repairs_itself_from_the_ledgers(finished, loss, tmp_path):
    LOSSES[loss](finished.home)
    assert freqdiff.load_operator(finished.result["model_uri"], home=finished.home) == finished.best
    export_search(Store.of(finished.home), "second", tmp_path / "export")
    finished.assert_whole(tmp_path / "export", ["second"])
    assert search("second", finished.home).as_json() == finished.result
    if loss.startswith("rows"):
        search("first", finished.home)
    finished.assert_whole(finished.home, ["second"] if loss == "artifacts" else ["first", "second"])


def test_an_export_alone_remembers_a_holder_from_another_search(finished, tmp_path):
    export_search(Store.of(finished.home), "second", tmp_path / "export")
    (tmp_path / "export/mlflow.db").unlink()
    assert search("second", tmp_path / "export").best == finished.best


def test_a_read_only_home_that_was_moved_loads_and_exports(finished, tmp_path):
    # In a user namespace of its own, even root has only the rights that a file's mode gives its owner.
    if subprocess.run(["unshare", "--user", "true"]).returncode:
        pytest.skip("needs permission to make a user namespace")
    moved = Path(shutil.move(finished.home, tmp_path / "moved"))
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    script = (
        "import sys, freqdiff, freqdiff.cli; print(freqdiff.load_operator(sys.argv[1], home='moved')); "
        "freqdiff.cli.main('export --home moved --out export --local'.split())"
    )
    command = ["unshare", "--user", sys.executable, "-c", script, finished.result["model_uri"]]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith(f"{finished.best}\n")
    subprocess.run(["chmod", "-R", "u+w", moved], check=True)
    finished.assert_whole(tmp_path / "export", ["second"])


def test_a_home_may_have_any_characters_in_its_path(built, tmp_path):
    home = tmp_path / "what? 100%20 #1" / "home"
    result = search("first", home)
    assert freqdiff.load_operator(result.model_uri, result.tracking_uri) == result.candidate
    stock = MlflowClient(result.tracking_uri)
    assert all(stock.list_artifacts(run.info.run_id) for run in stock.search_runs(["1"]))
    export_search(Store.of(home), None, home.with_name("export"))
    assert freqdiff.load_operator(result.model_uri, home=home.with_name("export")) == result.candidate
    assert list(tmp_path.iterdir()) == [home.parent]


@pytest.mark.parametrize("status", [401, 403])
def test_a_server_that_refuses_us_is_not_called_down(finished, status, monkeypatch, capsys):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        advice = f"refused us ({status}): set MLFLOW_TRACKING_USERNAME"
        assert search("second", finished.home).best is None
        assert advice in capsys.readouterr().err.partition("The MLflow record is behind")[2]
        for use in (
            lambda: freqdiff.load_operator(finished.result["model_uri"]),
            lambda: links(Store.of(), ""),
        ):
            with pytest.raises(FreqdiffError, match=re.escape(advice)):
                use()
        server.shutdown()
