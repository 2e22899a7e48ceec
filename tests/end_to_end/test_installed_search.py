"""One search, from the wheel, on a machine with no network and no cache; then all that users do with it."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import freqdiff
from freqdiff.cli import run
from freqdiff.tracking.store import Store
from tests.browser import chromium, copied, follow, new_page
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


def test_the_installed_ui_opens_on_the_decision_and_leads_to_its_pictures(result, module_shell):
    site = module_shell.folder / "site"
    ui = module_shell.start(site / "bin/freqdiff", "ui", "--port", 0, PYTHONPATH=str(site))
    link = ui.wait_for(lambda: re.search(r"http\S+(?=\n)", ui.out.read_text()))[0]
    with chromium() as browser:
        page = new_page(browser, link)
        assert result["model_uri"] in copied(page)
        page = follow(page, "Registered model")
        expect(page.locator("strong").first).to_contain_text(result["best"])
        for name in "weights", "samples":
            picture = page.locator(f'img[src$="{name}.png"]')
            expect(picture).to_be_visible()
            page.wait_for_function("image => image.naturalWidth > 100", arg=picture.element_handle())
    ui.process.terminate()
    assert (ui.wait(), ui.survivors()) == (130, [])
