"""The report's folder and page, for each kind of result."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import freqdiff
from freqdiff.report.page import write_report
from freqdiff.report.tables import write_csv
from freqdiff.report.unfinished import page_without_verdict
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.protocol import ObjectiveProtocol
from tests.report.reading import assert_fits_a_journal, captions, tables, texts
from tests.report.results import CANDIDATE, OTHER_FAMILIES, TRIALS, WIN, comparison, result_of, trial_runs
from tests.stand_ins import without_ray
from tests.support import ROOT, tiny_settings
from tests.tracking.chosen_scores import TINY, ChosenScores

LOSS = [pair[::-1] for pair in WIN]


def written(result):
    write_report(result, [])
    return result.report.read_text()


@pytest.fixture(scope="module")
def result(protocol, tmp_path_factory):
    """A win among several families, recorded on a server whose address holds a password."""
    folder, server = tmp_path_factory.mktemp("win"), "https://me:secret@mlflow.example"
    result = result_of(protocol, folder, trials=TRIALS + OTHER_FAMILIES, tracking_uri=server, name="<b>mine")
    result.trials[-2] = replace(result.trials[-2], error=f"cannot reach {server}/api?token=secret")
    write_report(result, [])
    return result


@pytest.fixture(scope="module")
def page(result):
    return result.report.read_text()


def test_the_page_opens_on_the_decision_the_operator_and_how_to_load_it(result, page):
    assert texts(page, "h1") == [f"Train with {CANDIDATE}: it beats white noise."]
    assert texts(page[: page.index("<img")], "pre") == [CANDIDATE, result.loading_text]


def test_every_figure_has_a_caption_and_the_seeds_come_first(page):
    assert list(found := captions(page)) == ["confirmation", "samples", "noise", "forward", "trials"]
    assert "rules out a gain of 5 %" in found["confirmation"]
    assert len(set(found.values())) == 5


def test_the_tables_rank_the_families_and_mark_both_sides(page):
    families, trials = tables(page)
    assert families == [
        ["power_law", "5", "2", "4", "15.5"],
        ["exp_decay", "2", "0", "8", "17"],
        ["two_band", "1", "1", "–", "–"],
    ]
    assert [row for row in trials if row[3]] == [
        ["2", CANDIDATE, "16", "candidate"],
        ["0", "white", "21", "baseline"],
    ]
    assert [row[2] for row in trials] == [
        "15.5",
        "16",
        "17",
        "18",
        "21",
        "26",
        "diverged",
        "failed",
        "failed",
    ]


def test_names_and_errors_stay_text_and_no_file_holds_a_password(result, page):
    assert "<b>" not in page
    assert "Trial 3 diverged: no <b>luck</b>" in texts(page, "p")
    assert "Trial 7 failed: cannot reach https://mlflow.example/api" in texts(page, "p")
    assert not [path.name for path in result.report.parent.iterdir() if b"secret" in path.read_bytes()]


def test_every_pdf_has_truetype_fonts_and_fits_a_column(result):
    pdfs = list(result.report.parent.glob("*.pdf"))
    assert len(pdfs) == 6
    for pdf in pdfs:
        assert_fits_a_journal(pdf)


def test_the_overview_is_low_enough_to_share_a_screen(result):
    with Image.open(result.report.with_name("overview.png")) as overview:
        assert overview.height <= 280 and 3 * overview.height <= overview.width <= 1000


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_reads_on_a_phone_and_asks_nothing_of_the_network(result):
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        phone, requests = browser.new_page(viewport={"width": 390, "height": 844}, is_mobile=True), []
        phone.on("request", lambda request: requests.append(request.url))
        phone.goto(result.report.as_uri())
        assert requests == [result.report.as_uri()]
        assert phone.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
        for part in "h1", "pre", "img", "table":
            boxes = [element.bounding_box() for element in phone.locator(part).all()]
            assert all(box["x"] + box["width"] <= 390 for box in boxes), part
        assert all(image.bounding_box()["width"] >= 350 for image in phone.locator("img").all())
        assert phone.locator("img").first.bounding_box()["y"] < 600
        phone.locator("pre").last.click()
        assert phone.evaluate("getSelection().toString()").strip() == result.loading_text


def test_a_search_gives_a_line_that_loads_its_operator_anywhere(workplace, monkeypatch, tmp_path_factory):
    without_ray(monkeypatch, ChosenScores(), drawn=True)
    result = freqdiff.search("mnist-5k", "power_law", baseline="offset:strength=0.1", settings=TINY)
    page = result.report.read_text()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    exec(texts(page, "pre")[1], names := {})
    assert names["op"] == result.operator == result.candidate
    assert ["offset:strength=0.1", "baseline"] in [row[1::2] for row in tables(page)[0]]
    assert "samples" in captions(page)


def test_an_own_objective_that_loses_keeps_its_baseline_and_drops_stale_figures(result, tmp_path):
    shutil.copytree(result.report.parent, tmp_path / "report")
    own = ObjectiveProtocol("my_loss", "", tiny_settings(), None)
    page = written(result_of(own, tmp_path, [comparison(LOSS, metric="score")], best_spec=None))
    assert texts(page, "h1")[0].startswith("Train with white noise")
    exec(texts(page, "pre")[1], names := {})  # The registry was unreachable, so this reads the file.
    assert str(names["op"]) == texts(page, "pre")[0] == "white"
    assert list(captions(page)) == ["confirmation", "noise", "trials"]
    assert "32×32 is assumed" in captions(page)["noise"]
    assert not list(tmp_path.glob("report/samples.*"))


def test_an_unconfirmed_search_whose_baseline_diverged_says_so(protocol, tmp_path):
    trials = [("baseline", "white", "diverged"), TRIALS[2]]
    page = written(result_of(protocol, tmp_path, [], trials, samples={}))
    assert "was not confirmed" in page
    assert list(captions(page)) == ["noise", "forward", "trials"]
    assert "The baseline has no score" in captions(page)["trials"]


def test_a_comparison_opens_on_its_winners(protocol, tmp_path):
    duels = [comparison(), comparison(LOSS, ("power_law:alpha=1", "white"))]
    page = written(result := result_of(protocol, tmp_path, duels, trials=[]))
    assert texts(page, "h1") == [f"{CANDIDATE} beats white noise."]
    assert list(captions(page)) == ["confirmation", "samples", "noise", "forward"]
    for pdf in result.report.parent.glob("*.pdf"):
        assert_fits_a_journal(pdf)
    assert "No operator has been shown to beat" in replace(result, duels=duels[1:])._repr_html_()


@pytest.mark.parametrize(
    "outcomes", [[], ["running"], ["failed", "failed"], [21.0, "diverged", "running"]], ids=str
)
def test_a_search_without_a_verdict_shows_what_ran(outcomes):
    runs = trial_runs([(*trial[:2], outcome) for trial, outcome in zip(TRIALS, outcomes, strict=False)])
    page = page_without_verdict("mine", ["It <failed>.", "No s3://me:secret@host"], runs, "fid")
    assert texts(page, "p")[0] == "No s3://host"
    assert texts(page, "h1") == ["It <failed>."]
    shown = [re.sub(r"\.0$", "", str(outcome)).replace("running", "unfinished") for outcome in outcomes]
    assert [row[2] for table in tables(page) for row in table] == shown
    assert list(captions(page)) == (["trials"] if runs else [])


def test_the_runs_of_the_first_release_make_a_page():
    ledger = Ledger.read(next((ROOT / "tests/stored/version-1/searches").iterdir()))
    *_, trials, seeds = tables(
        page_without_verdict("old", ["No verdict."], list(ledger.runs.values()), "fid")
    )
    assert (len(trials), len(seeds)) == (5, 4)
    assert [row[1] for row in trials if row[3]] == ["white"]


def test_a_spreadsheet_runs_no_name_as_a_formula(tmp_path):
    write_csv(pa.table({"operator": ["=1+1.py:f", "white"], "@kid": [-1.5, None]}), tmp_path / "seeds.csv")
    rows = list(csv.reader(Path(tmp_path, "seeds.csv").read_text().splitlines()))
    assert rows == [["operator", "'@kid"], ["'=1+1.py:f", "-1.5"], ["white", ""]]
