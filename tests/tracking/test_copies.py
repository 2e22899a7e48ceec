"""Two copies of a ledger meet, in homes and under --storage."""

import shutil

import boto3
import pytest
from moto.server import ThreadedMotoServer

from freqdiff import InputError
from freqdiff.tracking import storage
from freqdiff.tracking.copies import Conflict, listing, merge
from freqdiff.tracking.ledger import Ledger, Look, Summary
from freqdiff.tracking.storage import Storage, open_ledger
from tests.servers import wait_until
from tests.stand_ins import scored
from tests.tracking.ledgers import add_trials, new_ledger, scores


def copied(ledger, home):
    return Ledger.read(shutil.copytree(ledger.folder, home / "searches" / ledger.folder.name))


def contents(folder):
    return {name: (folder / name).read_bytes() for name in listing(folder)}


def finish(ledger, *files):
    shutil.rmtree(ledger.report, ignore_errors=True)
    ledger.report.mkdir()
    for name in files:
        (ledger.report / name).write_text(f"{len(ledger.runs)} runs")
    ledger.summary = Summary(str(len(ledger.runs)), report_bytes=dict.fromkeys(files, 6))
    ledger.save()


STEPS = {
    "a run ends": lambda ledger: ledger.put(scored(ledger.runs["trial-001"], 5)),
    "a trial begins": lambda ledger: add_trials(ledger, 1, finish=False),
    "a test begins": lambda ledger: ledger.looks.append(Look(["white"], 2)) or ledger.save(),
    "the report changes": lambda ledger: finish(add_trials(ledger, 1), "report.html"),
}


@pytest.mark.parametrize("step", STEPS)
def test_the_copy_with_more_work_wins_whatever_the_files_times(tmp_path, step):
    newer = add_trials(add_trials(new_ledger(tmp_path / "a"), 1), 1, finish=False)
    finish(newer, "report.html", "seeds.csv")
    older = copied(newer, tmp_path / "b")
    STEPS[step](newer)
    expected = contents(newer.folder)
    for name in listing(older.folder):
        (older.folder / name).touch()
    assert not merge(older.folder, newer.folder, wins_ties=True)
    assert merge(newer.folder, older.folder)
    assert contents(older.folder) == contents(newer.folder) == expected


def test_copies_that_each_finished_another_run_lose_neither(tmp_path):
    one = add_trials(new_ledger(tmp_path / "a"), 2, finish=False)
    other = copied(one, tmp_path / "b")
    one.put(scored(one.runs["trial-000"], 5))
    other.put(scored(other.runs["trial-001"], 6))
    merge(one.folder, other.folder, wins_ties=True)
    assert scores(other.folder) == pytest.approx({"trial-000": 5, "trial-001": 6}, rel=0.01)


@pytest.mark.parametrize("how", ["another search", "gone on differently", "in use"])
def test_different_ledgers_never_mix(tmp_path, how):
    source = add_trials(new_ledger(tmp_path / "a"), 1)
    target = new_ledger(tmp_path / "b") if how == "another search" else copied(source, tmp_path / "b")
    add_trials(source, 2)
    if how == "gone on differently":
        add_trials(target, 1, alpha=0.3)
    with Ledger.open(target.folder, target.identity):
        before = contents(target.folder)
        with pytest.raises(Conflict, match=how):
            merge(source.folder, target.folder)
    assert contents(target.folder) == before


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SECONDS_BETWEEN_UPLOADS", 0.05)
    if request.param == "folder":
        yield str(tmp_path / "shared disk")
        return
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "REGION": "us-east-1"}
    variables |= {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    boto3.client("s3", "us-east-1").create_bucket(Bucket="kept")
    yield f"s3://kept/{tmp_path.name} 1"
    server.stop()


def unsaved(home):
    return Ledger(home / "searches/mine", new_ledger(home / "model").identity)


def test_storage_has_each_run_soon_and_an_old_copy_does_not_undo_any(root, tmp_path):
    with open_ledger(unsaved(tmp_path / "first"), root) as ledger:
        old = copied(add_trials(ledger, 1), tmp_path / "old")
        wait_until(lambda: Storage(root).read("mine/runs/trial-000.json"), seconds=20)
        finish(ledger, "report.html", "seeds.csv")
    with open_ledger(ledger, root) as ledger:
        finish(add_trials(ledger, 2), "report.html")
    for new in old, unsaved(tmp_path / "new"):
        with open_ledger(new, root):
            assert contents(new.folder) == contents(ledger.folder)


def test_storage_refuses_another_search_of_the_same_name(root, tmp_path):
    with open_ledger(unsaved(tmp_path / "first"), root) as ledger:
        add_trials(ledger, 1)
    other = add_trials(new_ledger(tmp_path / "other"), 2)
    with pytest.raises(InputError, match="another search of the same name"), open_ledger(other, root):
        pass
    Storage(root).restore(tmp_path / "new")
    assert contents(tmp_path / "new/searches/mine") == contents(ledger.folder)


def test_a_second_writer_is_noticed_and_not_written_over(tmp_path, capsys):
    root = str(tmp_path / "shared")
    with open_ledger(unsaved(tmp_path / "first"), root) as ledger:
        other = new_ledger(tmp_path / "shared")
        add_trials(ledger, 1)
    assert (Ledger.read(other.folder).id, scores(other.folder)) == (other.id, {})
    assert "is behind (another job is writing mine" in capsys.readouterr().err
