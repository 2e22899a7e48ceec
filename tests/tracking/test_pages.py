"""What MLflow's pages say as a home is moved, copied, edited and resumed."""

import math
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

import freqdiff
from freqdiff import FreqdiffError
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.tracking import rows
from freqdiff.tracking.copies import ledgers_in, merge
from freqdiff.tracking.export import export_search
from freqdiff.tracking.ledger import NOTE_TAG, Ledger
from freqdiff.tracking.mirror import Mirror
from freqdiff.tracking.repair import refresh
from freqdiff.tracking.store import Store
from freqdiff.training.records import Report, Run
from tests.stand_ins import scored, without_ray
from tests.support import ROOT
from tests.tracking import objectives
from tests.tracking.ledgers import add_trials, new_ledger


@pytest.fixture(scope="module")
def searched(tmp_path_factory, empty_database):
    shutil.copy(empty_database, home := tmp_path_factory.mktemp("searched"))
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch)
        return home, objectives.search(objectives.bowl, home, name="mine")


@pytest.fixture
def moved(searched, tmp_path):
    return Store.of(shutil.copytree(searched[0], tmp_path / "moved"))


def parents(store):
    client = store.connect()
    return client.search_runs(
        [e.experiment_id for e in client.search_experiments()], "tags.`freqdiff.run` = 'parent'"
    )


def pages(store):
    """The description of each experiment, search, registered model and version."""
    client = store.connect()
    found = [e.tags[NOTE_TAG] for e in client.search_experiments() if e.name != "Default"]
    found += [parent.data.tags[NOTE_TAG] for parent in parents(store)]
    return found + [
        entry.description for entry in [*client.search_registered_models(), *client.search_model_versions()]
    ]


def loading_lines(store):
    return [re.fullmatch("`(.*)`", page.splitlines()[1])[1] for page in pages(store)]


def pasted(text):
    exec(text, names := {})
    return names["op"]


def test_a_moved_home_names_its_new_place(moved):
    refresh(moved)
    assert [moved.uri in line for line in loading_lines(moved)] == [True] * 5


def test_an_export_names_itself(moved, tmp_path):
    export_search(moved, None, tmp_path / "export")
    export = Store.of(tmp_path / "export")
    assert [export.uri in line for line in loading_lines(export)] == [True] * 5


def test_a_head_names_the_copy_on_the_users_machine(searched, moved, tmp_path, monkeypatch):
    for folder in ledgers_in(moved.home):
        merge(folder, tmp_path / "laptop/searches" / folder.name)
    with monkeypatch.context() as on_the_head:
        on_the_head.setenv("FREQDIFF_COPY", str(tmp_path / "laptop"))
        refresh(Store.of(moved.home))
    line = loading_lines(moved)[0]
    shutil.rmtree(moved.home)
    assert pasted(line) == searched[1].candidate


def test_a_copy_that_is_named_by_its_uri_loads_what_has_just_arrived(home, tmp_path_factory, monkeypatch):
    without_ray(monkeypatch)
    objectives.search(objectives.bowl, home, name="mine")
    laptop = shutil.copytree(home, tmp_path_factory.mktemp("laptop") / "copy")
    later = objectives.search(objectives.bowl, home, name="mine", seeds=3)
    merge(home / "searches/mine", laptop / "searches/mine", wins_ties=True)
    assert (
        freqdiff.load_operator(later.model_uri.replace("@best", "/3"), Store.of(laptop).uri)
        == later.candidate
    )


