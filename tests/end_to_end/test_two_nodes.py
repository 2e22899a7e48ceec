import sys

from freqdiff.tracking.store import Store
from tests.nodes import HEAD, own_network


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


WRITES = """
import json, os, freqdiff

def objective(operator, seed):
    os.makedirs("checkpoints", exist_ok=True)
    with open(f"checkpoints/{operator}.txt", "w") as file:
        file.write(str(seed))
    return operator.parameters.get("alpha", 0)

result = freqdiff.search(objective=objective, family="power_law", trials=2, settings={"confirm.seeds": 0})
print(json.dumps(result.as_json()))
"""


def test_what_an_objective_writes_on_another_node_comes_back(shell):
    (shell.folder / "mine.py").write_text(WRITES)
    with own_network(shell) as nodes:
        nodes.head("--num-cpus=0", "--include-dashboard=false")
        nodes.worker("--num-cpus=1")
        driver = nodes.start(sys.executable, "mine.py", RAY_ADDRESS=f"{HEAD}:6379")
        driver.result()
    [kept] = shell.home.glob("searches/*/files/*")
    assert f"They are kept in {kept}" in driver.err.read_text()
    written = {path.stem: int(path.read_text()) for path in kept.glob("checkpoints/*")}
    assert written == {run["spec"]: run["seed"] for run in shell.runs().values()}
    assert not list(shell.folder.glob(".freqdiff-*"))
