"""What reaches the head, with a local shell where sshd would be."""

import json
import shutil
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest
import typer

from freqdiff import cli
from freqdiff.cli import commands
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.remote import jobs, record
from freqdiff.remote.connection import Head
from freqdiff.remote.forward import Input, run_job
from freqdiff.remote.record import Record
from freqdiff.tracking.ledger import Ledger
from tests.servers import wait_until
from tests.support import ROOT, as_json
from tests.tracking.ledgers import add_trials, new_ledger, scores

HEAD = Head("test", "head", [])
AWKWARD = [
    "a b",
    "it's",
    '"',
    "$(touch ran)",
    "`touch ran`",
    "; touch ran",
    "!!",
    "~",
    "*",
    "\n",
    "\\",
    "",
    "α",
]
# Like sshd, it joins the words after the login and gives them to a shell in the head's home.
SSH = """#!/bin/sh
while [ "$1" != head ]; do shift; done; shift
cd "$HOME" && exec sh -c "$*"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "head").mkdir()
    (home / ".bashrc").write_text(
        "echo Welcome; echo Warning >&2\n" + f"PATH={Path(sys.executable).parent}:$PATH\n"
    )
    (home / "ssh").write_text(SSH)
    (home / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("FREQDIFF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return home


def test_words_arrive_as_typed_and_only_the_command_is_heard(home, capfd):
    echo = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(2)"
    done = HEAD.run(sys.executable, "-c", echo, *AWKWARD)
    assert (json.loads(done.stdout), done.returncode) == (AWKWARD, 2)
    assert capfd.readouterr().err == ""
    assert not (home / "ran").exists()


def test_names_and_paths_of_the_head_are_left_to_it():
    for name in "wikiart", "white":
        Path(name).mkdir()
    given = [("--dataset", "wikiart"), ("--operator", "white"), ("--dataset", "on/head"), ("--name", "white")]
    assert [Input.named_by(*pair) for pair in given] == [None] * 4
    assert Input.named_by("--dataset", "./wikiart").on_head.endswith("/wikiart")


def test_an_edited_file_does_not_replace_the_one_that_a_job_uses():
    def place(text):
        Path("space.yaml").write_text(text)
        return Input.named_by("--space", "space.yaml").on_head

    assert place("a") == place("a") != place("b")


def test_a_job_keeps_its_streams_and_status_apart(capfd):
    assert jobs.attach("job", ["sh", "-c", "echo result; echo progress >&2; exit 2"]) == 2
    assert tuple(capfd.readouterr()) == ("result\n", "progress\n")


def test_a_killed_job_is_a_failure():
    with pytest.raises(FreqdiffError, match="was killed"):
        jobs.attach("job", ["sh", "-c", "kill -9 $$"])


def test_stop_needs_a_name_only_among_several(home):
    for name in "one", "two":
        (folder := home / jobs.FOLDER / name).mkdir(parents=True)
        supervisor = jobs._start(folder, ["sleep", "5"])
        wait_until(supervisor.children)
    with pytest.raises(InputError, match=r"one .*two"):
        jobs.stop(None)
    assert "job one" in jobs.stop("one")[0]
    assert "job two" in jobs.stop(None)[0]
    assert not jobs.running()


@pytest.fixture
def job(monkeypatch):
    """Makes a function stand in for the job on the head. Everything else really goes through the shell."""
    run = Head.run

    def stand_in(function):
        def answer(head, *words):
            if "attach" not in words:
                return run(head, *words)
            answered = function(words[words.index("--") + 1 :])
            status = answered if isinstance(answered, int) else 0
            return CompletedProcess(words, status, json.dumps(answered))

        monkeypatch.setattr(Head, "run", answer)

    monkeypatch.setattr(commands, "_head_for", lambda context: HEAD)
    monkeypatch.setattr(record, "SECONDS_BETWEEN_COPIES", 0.1)
    return stand_in


def test_a_job_is_told_where_its_record_is_copied(job, monkeypatch, home):
    job(lambda words: 1)
    commands_run, run = [], Head.run
    monkeypatch.setattr(Head, "run", lambda head, *words: commands_run.append(words) or run(head, *words))
    assert cli.run(["search", "--dataset", "mnist", "--home", "mine"]) == 1
    [attach] = [words for words in commands_run if "attach" in words]
    assert attach[:2] == ("env", f"FREQDIFF_COPY={Path('mine').absolute()}")


@pytest.mark.parametrize("experiment", ["table2", "--local"])
def test_the_head_parses_what_was_typed(job, experiment):
    arrived = []
    job(lambda words: arrived.extend(words) or 1)
    flags = ["--corrupt", "0.1:0.2", "--set", "a=1", "--corrupt", "0.3:0.4", "--unscaled", "--out", "mine"]
    assert cli.run(["reproduce", *flags, "--", experiment]) == 1
    parsed = typer.main.get_command(commands.app).commands["reproduce"].make_context("", arrived[1:]).params
    assert (parsed["experiment"], list(parsed["corruptions"])) == (experiment, ["0.1:0.2", "0.3:0.4"])
    assert (list(parsed["set"]), parsed["unscaled"], parsed["relay"]) == (["a=1"], True, True)
    assert (parsed["out"], parsed["local"]) == (None, False)


@pytest.mark.parametrize(
    ("words", "flag", "value"),
    [
        (["search"], "--baseline", "mine/operator.json"),
        (["search"], "--network", "mine/net.py:build"),
        (["train", "--out", "model"], "--continue-from", "mine"),
    ],
)
def test_a_baseline_a_network_and_an_earlier_model_are_copied(home, job, words, flag, value):
    Path("mine").mkdir()
    for name in "operator.json", "net.py":
        Path("mine", name).write_text(name)
    arrived = []
    job(lambda words: arrived.extend(words) or 1)
    assert cli.run([*words, "--dataset", "mnist", flag, value]) == 1
    there = dict(word.split("=", 1) for word in arrived if "=" in word)[flag]
    assert there.endswith(Path(value).name)
    assert (home / there.removesuffix(":build")).exists()


def test_a_dry_runs_contact_sheet_comes_home(home, job, tmp_path):
    (sheet := home / "sheets" / "contact-sheet.png").parent.mkdir()
    sheet.write_text("pixels")
    job(lambda words: {"text": f"See {sheet}", "content": {"contact_sheet": str(sheet)}})
    outcome = run_job(HEAD, "search", [("--dataset", "mnist"), ("--dry-run", None)], None)
    copy = Path(outcome.content["contact_sheet"])
    assert (copy.read_text(), outcome.text) == ("pixels", f"See {copy}")
    assert copy.is_relative_to(tmp_path / "cache")


def test_list_shows_the_heads_jobs(home, job):
    add_trials(new_ledger(home / "freqdiff-runs"), 1)
    assert [(job["name"], job["state"]) for job in as_json("list")["jobs"]] == [("mine", "unfinished")]


@pytest.mark.parametrize("out", [None, "my results"])
def test_a_forwarded_result_names_files_of_this_machine(home, job, out):
    (report := new_ledger(home / "freqdiff-runs").report).mkdir()
    content = {"report": str(report / "report.html"), "operator_file": str(report / "operator.json")}
    for path in content.values():
        Path(path).write_text(Path(path).name)
    job(lambda words: {"text": f"Report: {content['report']}", "content": content})
    outcome = run_job(HEAD, "reproduce", [], out and Path(out))
    shutil.rmtree(home)
    assert [Path(path).read_text() for path in outcome.content.values()] == ["report.html", "operator.json"]
    assert (
        outcome.text == f"Report: {Path(out or 'freqdiff-runs/searches/mine/report').absolute()}/report.html"
    )


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("failure", 1)])
def test_runs_come_home_as_they_end_and_however_the_job_does(home, job, capsys, ending, status):
    there, here = new_ledger(home / "it's my home"), Path("it's my home/searches/mine")

    def search(words):
        add_trials(there, 1)
        wait_until((here / "runs/trial-000.json").exists, seconds=20)
        add_trials(there, 1)
        if ending == "Ctrl-C":
            raise KeyboardInterrupt
        return 1

    job(search)
    assert cli.run(["search", "--dataset", "mnist", "--home", "it's my home"]) == status
    assert scores(here) == scores(there.folder)
    assert f"copied to {here.parents[1].absolute()}, which outlives" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exists only on the head"),
        (["--storage", "s3://a/b"], "also kept under s3://a/b"),
        (["--set", "run.storage=/shared", "--settings", "on/the/head.yaml"], "also kept under /shared"),
    ],
)
def test_detaching_says_where_later_work_is(job, capsys, flags, message):
    def interrupted(words):
        raise KeyboardInterrupt

    job(interrupted)
    assert cli.run(["search", "--dataset", "mnist", *flags]) == 130
    assert message in capsys.readouterr().err.partition("carries on without this machine")[2]


def test_a_new_head_is_sent_the_record_before_the_job_starts(home, job):
    ours = add_trials(new_ledger(Path("freqdiff-runs")), 2)
    found = []
    job(lambda words: found.append(scores(home / "freqdiff-runs/searches/mine")) or 1)
    run_job(HEAD, "search", [], None)
    assert found == [scores(ours.folder)]
    assert not list(home.glob(f"{jobs.FOLDER}/incoming*"))


def test_another_search_of_the_same_name_is_set_aside(home, capsys):
    ours = add_trials(new_ledger(Path("freqdiff-runs")), 1)
    theirs = add_trials(new_ledger(home / "freqdiff-runs"), 2)
    for _ in range(2):
        (copy := Record(HEAD, None)).send()
        copy.fetch()
    aside = Path("freqdiff-runs/set-aside/1/searches/mine")
    assert copy.places == {"mine": aside}
    found = [Ledger.read(folder) for folder in (ours.folder, aside, theirs.folder)]
    assert [(ledger.id, len(ledger.runs)) for ledger in found] == [(ours.id, 1), *[(theirs.id, 2)] * 2]
    assert "another search of the same name" in capsys.readouterr().err


def test_a_copy_that_fails_is_not_called_safe(home, capsys):
    new_ledger(home / "freqdiff-runs")
    (home / "ssh").write_text("#!/bin/sh\nexit 255\n")
    with Record(HEAD, None).following():
        pass
    assert "may be behind" in capsys.readouterr().err
