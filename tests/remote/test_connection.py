"""When a command looks for a cluster, and what it makes of the answer."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

import freqdiff
from freqdiff.cli import run
from freqdiff.errors import InputError
from freqdiff.remote import connection
from freqdiff.remote.connection import Head, find_head
from freqdiff.schema import read_yaml
from tests.support import ROOT

HEAD = Head("freqdiff", "ubuntu@head", [])


class Provider:
    def __init__(self):
        self.head, self.asked = HEAD, []

    def __call__(self, configs):
        self.asked.append(configs)
        return self.head


@pytest.fixture(autouse=True)
def provider(tmp_path, monkeypatch):
    shutil.copy(ROOT / "cluster.yaml", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(connection, "SSH_SOCKETS", tmp_path)
    monkeypatch.setattr(connection, "_ask_provider", provider := Provider())
    return provider


def ray_up(folder, **changes):
    launch = read_yaml(ROOT / "cluster.yaml") | changes
    (folder / "ray-config-0123").write_text(json.dumps({"_version": 1, "config": launch}))


def leave_key(folder):
    (folder / ".ssh").mkdir()
    (key := folder / ".ssh/freqdiff.pem").touch()
    os.utime(key, (1, 1))


def test_without_a_launch_of_ours_nobody_is_asked(tmp_path, provider):
    ray_up(tmp_path, cluster_name="another-project", file_mounts={})
    (tmp_path / "ray-config-broken").write_text("{")
    assert find_head() is None
    assert not provider.asked


def test_looking_loads_nothing_heavy():
    code = "from freqdiff.remote.connection import *; Traces.nearby(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "boto3", "torch", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    "edit", [("us-west-2", "eu-west-1"), ("cluster_name: freqdiff", "cluster_name: new")]
)
def test_an_edited_file_still_leads_to_the_cluster_as_it_was_launched(tmp_path, provider, edit):
    ray_up(tmp_path)
    file = tmp_path / "cluster.yaml"
    file.write_text(file.read_text().replace(*edit))
    assert find_head() == HEAD
    assert provider.asked == [[read_yaml(ROOT / "cluster.yaml")]]


def test_the_key_is_trace_enough_after_a_restart(tmp_path):
    leave_key(tmp_path)
    assert find_head() == HEAD


def test_after_ray_down_the_provider_is_asked_once_until_the_next_launch(tmp_path, provider, capsys):
    leave_key(tmp_path)
    ray_up(tmp_path)
    provider.head = None
    assert (find_head(), find_head(), len(provider.asked)) == (None, None, 1)
    assert capsys.readouterr().err.count("is down") == 1
    ray_up(tmp_path)
    provider.head = HEAD
    assert find_head() == HEAD


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR"])
def test_a_command_that_already_has_a_cluster_stays(tmp_path, monkeypatch, variable):
    ray_up(tmp_path)
    monkeypatch.setenv(variable, "auto")
    assert find_head() is None


def test_a_command_on_the_head_stays(tmp_path):
    ray_up(tmp_path)
    shutil.copy("cluster.yaml", "ray_bootstrap_config.yaml")
    assert find_head() is None


def test_the_flags_override_the_traces(tmp_path):
    assert find_head(tmp_path / "cluster.yaml") == HEAD
    ray_up(tmp_path)
    assert find_head(local=True) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cluster cluster.yaml", "is not up: run `ray up cluster.yaml`"),
        ("--cluster cluster.yaml --local", "keep one"),
        ("--cluster none.yaml", "cannot read none.yaml"),
        (f"--cluster {ROOT}/search_spaces/white.yaml", "is not a Ray cluster file"),
    ],
)
def test_a_bad_cluster_flag_is_bad_input(provider, capsys, flags, message):
    provider.head = None
    assert run(["search", "--dataset", "wikiart", *flags.split(" ", 2)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(freqdiff.search, []), (freqdiff.compare, [["white"]]), (freqdiff.train, ["white", "model"])],
)
def test_python_functions_refuse_to_leave_a_cluster_idle(tmp_path, function, arguments):
    ray_up(tmp_path)
    with pytest.raises(InputError, match="local=True"):
        function("wikiart", *arguments)
