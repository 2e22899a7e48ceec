"""What reaches the head, with a local shell where sshd would be."""

import json
import shutil
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.remote import jobs
from freqdiff.remote.connection import Head
from freqdiff.remote.forward import Input, run_job
from tests.servers import wait_until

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
    (home / ".bashrc").write_text("echo Welcome; echo Warning >&2\n")
    (home / "ssh").write_text(SSH)
    (home / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    return home


def test_words_arrive_as_typed_and_only_the_command_is_heard(home, capfd):
    echo = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(2)"
    done = Head("test", "head", []).run(sys.executable, "-c", echo, *AWKWARD)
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
    assert "job one" in jobs.stop("one")
    assert "job two" in jobs.stop(None)
    assert not jobs.running()


def test_a_forwarded_result_names_files_of_this_machine(home, monkeypatch):
    (report := home / "freqdiff-runs/searches/mine/report").mkdir(parents=True)
    content = {"report": str(report / "report.html"), "operator_file": str(report / "operator.json")}
    for path in content.values():
        Path(path).write_text(Path(path).name)
    answer = json.dumps({"text": f"Report: {content['report']}", "content": content})
    monkeypatch.setattr(Head, "run", lambda *words: CompletedProcess(words, 0, answer))
    monkeypatch.setattr(Head, "bring", lambda head, there, to: shutil.copytree(there, to, dirs_exist_ok=True))
    outcome = run_job(Head("test", "head", []), "search", [], None)
    shutil.rmtree(home)
    assert [Path(path).read_text() for path in outcome.content.values()] == ["report.html", "operator.json"]
    assert outcome.text == f"Report: {outcome.content['report']}"
