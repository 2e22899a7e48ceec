"""Searches on stock Ray nodes: S3, Ray Train across nodes, submitted jobs, and workers that never come."""

import json
import sys
from pathlib import Path

import pytest

from tests.nodes import HEAD, RAY, own_network
from tests.support import ROOT, TINY

S3 = "http://127.0.0.1:9000"
SHORT = ["--family", "power_law", "--trials", "2", "--set", "confirm.seeds=0"]
SAVING = ["--set", "train.steps=300", "--set", "run.checkpoint_seconds=0"]
OWN_MODULE = """import os, torch
def make(judge):
    def objective(operator, seed):
        real = judge.train_images[torch.randperm(100)[:16]]
        images = real if operator.parameters.get("alpha") else torch.randn(16, 1, 32, 32)
        return judge(images) | {"sees_the_module": os.path.exists(__file__)}
    return objective
"""
OWN_SCRIPT = f"""import json, freqdiff, scores
objective = scores.make(freqdiff.Judge("mnist-5k", settings={{"eval": {TINY["eval"]}}}))
print(json.dumps(freqdiff.search(objective=objective, family="power_law", trials=2).as_json()))
"""


@pytest.fixture
def nodes(shell):
    with own_network(shell) as nodes:
        yield nodes


def test_a_trial_of_two_workers_on_a_lost_node_resumes_from_s3(nodes, shell):
    def bucket(*flags):
        request = nodes.start("curl", "-sf", "--retry", "60", "--retry-connrefused", *flags, f"{S3}/bucket")
        assert request.wait() == 0
        return request.out.read_text()

    nodes.environment |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    nodes.environment["AWS_ENDPOINT_URL"] = S3
    nodes.start(Path(sys.executable).with_name("moto_server"), "--port", "9000")
    bucket("-XPUT")
    nodes.head("--num-cpus=1", "--include-dashboard=false")
    worker = nodes.worker("--num-cpus=1")

    refused = nodes.search(*SHORT, "--storage", "s3://missing", "--name", "refused")
    assert refused.wait() == 2
    assert "cannot write to --storage" in refused.err.read_text()

    driver = nodes.search(*SHORT, *SAVING, "--workers", "2", "--storage", "s3://bucket/checkpoints")
    driver.wait_for(lambda: "trial-000/state.safetensors" in bucket())
    worker.end()
    nodes.worker("--num-cpus=1")
    assert [trial["state"] for trial in driver.result()["trials"]] == ["complete"] * 2
    assert 0 < shell.runs()["trial-000"]["curves"]["resumed_at_step"][0][1] < 300
    assert ".safetensors" not in bucket()


def test_a_submitted_job_keeps_its_record_in_the_heads_home(nodes, shell):
    nodes.head("--num-cpus=1", "--dashboard-agent-listen-port=52365")
    search = [
        sys.executable,
        ROOT / "jobs/search.py",
        "--dataset",
        "mnist-5k",
        "--settings",
        shell.folder / "tiny.yaml",
    ]
    (shell.folder / "work").mkdir()
    job = nodes.start(
        RAY,
        "job",
        "submit",
        "--address",
        "http://127.0.0.1:8265",
        "--working-dir",
        "work",
        "--",
        *search,
        *SHORT,
    )
    assert job.wait() == 0, job.out.read_text()
    assert "Ray cluster" in job.out.read_text()
    assert [run["state"] for run in shell.runs().values()] == ["complete"] * 2


def test_a_head_with_no_worker_asks_for_gpus_and_does_not_wait_for_ever(nodes, shell):
    nodes.head("--num-cpus=0", "--include-dashboard=false")
    types = {"head": {"resources": {"CPU": 0}}, "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 2}}
    cluster = {"head_node_type": "head", "available_node_types": types, "max_workers": 2}
    (shell.folder / "ray_bootstrap_config.yaml").write_text(json.dumps(cluster))
    search = [sys.executable, ROOT / "jobs/search.py", "--dataset", "mnist-5k", "--family", "power_law"]

    never = nodes.start(*search, "--workers", "4")
    assert (never.wait(), "needs a GPU each, but the cluster has 2" in never.err.read_text()) == (2, True)

    driver = nodes.start(*search, "--set", "run.wait_minutes=0.5")
    driver.wait_for(lambda: "Waiting for the cluster to start a worker" in driver.err.read_text())

    def gpus_are_demanded():  # the status is a few seconds old
        status = nodes.start(RAY, "status")
        return status.wait() == 0 and "'GPU': 0.25" in status.out.read_text()

    driver.wait_for(gpus_are_demanded)
    assert driver.wait() == 1
    assert "preset standard" in driver.err.read_text()
    assert "no worker came in 0.5 minutes" in driver.err.read_text()
    assert (shell.folder / "freqdiff-runs/searches").is_dir()


def test_an_own_objective_reaches_a_node_that_lacks_its_module(nodes, shell):
    nodes.head("--num-cpus=0", "--include-dashboard=false")
    nodes.worker("--num-cpus=1")
    (shell.folder / "scores.py").write_text(OWN_MODULE)
    (shell.folder / "mine.py").write_text(OWN_SCRIPT)
    result = nodes.start(sys.executable, "mine.py", RAY_ADDRESS=f"{HEAD}:6379").result()
    assert result["verdict"] == "better"
    assert {run["curves"]["sees_the_module"][0][1] for run in shell.runs().values()} == {0}
