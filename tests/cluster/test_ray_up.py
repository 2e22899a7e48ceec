"""The real `ray up` of cluster.yaml, and then the commands as users type them. The tests are one story."""

import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from huggingface_hub.constants import HF_HOME

from freqdiff.experiments.selective import Table2
from freqdiff.files import write_json
from freqdiff.schema import read_yaml
from tests.browser import needs_chromium
from tests.cluster.hosts import ADDRESSES, HELPERS, HOME, OFFLINE, network
from tests.servers import wait_until
from tests.support import ROOT, TINY

MACHINES = {"head_ip": ADDRESSES["head"], "worker_ips": [ADDRESSES["worker"]]}
SETTINGS = "it's $(touch pwned) tiny.yaml"
SMALL = ["--settings", SETTINGS, "--set", "confirm.seeds=0"]
SEARCH = [
    "python",
    "jobs/search.py",
    "--dataset",
    "mnist-5k",
    "--family",
    "power_law",
    "--trials",
    "2",
    *SMALL,
]
TRAIN = [
    "freqdiff",
    "train",
    "--dataset",
    "my images.npy",
    "--operator",
    "op.json",
    "--out",
    "my model",
    *SMALL,
]
S3 = f"http://{ADDRESSES['laptop']}:9000"
HEAD_KEY = "KEYOFTHEHEAD"


def on_test_hosts():
    """cluster.yaml with this environment for a new one, and without `ray stop`, which kills by name."""
    config = read_yaml(ROOT / "cluster.yaml")
    for name in [name for name in config if name.endswith("_commands")]:
        config[name] = [line for line in config[name] if line != "ray stop" and "/uv" not in line]
    config["setup_commands"].insert(0, f"ln -sfn {sys.prefix} ~/venv")
    config["head_setup_commands"].insert(0, "hostname > ~/freqdiff/versions.txt")
    return config | {"auth": {"ssh_user": "root", "ssh_private_key": "~/key"}, "max_workers": 1}


@contextmanager
def launched(folder, config):
    with network(folder) as (laptop, head, worker):
        everywhere = OFFLINE | {
            "PYTHONPATH": f"~/freqdiff:{HELPERS}",
            "AWS_ENDPOINT_URL": S3,
            "AWS_REGION": "us-east-1",
        }
        # In a file, as a role's keys are outside the environment, which Tune would pass on to its trials.
        head_only = {"HF_HOME": HF_HOME, "AWS_SHARED_CREDENTIALS_FILE": "~/role"}
        (head.home / "role").write_text(f"[default]\naws_access_key_id={HEAD_KEY}\naws_secret_access_key=s\n")
        for node, variables in (head, everywhere | head_only), (worker, everywhere):
            lines = [
                "[[ $- = *i* ]] && echo Welcome",
                *(f"export {name}={value}" for name, value in variables.items()),
            ]
            (node.home / ".bashrc").write_text("\n".join(lines) + "\n")
        (laptop.home / "cluster.yaml").write_text(json.dumps(config))
        (laptop.home / SETTINGS).write_text(json.dumps(TINY))
        laptop.run("ray", "up", "--yes", "cluster.yaml")
        yield laptop, head, worker


@pytest.fixture(scope="class")
def hosts(tmp_path_factory, inception_weights):
    config = on_test_hosts()
    config["provider"] = {"type": "external", "module": "fixed_fleet.Provider", **MACHINES}
    config["available_node_types"]["gpu"]["resources"] = {"CPU": 2}
    with launched(tmp_path_factory.mktemp("hosts"), config) as made:
        yield made


@pytest.fixture
def laptop(hosts):
    return hosts[0]


@pytest.fixture
def head(hosts):
    return hosts[1]


@pytest.fixture
def worker(hosts):
    return hosts[2]


@pytest.fixture(scope="class")
def ui(hosts):
    """It is started before any search, and serves until a test interrupts it."""
    return hosts[0].start("freqdiff", "ui")


def runs_in(host):
    paths = host.home.glob("freqdiff-runs/searches/*/runs/*.json")
    return {str(path.relative_to(host.home)): path.read_text() for path in paths}


def as_after_ray_down_and_up(head):
    head.run("rm", "-r", "freqdiff-runs", "freqdiff-jobs")


def wait_for(process, text, stream="err"):
    file = getattr(process, stream)
    wait_until(lambda: process.poll() is not None or re.search(text, file.read_text()), seconds=400)
    found = re.search(text, file.read_text())
    assert found, process.err.read_text()
    return found


