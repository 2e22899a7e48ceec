"""`list`, `--version`, and a result in pandas, Optuna and Jupyter."""

import shutil
import subprocess
import sys
import tomllib
from functools import partial

import matplotlib
import pytest

import freqdiff
from freqdiff import cli
from tests.stand_ins import scored, without_ray
from tests.support import ROOT, TINY, as_json, example


class Bowl:
    def trial(self, run):
        yield scored(run, 10 + 20 * (run.operator.parameters.get("alpha", 0) + 0.5) ** 2)


@pytest.fixture
def search(workplace, monkeypatch):
    without_ray(monkeypatch, Bowl())
    return partial(freqdiff.search, trials=6, settings=TINY | {"confirm": {}})


def test_list_gives_each_jobs_verdict_or_state(search, capsys):
    assert as_json("list") == {"jobs": []}
    result = search("mnist-5k", "power_law", name="found")
    operators = ["white", "power_law:alpha=-0.5", "power_law:alpha=0.5"]
    freqdiff.compare("mnist-5k", operators, name="compared", seeds=4, settings=TINY)
    folder = result.report.parents[1]
    shutil.copytree(folder, folder.with_name("stopped"), ignore=shutil.ignore_patterns("report"))
    shutil.copytree(folder, folder.with_name("broken"))
    (folder.with_name("broken") / "search.json").write_text("{")

    jobs = {job["name"]: job for job in as_json("list")["jobs"]}
    states = {"found": "finished", "compared": "finished", "stopped": "unfinished", "broken": "damaged"}
    assert {name: job["state"] for name, job in jobs.items()} == states
    [tested] = jobs["found"]["comparisons"]
    assert (tested["verdict"], tested["operator"]) == ("better", result.candidate_spec)
    assert [tested["verdict"] for tested in jobs["compared"]["comparisons"]] == ["better", "worse"]
    assert float(jobs["compared"]["comparisons"][0]["change"].split()[0]) == pytest.approx(-33.3, abs=1)
    capsys.readouterr()
    assert cli.run(example("how-to/explore.md", "sh", 0).split()[1:]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("found"))
    assert row.split()[3:6] == ["better", result.candidate_spec, "white"]


def test_list_reads_what_an_earlier_release_stored(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/591bc75.tar.xz", tmp_path, filter="data")
    homes = {
        path.parents[2] for root in (tmp_path, ROOT / "tests/stored") for path in root.rglob("search.json")
    }
    jobs = [job for home in homes for job in as_json("list", "--home", home)["jobs"]]
    assert "damaged" not in {job["state"] for job in jobs}
    assert sum(bool(job["comparisons"]) for job in jobs) >= 2


def test_version_and_list_import_no_torch(tmp_path):
    script = (
        "import sys; from freqdiff import cli; cli.run(['--version']); cli.run(['list']); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    version, listed, modules = done.stdout.splitlines()
    assert version == "freqdiff " + tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert listed.startswith("There is no search")
    assert "torch" not in modules.split()


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_the_how_to_plots_the_trials(search, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(freqdiff, "search", search)
    exec(example("how-to/explore.md", "python", 0), names := {})
    result, trials, study = names["result"], names["trials"], names["study"]
    assert list(trials.fid) == [run.fid for run in result.trials]
    assert study.best_value == trials.fid.min()
    assert study.best_params["alpha"] == trials.alpha[study.best_trial.user_attrs["number"]]
    assert len(study.trials) == len(trials) - 1


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_study_of_several_families_plots_too(search):
    from optuna.visualization.matplotlib import plot_optimization_history, plot_slice

    matplotlib.use("agg")
    study = search("mnist-5k", "power_law,exp_decay").to_optuna()
    assert {"family", "power_law.alpha", "exp_decay.beta"} <= {
        name for t in study.trials for name in t.params
    }
    assert plot_optimization_history(study).has_data()
    assert all(plot.has_data() for plot in plot_slice(study))


def test_a_notebook_shows_the_decision_and_keeps_names_as_text(search):
    result = search("mnist-5k", "power_law", home="<i>")
    html = result._repr_html_()
    assert f"Train with {result.candidate_spec}" in html
    assert "data:image/png;base64" in html
    assert "&lt;i&gt;" in html
    assert "<style" not in html
