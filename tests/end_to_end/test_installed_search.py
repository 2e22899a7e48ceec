"""One search, from the wheel, on a machine with no network and no cache; then all that users do with it."""

import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import freqdiff
from freqdiff.cli import run
from freqdiff.tracking.store import Store
from tests.support import ROOT


@pytest.fixture(scope="module")
def search(module_shell):
    folder = module_shell.folder
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", folder / "site", ROOT], check=True)
    assert run(["fetch", "--to", str(folder / "fetched"), "--dataset", "mnist-5k"]) == 0

    def search():
        return module_shell.search(
            *("--family", "power_law", "--data-dir", "fetched"),
            program=(folder / "site/bin/freqdiff", "search"),
            prefix=module_shell.traced(),
            PYTHONPATH=str(folder / "site"),
            HF_HOME=str(folder / "empty"),
            FREQDIFF_CACHE=str(folder / "cache"),
        )

    return search


@pytest.fixture(scope="module")
def first(search):
    command = search()
    command.result()
    return command


@pytest.fixture(scope="module")
def result(first):
    return first.result()


def test_the_result_is_one_json_object(result):
    assert [(trial["number"], trial["state"]) for trial in result["trials"]] == [
        (n, "complete") for n in range(3)
    ]
    assert result["trials"][0]["operator"] == "white"
    assert all(trial["fid"] > result["real_images"]["validation"] for trial in result["trials"])
    assert result["candidate"] in [trial["operator"] for trial in result["trials"][1:]]
    assert result["best"] == result["operator"]
    assert result["operator"] == (result["candidate"] if result["verdict"] == "better" else "white")
    assert len(result["duels"][0]["challenger"]["scores"]) == 2


def test_the_terminal_shows_plan_progress_and_result_and_nothing_of_rays(first):
    text = first.err.read_text()
    assert re.match(
        r"Plan\n.*downloads +none.*trial 0: white.* left.*Best trials.*Verdict.*freqdiff ui", text, re.S
    )
    assert not re.search(r"INFO|WARNING|note:|pid=|Traceback", text)


def test_it_stayed_on_loopback(result, module_shell):
    assert module_shell.addresses() == {"127.0.0.1"}


def test_the_record(result, module_shell):
    client = Store.of(module_shell.home).connect()
    *children, parent = client.search_runs(["1"], order_by=["start_time DESC"])
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 7
    assert parent.data.tags["verdict"] == result["verdict"]
    files = {file.path for file in client.list_artifacts(parent.info.run_id)}
    assert {"report.html", "overview.png", "forward.png", "trials.parquet", "operator.json"} <= files

    trial = next(child for child in children if child.info.run_name.startswith("trial 1"))
    assert trial.data.params["operator"] == result["trials"][1]["operator"]
    assert trial.data.metrics["fid"] == result["trials"][1]["fid"]
    assert {"kid", "precision", "recall", "spectrum_error", "worst_final_snr"} <= set(trial.data.metrics)
    lengths = [len(client.get_metric_history(trial.info.run_id, name)) for name in ("loss", "fid")]
    assert lengths == [12, 2]
    assert {file.path for file in client.list_artifacts(trial.info.run_id)} == {
        "images",
        "samples.png",
        "weights.png",
    }
    assert not module_shell.checkpoints()


def test_a_finished_search_just_prints_its_result(search, result):
    again = search()
    assert again.result() == result
    assert "to go" not in again.err.read_text()


def test_the_operator_loads_from_another_folder(result, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", result["tracking_uri"])
    assert (
        str(freqdiff.load_operator(result["model_uri"].replace("@best", "@candidate"))) == result["candidate"]
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_best_operator_is_three_clicks_into_the_ui(result, module_shell):
    ui = module_shell.start(sys.executable, "-m", "freqdiff", "ui", "--port", 0)
    link = ui.wait_for(lambda: re.search(r"Runs on mnist-5k: (\S+)\n", ui.out.read_text()))[1]
    # The browser can resolve no name, so it reaches nothing but the server.
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        page.set_default_timeout(90_000)
        page.goto(link)
        expect(page.get_by_role("link", name=result["name"])).to_be_visible(timeout=90_000)
        page.get_by_role("link", name="Model registry").click()
        page.get_by_role("button", name="Try it now").click()  # MLflow's welcome, shown once
        page.get_by_role("link", name="mnist-5k-32px").click()
        expect(page.get_by_text("Best operator for mnist-5k")).to_contain_text(result["best"], timeout=90_000)
        for name in "weights", "samples":
            picture = page.locator(f'img[src$="{name}.png"]')
            expect(picture).to_be_visible()
            page.wait_for_function("image => image.naturalWidth > 100", arg=picture.element_handle())
    ui.process.terminate()
    assert (ui.wait(), ui.survivors()) == (130, [])