def interrupt(process):
    os.killpg(process.pid, signal.SIGINT)
    return process.wait(timeout=60)


def http_status(host, address):
    return host.run("curl", "-s", "-o", "/dev/null", "-w", "%{http_code}", address)[0]


class TestWorkersFromZero:
    def test_only_the_code_is_shipped_and_no_worker_starts_unasked(self, head, worker):
        shipped = {path.name for path in (head.home / "freqdiff").iterdir()}
        assert shipped == {"freqdiff", "jobs", "search_spaces", "pyproject.toml", "README.md", "versions.txt"}
        assert not (worker.home / "freqdiff").exists()

    def test_the_ui_serves_before_any_search(self, laptop, ui):
        address = wait_for(ui, r"Experiments: (http://127.0.0.1:5000)/", "out")[1]
        assert http_status(laptop, f"{address}/api/2.0/mlflow/experiments/search?max_results=9") == "200"

    def test_the_plain_search_outlives_ctrl_c_and_a_closed_laptop(self, laptop, head, worker):
        first = laptop.start(*SEARCH)
        wait_for(first, "Starting mnist")
        assert interrupt(first) == 130
        assert re.search(
            "Using cluster freqdiff.*carries on.*only on the head", first.err.read_text(), re.DOTALL
        )

        second = laptop.start(*SEARCH)
        wait_for(second, "Attaching to job")
        os.killpg(second.pid, signal.SIGKILL)

        out, err = laptop.run(*SEARCH, "--json")
        assert "Attaching to job" in err
        assert "trial 1: power_law" in err
        assert [trial["state"] for trial in json.loads(out)["trials"]] == ["complete"] * 2
        assert (head.home / "freqdiff-runs/mlflow.db").exists()
        assert (worker.home / "freqdiff/versions.txt").read_text() == "head\n"
        assert [path.name for path in laptop.home.glob(".cache/freqdiff/*")] == ["records"]
        assert runs_in(laptop) == runs_in(head) != {}
        laptop.run("test", "-s", json.loads(out)["operator_file"])
        assert not [*head.disk.rglob("pwned"), *laptop.disk.rglob("pwned")]

    def test_the_ui_comes_through_a_tunnel_and_ends_with_it(self, laptop, head, ui):
        address = wait_for(ui, r"Runs on .*(http://127.0.0.1:5000)/", "out")[1]
        runs = laptop.run("curl", "-sf", f"{address}/api/2.0/mlflow/experiments/search?max_results=9")[0]
        assert "mnist-5k" in runs
        assert interrupt(ui) == 130
        wait_until(lambda: "mlflow" not in head.run("ps", "-eo", "args")[0], seconds=30)

    @needs_chromium
    def test_the_text_on_the_tunnels_first_screen_loads_the_operator_on_the_laptop(self, laptop):
        # The head has no such folder, and the first copy of the record is not where Python looks.
        laptop.run("mkdir", "viewing", "pasting")
        ui = laptop.start("env", "--chdir=viewing", "freqdiff", "ui", "--cluster", f"{HOME}/cluster.yaml")
        link = wait_for(ui, r"http\S+(?=\n)", "out")[0]
        text = laptop.run("python", "-P", ROOT / "tests/browser.py", link)[0].strip()
        assert interrupt(ui) == 130
        assert f"{HOME}/viewing/freqdiff-runs" in text
        out, _ = laptop.run("env", "--chdir=pasting", "python", "-c", f"{text}; print(op, op.size)")
        assert out == "white (32, 32)\n"

    def test_an_export_comes_home_and_opens_there(self, laptop):
        result = json.loads(laptop.run("freqdiff", "export", "--out", "my export", "--json")[0])
        assert result["out"].endswith("/my export")
        assert list((laptop.home / "my export").rglob("operator.json"))
        ui = laptop.start("freqdiff", "ui", "--home", "my export", "--local")
        wait_for(ui, "Runs on mnist-5k", "out")
        assert interrupt(ui) == 130

    def test_own_images_and_operator_go_up_and_the_model_comes_back(self, laptop):
        np.save(
            laptop.home / "my images.npy", np.random.default_rng(0).integers(0, 256, (400, 16, 16), np.uint8)
        )
        laptop.run("python", "-c", "import freqdiff as f; f.save_operator(f.PowerLaw(alpha=-0.5), 'op.json')")
        out, _ = laptop.run(*TRAIN)
        assert "freqdiff evaluate 'my model' --dataset 'my images.npy'" in out
        assert json.loads((laptop.home / "my model/operator.json").read_text())["parameters"]["alpha"] == -0.5
        assert laptop.run(*TRAIN)[0] == out

    def test_a_new_head_trains_nothing_that_had_finished(self, laptop, head):
        before, weights = runs_in(laptop), laptop.home / "my model/weights.safetensors"
        trained = weights.read_bytes()
        as_after_ray_down_and_up(head)
        laptop.run("rm", "-r", "my model")
        out, err = laptop.run(*SEARCH, "--trials", "3", "--json")
        assert re.findall(r"trial \d(?=:)", err) == ["trial 2"]
        assert len(json.loads(out)["trials"]) == 3
        laptop.run(*TRAIN)
        assert weights.read_bytes() == trained
        assert before.items() < runs_in(head).items()
        assert len(runs_in(laptop)) == len(before) + 1

    def test_a_comparison_comes_home(self, laptop):
        operators = ["--operator", "white", "--operator", "op.json", "--seeds", "2"]
        out, _ = laptop.run("freqdiff", "compare", "--dataset", "my images.npy", *operators, *SMALL, "--json")
        result = json.loads(out)
        assert len(result["duels"][0]["challenger"]["scores"]) == 2
        laptop.run("test", "-s", result["report"])

    def test_an_experiment_that_ended_while_detached_is_fetched(self, laptop, head):
        command = ["freqdiff", "reproduce", "figure2", "--dataset", "my images.npy", "--out", "my figure"]
        first = laptop.start(*command)
        job = wait_for(first, r"(?s)Job (\w+) runs.*Plan")[1]
        assert interrupt(first) == 130
        assert wait_until((head.home / "freqdiff-jobs" / job / "status").read_text) == "0\n"
        files = json.loads(laptop.run(*command, "--json")[0])["files"]
        assert f"{HOME}/my figure/figure2.csv" in files
        laptop.run("ls", *files)

    def test_a_dry_run_gets_its_argument_and_repeated_flags(self, laptop):
        bands = ["--corrupt", "0.2:0.4", "--corrupt", "0.5:0.7"]
        command = ["freqdiff", "reproduce", "table2", "--dataset", "my images.npy", *bands, *SMALL]
        plan = json.loads(laptop.run(*command, "--seeds", "2", "--out", "dry", "--dry-run", "--json")[0])[
            "plan"
        ]
        assert f"{len(Table2(bands[1::2]).arms(None))} conditions × 2 seeds" in plan["experiment"]
        assert not (laptop.home / "dry").exists()

    def test_a_worker_without_keys_reaches_s3_and_stop_ends_the_job(self, laptop, worker):
        laptop.start("moto_server", "--host", ADDRESSES["laptop"], "--port", "9000")
        laptop.run(
            "curl", "-sf", "--retry", "60", "--retry-delay", "1", "--retry-connrefused", "-XPUT", f"{S3}/kept"
        )
        laptop.run("curl", "-sf", "-XPOST", f"{S3}/moto-api/recorder/start-recording")
        endless = ["--set", "train.steps=1000000", "--set", "run.checkpoint_seconds=1"]
        search = laptop.start(*SEARCH, *endless, "--storage", "s3://kept/runs")
        wait_for(search, "Searching")
        wait_until(
            lambda: time.sleep(1) or "state.safe" in laptop.run("curl", "-sf", f"{S3}/kept")[0], seconds=90
        )
        requests = map(
            json.loads,
            laptop.run("curl", "-sf", f"{S3}/moto-api/recorder/download-recording")[0].splitlines(),
        )
        signatures = [
            request["headers"].get("Authorization") for request in requests if "state.safe" in request["url"]
        ]
        assert signatures
        assert all(HEAD_KEY in signature for signature in signatures)
        assert (worker.home / ".aws/from-head.json").stat().st_mode & 0o777 == 0o600

        assert "Stopped job" in laptop.run("freqdiff", "stop")[0]
        assert search.wait(timeout=60) == 130

    def test_a_new_head_exports_an_unfinished_search_from_s3(self, laptop, head):
        as_after_ray_down_and_up(head)
        laptop.run("mv", "freqdiff-runs", "elsewhere")
        out, _ = laptop.run("freqdiff", "export", "--storage", "s3://kept/runs", "--out", "unfinished")
        assert "no verdict yet" in out
        assert list(laptop.home.glob("unfinished/searches/*/runs/trial-000.json"))

    def test_bad_input_is_one_line_and_status_2(self, laptop):
        out, err = laptop.run(*SEARCH, "--name", "a; touch pwned", "--json", status=2)
        assert (out, err.count("error:")) == ("", 1)
        assert "'a; touch pwned' cannot name a folder" in err

    def test_python_refuses_to_leave_the_cluster_idle(self, laptop):
        _, err = laptop.run("python", "-c", "import freqdiff; freqdiff.search('wikiart')", status=1)
        assert re.search("InputError: .*local=True", err)

    def test_the_token_guards_the_dashboard_and_serves_shells_and_jobs(self, laptop, head):
        assert http_status(head, "http://127.0.0.1:8265/api/jobs/") == "401"
        laptop.run("curl", "-s", f"http://{ADDRESSES['head']}:8265", status=7)
        plan = "freqdiff search --dataset mnist-5k --dry-run"
        shell, _ = laptop.run("ray", "exec", "cluster.yaml", plan)
        laptop.start("ray", "dashboard", "cluster.yaml")
        laptop.run(
            "curl", "-s", "--retry", "60", "--retry-delay", "1", "--retry-all-errors", "localhost:8265"
        )
        submit = ["ray", "job", "submit", "--address", "http://localhost:8265", "--", *plan.split()]
        job, _ = laptop.run(*submit, RAY_AUTH_MODE="token")
        for output in shell, job:
            assert re.search("runs on .*cluster", output)
            assert "Using cluster" not in output

    def test_a_named_file_leads_a_comparison_to_its_cluster(self, laptop):
        (laptop.home / "cluster.yaml").rename(named := laptop.home / "mine.yaml")
        operators = ["--operator", "op.json", "--operator", "exp_decay:beta=2"]
        command = ["freqdiff", "compare", "--dataset", "wikiart", *operators, "--dry-run", "--json"]
        plan = json.loads(laptop.run(*command, "--cluster", "mine.yaml")[0])["plan"]
        named.rename(laptop.home / "cluster.yaml")
        assert "cluster" in plan["runs on"]
        assert "exp_decay:beta=2 against power_law:alpha=-0.5" in plan["compare"]

    def test_nothing_that_the_jobs_left_keeps_an_idle_worker_up(self, head, worker):
        def raylet_runs():
            return "raylet" in worker.run("ps", "-eo", "comm")[0].split()

        assert raylet_runs()
        file = head.home / "ray_bootstrap_config.yaml"  # which the autoscaler reads on every round
        write_json(file, json.loads(file.read_text()) | {"idle_timeout_minutes": 0.1})
        wait_until(lambda: time.sleep(1) or not raylet_runs(), seconds=120)

    def test_edits_neither_hide_the_cluster_nor_pass_unnoticed(self, laptop):
        file = laptop.home / "cluster.yaml"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"cluster_name": "renamed"}))
        (laptop.home / "freqdiff/new.py").touch()
        space = {"family": "power_law", "parameters": {"alpha": {"low": -0.25, "high": 0.25}}}
        write_json(laptop.home / "space.yaml", space)
        _, err = laptop.run(*SEARCH, "--space", "space.yaml", "--dry-run")
        assert "alpha -0.25 to 0.25" in err
        assert "Using cluster freqdiff" in err
        assert "differs from yours" in err

    def test_an_unreachable_head_is_an_error_that_local_avoids(self, laptop):
        laptop.run("ip", "link", "set", "head", "down")
        _, err = laptop.run(*SEARCH, status=1)
        assert re.fullmatch("error: cannot reach the head .*--local.*\n", err)
        assert "this machine" in laptop.run(*SEARCH, "--local", "--dry-run")[1]


def test_own_machines_as_the_manual_describes(tmp_path, inception_weights):
    config = on_test_hosts() | {"provider": {"type": "local", **MACHINES}}
    del config["available_node_types"], config["head_node_type"]
    start = config["head_start_ray_commands"]
    start[-1] = start[-1].replace("ray start", "RAY_enable_autoscaler_v2=0 ray start --num-cpus=0")
    with launched(tmp_path, config) as (laptop, _, _):
        result = json.loads(laptop.run(*SEARCH, "--json")[0])
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 2
