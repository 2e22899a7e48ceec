import subprocess

import pytest

import freqdiff
import freqdiff.cli
from freqdiff.tracking.store import Store
from freqdiff.tracking.ui import free_port
from tests.servers import mlflow_server
from tests.support import TINY

UNCONFIRMED = ["--set", "confirm.seeds=0"]


def test_a_killed_worker_carries_on_from_its_checkpoint(shell, inception_weights):
    """Two different searches at once in one new home, which both stay on loopback."""
    (shell.folder / "wild.yaml").write_text("{family: white, parameters: {gain: {choices: [2, 1e30]}}}")
    flags = [*UNCONFIRMED, "--set", "train.steps=60", "--set", "run.checkpoint_seconds=0"]
    flags += ["--data-dir", "fetched"]
    assert freqdiff.cli.run(["fetch", "--to", str(shell.folder / "fetched")]) == 0
    searches = {"wild": ["--space", "wild.yaml"], "tame": ["--family", "two_band", "--trials", "2"]}
    drivers = {
        name: shell.search(*flags, *own, "--name", name, prefix=shell.traced())
        for name, own in searches.items()
    }
    waiting = dict(drivers)

    def kill_ready_workers():
        for name, driver in list(waiting.items()):
            if (shell.home / f"searches/{name}/checkpoints/trial-000/state.safetensors").exists():
                driver.look()
                (worker,) = driver.survivors("ray::RayTrainWorker")
                worker.kill()
                del waiting[name]
        return not waiting

    drivers["tame"].wait_for(kill_ready_workers)
    results = {name: driver.result() for name, driver in drivers.items()}
    assert sorted(trial["state"] for trial in results["wild"]["trials"]) == [
        "complete",
        "complete",
        "diverged",
    ]
    assert [trial["state"] for trial in results["tame"]["trials"]] == ["complete", "complete"]
    runs = Store.of(shell.home).connect().search_runs(["1"])
    resumed = [run.data.metrics["resumed_at_step"] for run in runs if run.info.run_name == "trial 0: white"]
    assert len(runs) == 2 + 3 + 2
    assert len(resumed) == 2
    assert all(0 < step < 60 for step in resumed)
    assert shell.addresses() == {"127.0.0.1"}


def test_the_search_goes_on_without_its_server_and_the_record_catches_up(shell, monkeypatch):
    port = free_port(0)
    uri = f"http://127.0.0.1:{port}"
    driver = shell.search("--family", "exp_decay", *UNCONFIRMED, MLFLOW_TRACKING_URI=uri)
    alone = driver.result()
    assert (alone["best"], alone["tracking_uri"]) == (None, uri)
    assert "The MLflow record is behind" in driver.err.read_text()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow_server(shell.folder, port):
        settings = TINY | {"confirm.seeds": 0}
        again = freqdiff.search("mnist-5k", "exp_decay", home=shell.home, settings=settings)
        assert again.as_json()["trials"] == alone["trials"]
        assert [run.info.status for run in Store.of().connect().search_runs(["1"])] == ["FINISHED"] * 4
        assert freqdiff.load_operator(again.model_uri.replace("@best", "@candidate")) == again.candidate
    assert not (shell.home / "mlflow.db").exists()


def test_a_full_disk_ends_with_the_cause(shell):
    shell.home.mkdir()
    mount = f'mount -t tmpfs -o size=1200k tmpfs "{shell.home}" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("needs permission to mount in a namespace")
    driver = shell.search("--family", "power_law", "--set", "run.checkpoint_seconds=0", prefix=small_disk)
    assert (driver.wait(), driver.survivors()) == (1, [])
    assert driver.err.read_text().splitlines()[-1].startswith("error: the disk is full")
    assert "Traceback" not in driver.err.read_text()
