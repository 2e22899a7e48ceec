from freqdiff.tracking.store import Store
from tests.nodes import own_network


def test_a_node_is_lost_and_every_trial_is_accounted_for(shell):
    with own_network(shell) as nodes:
        nodes.head("--num-cpus=1", "--include-dashboard=false")
        worker = nodes.worker("--num-cpus=1")
        flags = ["--set", "train.steps=100", "--set", "run.checkpoint_seconds=0", "--set", "confirm.seeds=0"]
        driver = nodes.search("--family", "power_law", *flags)
        (checkpoint,) = driver.wait_for(lambda: nodes.checkpoints_on(worker))
        worker.end()
        result = driver.result()

    assert "the Ray cluster at 192.0.2.1:6379, up to 2 CPU cores" in driver.err.read_text()
    assert [(trial["number"], trial["state"]) for trial in result["trials"]] == [
        (n, "complete") for n in range(3)
    ]
    assert "resumed_at_step" not in shell.runs()[checkpoint.parent.name]["curves"]  # it started again
    assert [run.info.status for run in Store.of(shell.home).connect().search_runs(["1"])] == ["FINISHED"] * 4