@pytest.mark.filterwarnings("ignore:.*still white noise")
def test_the_pages_of_an_earlier_release_gain_the_text_and_lose_nothing(tmp_path):
    with tarfile.open(ROOT / "tests/stored/591bc75.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store = Store.of(tmp_path / "home")
    before = {parent.info.run_id: parent for parent in parents(store)}
    refresh(store)
    for parent in parents(store):
        earlier = before[parent.info.run_id]
        assert parent.info.status == earlier.info.status
        assert earlier.data.tags.get(NOTE_TAG, "") in parent.data.tags[NOTE_TAG]
        kept = {key: value for key, value in earlier.data.tags.items() if key != NOTE_TAG}
        assert kept.items() <= parent.data.tags.items()
    models = store.connect().search_registered_models()
    assert len(models) == 2
    for model in models:
        line = model.description.splitlines()[1].strip("`")
        assert pasted(line) == freqdiff.load_operator(f"models:/{model.name}@best", home=store.home)


def test_users_notes_outlast_new_text(moved):
    client, [parent] = moved.connect(), parents(moved)
    client.set_tag(parent.info.run_id, NOTE_TAG, parent.data.tags[NOTE_TAG] + "My note.")
    client.set_experiment_tag(parent.info.experiment_id, NOTE_TAG, "Our experiment.")
    refresh(moved)
    experiment, search, *_ = pages(moved)
    assert (experiment.endswith("Our experiment."), search.endswith("My note.")) == (True, True)
    assert [page.count("load_operator") for page in (experiment, search)] == [1, 1]


def test_an_experiment_stays_on_its_decision_when_a_later_job_has_none(moved):
    refresh(moved)
    decided = pages(moved)[0]
    later = Ledger(moved.home / "searches/later", {"data": {"name": "bowl"}, "space": {}})
    later.save()
    Mirror(moved, add_trials(later, 1)).finish()
    assert pages(moved)[0] == decided


def test_only_a_job_that_is_not_running_here_or_elsewhere_is_marked_killed(home):
    store = Store.of(home / "ours", f"sqlite:///{home}/mlflow.db")
    for place, name in ("ours", "killed"), ("ours", "alive"), ("theirs", "copied"):
        Mirror(store, add_trials(new_ledger(home / place, name), 1, finish=False)).catch_up()
    shutil.copytree(home / "theirs/searches/copied", home / "ours/searches/copied")
    with Ledger.open((alive := Ledger.read(home / "ours/searches/alive")).folder, alive.identity):
        refresh(store)
    statuses = {parent.info.run_name: parent.info.status for parent in parents(store)}
    assert statuses == {"killed": "KILLED", "alive": "RUNNING", "copied": "RUNNING"}


def test_an_error_is_shown_until_the_search_has_run_again(home, monkeypatch, capsys):
    def no_space(*arguments):
        raise FreqdiffError("no space at s3://me:secret@bucket")

    without_ray(monkeypatch)
    with monkeypatch.context() as failing, pytest.raises(FreqdiffError):
        failing.setattr("freqdiff.commands.search.Search._confirm", no_space)
        objectives.search(objectives.bowl, home)
    report = Path(re.search("Report of what ran: (.*)", capsys.readouterr().err)[1])
    assert re.search(r">2</td>\s*<td[^>]*>power_law", report.read_text())
    assert "secret" not in report.read_text() + str(parents(Store.of(home))[0].data.tags)
    (home / "mlflow.db").unlink()  # The ledger holds the cause.
    export_search(store := Store.of(home), None, home / "export")
    assert parents(Store.of(home / "export"))[0].data.tags[NOTE_TAG].startswith("**Failed:** no space")

    objectives.search(objectives.bowl, home)
    [parent] = parents(store)
    assert parent.data.tags[NOTE_TAG].startswith("**Train with")
    assert (parent.info.status, "error" in parent.data.tags, report.exists()) == ("FINISHED", False, False)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_failed_trial_has_no_score_until_it_succeeds(home, resumed):
    def shown():
        mirror.catch_up()
        return mirror.client.get_run(mirror.ids[run.name]).data

    store, ledger = Store.of(home), new_ledger(home)
    mirror, run = Mirror(store, ledger), Run("trial-000", "trial", "white", 0, White(), 0)
    ledger.put(Report(replace(run, state="failed", curves={"fid": [(1, 5.0)]}, error="no memory")))
    assert math.isnan(shown().metrics["fid"])
    mirror = Mirror(store, ledger) if resumed else mirror
    ledger.put(report := scored(run, 10))
    assert (shown().metrics["fid"], {"error", "verdict"} & shown().tags.keys()) == (report.run.fid, set())


@pytest.mark.parametrize("family", FAMILIES)
def test_white_noise_gets_the_parameters_at_which_the_searched_family_is_white(family, tmp_path):
    params = rows.run_params(Ledger(tmp_path, {"space": {family: {}}}), Run("", "trial", "", 0, White(), 0))
    operator = FAMILIES[family](**{name: params[name] for name in FAMILIES[family].parameter_names()})
    assert operator.fixed_at((16, 16), 1 / (0.01 + cycles_per_pixel(16, 16)[None])).is_white


def test_the_text_finds_a_relative_database_and_a_login_that_only_the_environment_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Store.of(tracking_uri="sqlite:///mlflow.db").address == f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:secret@mlflow.example")
    assert Store.of(tracking_uri="https://mlflow.example").uri == "https://me:secret@mlflow.example"
    assert Store.of(tracking_uri="https://other.example").uri == "https://other.example"
