"""The real UI in Chromium, as a new user meets it. One home, one server and one browser serve all."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

import freqdiff
from freqdiff import FreqdiffError, cli
from freqdiff.tracking.store import Store
from freqdiff.tracking.ui import free_port
from freqdiff.training.records import Report
from tests.browser import cells, chromium, column, copied, follow, in_view, new_page
from tests.servers import mlflow_server, wait_until
from tests.shell import Shell
from tests.stand_ins import scored, without_ray
from tests.support import ROOT
from tests.tracking import objectives
from tests.tracking.chosen_scores import FID, TINY

NAME, VERDICT, OPERATOR = "attributes.`Run Name`", "tags.`verdict`", "tags.`operator`"
TRIALS = 12  # more than MLflow charts by default
# This folder's name is text in Markdown, in HTML and in Python only if it is escaped for each.
HOME = "it's  `my` <b>runs &amp; @me $1"


class Curves:
    """Scores that fall to a bowl around α = -0.4. Two trials start best of all, and then diverge or fail."""

    def trial(self, run):
        if run.role == "trial" and run.number in (3, 4):
            state, error = ("diverged", "its score is nan") if run.number == 3 else ("failed", "no memory")
            yield Report(replace(run, state=state, step=2, curves={"fid": [(1, 5.0)]}, error=error))
            return
        report = scored(run, FID[run.operator.family] + (getattr(run.operator, "alpha", -0.4) + 0.4) ** 2)
        curves = {name: [(1, 2 * last), (2, last)] for name, [(_, last)] in report.run.curves.items()}
        yield Report(replace(report.run, step=2, curves=curves))


def raising(operator, seed):
    if not operator.is_white:
        raise FreqdiffError(objectives.HOSTILE)
    return 12.5


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, empty_database, inception_weights):
    shell = Shell(tmp_path_factory.mktemp("browser"))
    (home := shell.folder / HOME).mkdir()
    shutil.copy(empty_database, home)
    jobs = SimpleNamespace(shell=shell, home=home)
    options = {"home": home, "settings": TINY | {"confirm.seeds": 2}}
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch, Curves(), drawn=True)
        jobs.first = freqdiff.search("mnist-5k", "exp_decay", trials=2, **options)
        jobs.loser = freqdiff.search("mnist-5k", "radial", trials=2, **options)
        jobs.winner = freqdiff.search("mnist-5k", "power_law", trials=TRIALS, **options)
        jobs.comparison = freqdiff.compare("mnist-5k", ["power_law:alpha=-0.4"], **options)
        jobs.table = freqdiff.reproduce("table1", **options)
        without_ray(patch)
        with pytest.raises(FreqdiffError):
            objectives.search(raising, home, name="broken")
        jobs.own = objectives.search(objectives.bowl, home, name="own")
    yield jobs
    for command in shell.commands:
        command.end()


@pytest.fixture(scope="module")
def links(jobs):
    ui = jobs.shell.start(sys.executable, "-m", "freqdiff", "ui", "--home", jobs.home, "--port", 0, "--local")
    ui.wait_for(lambda: "Best operators" in ui.out.read_text())
    return dict(line.split(": ") for line in ui.out.read_text().splitlines())


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    yield lambda link: new_page(browser, link)
    for context in browser.contexts:
        context.close()


@pytest.fixture
def paste(tmp_path, monkeypatch):
    def paste(text):
        monkeypatch.chdir(tmp_path)
        exec(text, names := {})
        return names["op"]

    return paste


def open_run(page, name):
    cells(page, NAME).get_by_role("link", name=name).click()
    return page


def headline(page):
    return in_view(page.locator("p > strong").first)


def start_endless_search(jobs, home, **environment):
    command = [sys.executable, "-m", "tests.tracking.objectives", home]
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return jobs.shell.start(*command, PYTHONPATH=path, **environment)


def test_one_click_and_one_paste_lead_from_the_printed_link_to_the_operator(jobs, links, visit, tmp_path):
    winner = jobs.winner
    page = visit(links[winner.name])
    expect(headline(page)).to_contain_text(f"Train with {winner.operator}: it beats white noise.")
    pasted = subprocess.check_output(
        [sys.executable, "-c", f"{copied(page)}; print(op)"], cwd=tmp_path, text=True
    )
    assert pasted == f"{winner.candidate}\n"


def test_the_printed_link_ranks_one_searchs_trials_with_the_lost_ones_last(jobs, links, visit):
    page, winner = visit(links[jobs.winner.name]), jobs.winner
    expect(cells(page, NAME)).to_have_count(TRIALS)
    assert column(page, OPERATOR)[:-2] == [run.spec for run in winner.ranked_trials()]
    *verdicts, one, other = column(page, VERDICT)
    assert {one, other} == {"diverged", "failed"}
    assert (verdicts[-1], "better" in verdicts) == ("baseline", True)
    in_view(cells(page, VERDICT).filter(has_text="better").first)
    operator = in_view(cells(page, OPERATOR).filter(has_text=str(winner.candidate)).first)
    assert operator.evaluate(
        "cell => [cell, ...cell.querySelectorAll('*')].every(part => part.scrollWidth <= part.clientWidth)"
    )


def test_the_table_is_the_same_after_back_and_after_a_reload(jobs, links, visit):
    page = visit(links[jobs.winner.name])
    expect(cells(page, NAME)).to_have_count(TRIALS)
    page.locator('.ag-header-cell[col-id="metrics.`fid`"]').get_by_text("fid").click()
    wait_until(lambda: column(page, OPERATOR)[0] == "white")
    before = [column(page, name) for name in (OPERATOR, VERDICT, "metrics.`fid`")]
    assert set(before[1][-2:]) == {"diverged", "failed"}
    expect(open_run(page, "trial 0").get_by_text("About this run")).to_be_visible()
    for step in page.go_back, page.reload:
        step()
        expect(cells(page, VERDICT)).to_have_count(TRIALS)
        assert [column(page, name) for name in (OPERATOR, VERDICT, "metrics.`fid`")] == before


def test_the_charts_show_every_trials_curve(jobs, links, visit):
    page = visit(links[jobs.winner.name] + "&compareRunsMode=CHART")
    chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(
        has=page.get_by_title("fid", exact=True)
    )
    # MLflow draws each run twice, as its points and as their smoothed curve.
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2 * TRIALS)


def test_white_noise_is_at_alpha_0_when_the_trials_are_compared(jobs, links, visit):
    page = visit(links[jobs.winner.name])
    expect(cells(page, NAME)).to_have_count(TRIALS)
    page.locator(".ag-header-select-all input").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.locator(".parcoords").first).to_be_visible()
    axes = page.locator(".js-plotly-plot").first.evaluate(
        "plot => Object.fromEntries(plot.data[0].dimensions.map(axis => [axis.label, axis.values]))"
    )
    assert sorted(axes["alpha"]) == sorted(getattr(run.operator, "alpha", 0) for run in jobs.winner.trials)


def test_every_job_has_a_row_with_its_operator_verdict_and_score(jobs, links, visit):
    page = visit(links["Runs on mnist-5k"])
    expect(cells(page, NAME)).to_have_count(5)
    assert column(page, VERDICT) == ["-", "better", "better", "lost_to_best", "better"]
    operators = column(page, OPERATOR)
    assert operators[0].startswith("two_band:gamma_l=")
    assert operators[1:] == [
        "power_law:alpha=-0.4",
        *(str(s.candidate) for s in (jobs.winner, jobs.loser, jobs.first)),
    ]
    assert list(map(float, column(page, "metrics.`test_fid`"))) == pytest.approx(
        [10, 15, 15, 19, 17], rel=0.02
    )
    in_view(cells(page, "metrics.`test_fid`").first)


def test_a_searchs_page_fits_and_loads_what_that_search_chose(jobs, links, visit, paste):
    page = open_run(visit(links["Runs on mnist-5k"]), jobs.first.name)
    in_view(page.get_by_text("About this run"))
    expect(headline(page)).to_contain_text(f"Train with {jobs.first.candidate}")
    assert paste(copied(page)) == jobs.first.candidate  # although a later search holds `best`
    in_view(page.get_by_role("link", name="Registered model"))
    trials = follow(page, "Trials")
    assert column(trials, "tags.`search`") == [jobs.first.name] * 2


def test_the_report_is_one_click_away(jobs, links, visit):
    report = follow(visit(links[jobs.winner.name]), "Report").frame_locator("iframe")
    expect(report.get_by_text(f"Train with {jobs.winner.candidate}").first).to_be_visible()


def test_the_registry_shows_best_and_each_page_loads_its_operator(jobs, links, visit, paste):
    page, best = visit(links["Best operators"]), jobs.winner.candidate
    row = page.get_by_role("row").filter(has_text="mnist-5k")
    in_view(row.get_by_title("best", exact=True))
    expect(row).to_contain_text(f"best: {best}")
    row.get_by_role("link", name="mnist-5k").click()
    expect(headline(page)).to_contain_text(f"Train with {best}")
    assert paste(copied(page)) == best
    expect(page.get_by_title("candidate", exact=True)).to_have_count(1)
    page.get_by_role("link", name="Version 3").click()
    expect(page.get_by_text("beat white noise, but lost to @best")).to_be_visible()
    assert paste(copied(page)) == jobs.loser.candidate


def test_the_bare_address_and_a_breadcrumb_open_the_runs(jobs, links, visit):
    page = visit(links["Best operators"].partition("#")[0])
    expect(headline(page)).to_contain_text(f"Train with {jobs.own.candidate}")
    open_run(page, "trial 0")
    expect(page.get_by_text("About this run")).to_be_visible()
    page.locator('[class*="breadcrumb"]').get_by_role("link", name="bowl").click()
    expect(cells(page, VERDICT).first).to_be_visible()


def test_an_objectives_seeds_have_scores(jobs, links, visit):
    page = follow(visit(links["own"]), "Test seeds")
    expected = sorted(score for side in jobs.own.sides for score in side.scores)
    assert list(map(float, column(page, "metrics.`test_score`"))) == pytest.approx(expected)


def test_the_cells_of_an_experiments_table_stand_apart(jobs, links, visit):
    page = open_run(visit(links["Runs on mnist-5k"]), "table1")
    row = in_view(page.locator("tbody tr", has_text="baseline").first)
    ink = row.locator("td").evaluate_all(
        """cells => cells.map(cell => {
            const range = new Range(), text = cell.firstChild;
            range.setStart(text, 0);
            range.setEnd(text, text.data.trimEnd().length);
            return range.getBoundingClientRect().toJSON();
        })"""
    )
    assert ink[1]["left"] - ink[0]["right"] > 10


def test_a_failed_search_gives_its_cause_as_text_and_a_report_of_what_ran(jobs, links, visit):
    page = visit(links["broken"])
    expect(headline(page)).to_have_text("Failed:")
    description = page.locator("p", has_text="Failed:")
    expect(description).to_contain_text(objectives.HOSTILE)
    assert not description.locator('img, em, a:not([href^="#"])').count()
    report = follow(page, "Report of what ran").frame_locator("iframe")
    expect(report.get_by_role("row", name="0 white")).to_contain_text("12.5")
    expect(report.get_by_text("It ended in an error")).to_contain_text(objectives.HOSTILE)


def test_a_running_search_shows_its_progress_and_then_that_it_was_killed(jobs, links, visit):
    search = start_endless_search(jobs, jobs.home)
    client = Store.of(jobs.home).connect()

    def describes(text):
        found = client.get_experiment_by_name("stuck")
        return found and text in found.tags.get("mlflow.note.content", "") and found

    experiment = search.wait_for(lambda: describes("1 of 3"))
    page = visit(links["own"].partition("#")[0] + f"#/experiments/{experiment.experiment_id}")
    open_run(page, "endless")
    expect(page.get_by_text("About this run")).to_be_visible()
    progress = re.compile(
        r"Running. Searching: 1 of 3 runs done, .* left.\s*Best so far: white, with SCORE 12.5"
    )
    in_view(page.locator("p", has_text=progress))
    search.end()
    wait_until(lambda: describes("Killed"))
    page.reload()
    in_view(page.locator("p", has_text="Killed before it finished. To resume it, run the same command"))


def test_the_server_still_refuses_other_hosts_names(links):
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(links["own"].partition("#")[0], headers={"Host": "elsewhere.example"}))


def test_a_search_on_a_tracking_server_prints_a_link_that_leads_to_its_operator(
    visit, paste, tmp_path, empty_database, monkeypatch, capsys
):
    shutil.copy(empty_database, tmp_path / "server.db")
    with mlflow_server(tmp_path, port := free_port(0)):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
        without_ray(monkeypatch)
        result = objectives.search(objectives.bowl, tmp_path / "home", name="remote")
        assert cli.run(["ui", "--home", str(tmp_path / "home"), "--local"]) == 0
        out, err = capsys.readouterr()
        assert "secret" not in out + err
        monkeypatch.delenv("MLFLOW_TRACKING_URI")

        link = re.search(r"In MLflow: (\S+)", err)[1]
        assert out.startswith(f"remote: {link}\n")
        page = visit(link)
        expect(page.locator("p > strong").first).to_contain_text(f"Train with {result.candidate}")
        assert column(page, VERDICT)[0] == "better"
        # MLflow's own server cuts the description short, and it takes a triple click to select a line.
        page.locator('[data-component-id="mlflow.experiment.metadata_editor.expand_button"]').click()
        text = copied(page, clicks=3)
        assert ("secret" not in text, paste(text)) == (True, result.candidate)

        page.get_by_role("button", name="Override saved view").click()
        expect(open_run(page, "trial 0").get_by_text("About this run")).to_be_visible()
        page.go_back()
        assert column(page, VERDICT)[0] == "better"
