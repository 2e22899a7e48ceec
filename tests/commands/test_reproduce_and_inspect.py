import csv
from pathlib import Path

import pytest
import torch

import freqdiff
from freqdiff.noise.grid import band
from freqdiff.tracking.store import Store
from tests.support import TINY, as_json


def test_table_2_trains_resumes_and_is_recorded(workplace):
    command = "reproduce", "table2", "--corrupt", "0.5:0.6", "--seeds", 2, "--settings", "tiny.yaml"
    result = as_json(*command, "--out", "out")
    assert len({(run.group, run.seed) for run in workplace}) == len(workplace) == 6
    assert {"table2.md", "table2.csv", "figure4.png", "seeds.csv", "repeat.sh"} <= {
        Path(f).name for f in result["files"]
    }
    (row,) = csv.DictReader(Path("out/table2.csv").read_text().splitlines())
    seeds = [r for r in csv.DictReader(Path("out/seeds.csv").read_text().splitlines()) if r["control_fid"]]
    assert float(row["control_fid"]) == pytest.approx(sum(float(r["control_fid"]) for r in seeds) / 2)
    assert len({row[f"{method}_fid"] for method in ("white", "omit", "omit_refill", "control")}) == 4
    assert "| 3.364 ± 0.0063 |" in Path("out/table2.md").read_text()

    assert as_json(*command)["rows"] == result["rows"]
    assert len(workplace) == 6
    client = Store.of().connect()
    runs = client.search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 7
    assert "table2.csv" in [file.path for file in client.list_artifacts(runs[-1].info.run_id)]


def test_figure_2_shows_where_each_noise_falls(workplace):
    result = freqdiff.reproduce("figure2")
    low, high = result.rows[3], result.rows[-3]
    assert low["low_t_999"] > 2 * low["white_t_999"] > 20 * low["high_t_999"]
    assert high["high_t_999"] > high["white_t_999"] > 10 * high["low_t_999"]
    assert (result.folder / "figure2.png").exists()
    assert not workplace


def test_omitting_alone_scores_both_sides_without_the_band_and_says_so(workplace):
    trained = freqdiff.train("mnist-5k", "white", "model", omit="0.5:0.6", recipe="spectral", settings=TINY)
    assert "both sides without the band 0.5:0.6" in trained.measured
    assert "both sides without the band" in freqdiff.evaluate("model", "mnist-5k").measured

    def power_in_band(**settings):
        coefficients = torch.fft.fft2(freqdiff.sample("model", 4, settings=settings).double())
        return (coefficients.abs() ** 2 * band(0.5, 0.6, 32, 32)).sum()

    assert power_in_band() > 3 * power_in_band(**{"band.refill": False})


def test_inspect_names_the_band_to_omit_and_the_operator_that_a_search_tries_first(workplace):
    flags = "--dataset", "mnist-5k", "--recipe", "spectral", "--settings", "tiny.yaml"
    seen = as_json(
        "inspect", *flags, "--corrupt", "0.4:0.5", "--operator", "power_law:alpha=2", "--out", "look"
    )
    assert [float(edge) for edge in seen["omit"].split(":")] == pytest.approx([0.4, 0.5], abs=0.03)
    assert seen["drowns_at"][1] is None
    assert seen["drowns_at"][-1] < 20
    assert seen["worst_final_snr"] > 1
    assert Path("look/inspection.png").exists()

    suggested = as_json("inspect", *flags)["suggestions"]
    found = as_json(
        "search", *flags, "--family", "data_matched,time_varying", "--trials", 3, "--set", "confirm.seeds=0"
    )
    assert {trial["operator"] for trial in found["trials"][1:]} < set(suggested)
    assert {trial["state"] for trial in found["trials"]} == {"complete"}
