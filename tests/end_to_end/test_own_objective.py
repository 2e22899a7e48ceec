"""The manual's search over a user's own loop, as a script, with real Ray."""

import os
import sys

from mlflow import MlflowClient

from tests.support import TINY, example

SMALLER = {
    'preset="quick"': f"settings={{'eval': {TINY['eval']}}}",
    "range(1, 401)": "range(1, 3)",
    "step % 200": "step % 1",
    "(16,)": "(2,)",
    "n=200, steps=14": "n=4, steps=2",
    "trials=8": "trials=2, settings={'confirm.seeds': 2, 'run.cores': 1}",
    "print(result.operator, result.verdict, result.model_uri)": "print(json.dumps(result.as_json()))",
}


def test_the_manuals_own_loop_is_searched_and_confirmed(shell):
    script = "import json\n" + example("how-to/own-loop.md", "python", 1)
    for written, smaller in SMALLER.items():
        assert written in script
        script = script.replace(written, smaller)
    (shell.folder / "mine.py").write_text(script)
    result = shell.start(sys.executable, "mine.py").result()
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 2
    assert all(trial["score"] == trial["fid"] > 0 for trial in result["trials"])
    assert len(set(result["duels"][0]["challenger"]["scores"])) == 2
    assert [step for step, _ in shell.runs()["trial-001"]["curves"]["kid"]] == [1, 2]


GUEST = """
import json, logging, os, random, signal, sys, warnings
from pathlib import Path
import alembic, mlflow, numpy as np, optuna, ray.tune, torch, torchmetrics, diffusers.models
import freqdiff

def state():
    loggers = {name: logging.getLogger(name) for name in ["", "mlflow", "alembic", "optuna", "ray", "mine"]}
    return {
        **os.environ,
        **{f"logger {n}": str((l.level, l.disabled, l.handlers)) for n, l in loggers.items()},
        "torch": str((torch.get_num_threads(), torch.backends.cudnn.benchmark)),
        "random": str((random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist())),
        "process": str((os.getcwd(), sys.excepthook, signal.getsignal(signal.SIGTERM))),
    }

def objective(operator, seed):
    alpha = operator.parameters.get("alpha", 0)
    with open("ckpt.txt", "a") as file:
        print(seed, file=file)
    mlflow.log_param("alpha", alpha)
    mlflow.log_metric("mine", float(Path("input.txt").read_text()))
    if alpha < -0.75:
        sys.exit(1)
    return alpha + np.random.default_rng(seed).normal(0, 0.01)

torch.set_num_threads(3)
before = state()
result = freqdiff.search(objective=objective, family="power_law", trials=6, settings={"confirm.seeds": 2})
freqdiff.load_operator(result.model_uri)
freqdiff.train("mnist-5k", result.operator, "model", settings="tiny.yaml")
freqdiff.sample("model", 1), freqdiff.evaluate("model", "mnist-5k")
after = state()
changed = [key for key in before | after if before.get(key) != after.get(key)]
print(json.dumps(result.as_json() | {"changed": changed}))
"""


def test_a_script_keeps_its_files_its_mlflow_runs_and_its_state(shell):
    (shell.folder / "mine.py").write_text(GUEST)
    (shell.folder / "input.txt").write_text("7")
    long_folder = shell.folder / ("ray" * 20)
    bare = ["env", *(f"--unset={name}" for name in os.environ if name.startswith("MLFLOW_"))]
    result = shell.start(
        sys.executable, "mine.py", prefix=[*bare, "DO_NOT_TRACK=true"], RAY_TMPDIR=str(long_folder)
    ).result()
    assert result["changed"] == []
    runs = [run for run in shell.runs().values() if run["role"] != "train"]
    assert sorted((shell.folder / "ckpt.txt").read_text().split()) == sorted(str(run["seed"]) for run in runs)
    assert all("sys.exit(1) (mine.py, line" in run["error"] for run in runs if run["state"] != "complete")
    theirs = MlflowClient(f"sqlite:///{shell.folder}/mlflow.db").search_runs(["0"])
    assert [(run.data.metrics, run.info.status) for run in theirs] == [({"mine": 7}, "FINISHED")] * len(runs)
