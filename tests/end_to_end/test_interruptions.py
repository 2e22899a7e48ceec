import os
import signal

from freqdiff.cli import run
from freqdiff.tracking.store import Store
from tests.servers import wait_until

# Long enough to be caught in the middle.
FLAGS = ["--family", "power_law", "--set", "train.steps=60", "--set", "run.checkpoint_seconds=0"]


def test_every_signal_in_every_phase_loses_nothing(shell, monkeypatch, capsys):
    finished = {}

    def check_nothing_ran_again():
        now = {name: run for name, run in shell.runs().items() if run["state"] == "complete"}
        assert finished.items() <= now.items()  # a run's seconds would differ on a second go
        finished.update(now)

    def statuses():
        return [run.info.status for run in Store.of(shell.home).connect().search_runs(["1"])]

    moments = ["trial-001", "trial-002", "trial-003", "confirm-*-000", "confirm-*-001", "confirm-*-002"]
    flags = [*FLAGS, "--trials", "4", "--set", "confirm.seeds=3"]
    for moment, number in zip(moments, [signal.SIGINT, signal.SIGTERM, signal.SIGKILL] * 2, strict=True):
        driver = shell.search(*flags)
        if moment == moments[0]:
            driver.wait_for(shell.runs)
            monkeypatch.chdir(shell.folder)
            assert run(["search", "--dataset", "mnist-5k", "--settings", "tiny.yaml", *flags]) == 2
            assert "already running in another process" in capsys.readouterr().err
        driver.wait_for(lambda: shell.checkpoints(moment))  # noqa: B023
        send = os.killpg if number == signal.SIGINT else os.kill  # Ctrl-C hits the whole group
        send(driver.process.pid, number)
        if number == signal.SIGKILL:
            assert driver.wait() == -signal.SIGKILL
            wait_until(lambda: not driver.survivors("ray::RayTrainWorker"))  # noqa: B023
        else:
            assert (driver.wait(), driver.survivors()) == (130, [])
            assert driver.err.read_text().endswith("the same command carries on.\n")
            assert "RUNNING" not in statuses()
        check_nothing_ran_again()

    result = shell.search(*flags).result()
    check_nothing_ran_again()
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 4
    assert statuses() == ["FINISHED"] * (1 + 4 + 2 * 3)
    assert sum("resumed_at_step" in run["curves"] for run in finished.values()) >= 4
    assert not shell.checkpoints()
    wait_until(lambda: not shell.commands[2].survivors())  # after a SIGKILL, Ray's agents take a minute
