import json
import shlex
import subprocess
import sys

import pytest

from freqdiff.cli import run

SEARCH = "search --dataset mnist-5k"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serch", "Did you mean 'search'"),
        ("search", "--dataset"),
        (f"{SEARCH} --famly x", "--family"),
        (f"{SEARCH} --trials many", "--trials"),
        (f"{SEARCH} --trials 1", "search.trials should be greater than or equal to 2"),
        (f"{SEARCH} --family powerlaw", "did you mean 'power_law'"),
        (f"{SEARCH} --space none.yaml", "cannot read none.yaml"),
        (f"{SEARCH} --preset fast", "choose from quick, standard, paper"),
        (f"{SEARCH} --recipe gan", "recipe should be 'ddpm', 'edm', 'flow' or 'spectral'"),
        (f"{SEARCH} --name ../up", "cannot name a folder"),
        (f"{SEARCH} --data-dir nowhere", "is not a folder"),
        (f"{SEARCH} --set train.steps", "write KEY=VALUE"),
        (f"{SEARCH} --set train.step=3", "did you mean 'train.steps'"),
        (f"{SEARCH} --set batch=3", "did you mean 'train.batch'"),
        (f"{SEARCH} --set train.steps=true", "not a switch"),
        (f"{SEARCH} --set train.lr=fast", "train.lr should be a valid number"),
        (f"{SEARCH} --set confirm.seeds=1", "one seed shows no spread"),
        (f"{SEARCH} --set network.groups=5", "must divide each of widths"),
        (f"{SEARCH} --set eval.extractor=dino", "did you mean 'dinov2'"),
        (f"{SEARCH} --omit 0.5", "write A:B"),
        (f"{SEARCH} --omit 0.6:0.5", "needs 0 ≤ A < B ≤ 1"),
        (f"{SEARCH} --omit 0.5:0.6:1", "write A:B"),
        (f"{SEARCH} --corrupt 0.5:0.6:0", "strength should be above 0"),
        (f"{SEARCH} --family my.py:fn", "needs a --space file"),
        (f"{SEARCH} --unet nowhere", "cannot read nowhere"),
        (f"{SEARCH} --weights nowhere", "give the network's as --unet"),
        ("reproduce table3", "did you mean 'table"),
        ("reproduce table2 --unscaled", "is for the sweeps"),
        ("reproduce table1 --corrupt 0.1:0.2", "table2 takes any number"),
        ("reproduce table1 --seeds 1", "--seeds 2 or more"),
        ("inspect --dataset mnist-5k --operator my.py:fn", "cannot read my.py"),
        ("export nowhere --out folder", "is not a model"),
        ("search --dataset mnsit", "did you mean 'mnist'"),
        ("compare --dataset mnist-5k --operator white", "nothing to compare"),
        ("compare --dataset mnist-5k --operator power_law:alpha=0", "nothing to compare"),
        ("train --dataset mnist-5k --operator power_law --out model", "needs a value for alpha"),
        ("sample nowhere -n 3 --out samples", "is not a model"),
        ("evaluate nowhere --dataset mnist-5k", "does not exist"),
        ("export --out folder", "holds no search yet"),
    ],
)
def test_one_line_names_the_fault_and_nothing_is_written(command, message, capsys, tmp_path):
    assert run(shlex.split(command)) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_dry_run_states_the_plan_and_does_nothing(capsys, tmp_path):
    assert (
        run(shlex.split("search --dataset wikiart --family power_law --preset standard --dry-run --json"))
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    plan = found["plan"]
    assert found["estimated_seconds"] > 3600
    assert "huggan/wikiart" in plan["downloads"]
    assert "rule out one of 3 %" in plan["confirm"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("from freqdiff.cli import run; run(['search', '--help'])", {"torch", "numpy", "ray", "mlflow"}),
        ("import freqdiff; freqdiff.load_operator('white').weights(4, 4)", {"ray", "mlflow", "optuna"}),
        ("import freqdiff.commands.inspect, freqdiff.commands.evaluate", {"matplotlib", "ray", "mlflow"}),
    ],
)
def test_little_is_loaded_for_little_work(code, heavy):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not heavy & set(loaded.split())


def test_nothing_is_printed_as_the_interpreter_ends():
    code = "import torchvision; from freqdiff.cli import main; main(['--version'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
