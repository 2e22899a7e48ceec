"""Commands say and show what they read, and the Python functions take data in memory."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import freqdiff
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
from freqdiff.report.contact_sheet import CAPTION_PIXELS, GAP_PIXELS, TILE_PIXELS
from tests.support import TINY, as_json

STEP = TILE_PIXELS + GAP_PIXELS


@pytest.fixture
def pictures():
    return np.random.default_rng(0).integers(7, 201, (120, 3, 8, 8), dtype=np.uint8)


def tile(sheet, row, column, caption=0):
    """The 8×8 pixels in one place of a contact sheet, as (C, H, W)."""
    top, left = GAP_PIXELS + row * (STEP + caption), GAP_PIXELS + column * STEP
    pixels = np.asarray(Image.open(sheet))[top : top + TILE_PIXELS, left : left + TILE_PIXELS]
    return pixels[:: TILE_PIXELS // 8, :: TILE_PIXELS // 8].transpose(2, 0, 1)


def test_a_dry_run_describes_and_draws_the_pictures(workplace, pictures, capsys):
    np.save("mine.npy", pictures)
    found = as_json("reproduce", "figure2", "--dataset", "mine.npy", "--dry-run")
    assert [found["plan"][topic] for topic in ("images", "shape", "kind", "range")] == [
        "120: 72 train, 24 validation, 24 test",
        "8×8, 3 channels",
        "8-bit colour pictures",
        "7 to 200",
    ]
    assert [found["images"][key] for key in ("count", "shape", "range")] == [120, [3, 8, 8], [7, 200]]
    assert found["contact_sheet"] in capsys.readouterr().err
    train = prepare(find_source("mine.npy", DataSettings())).train
    for number in 0, 13, 63:
        assert np.array_equal(tile(found["contact_sheet"], *divmod(number, 8)), train[number])


def test_a_dry_run_that_has_not_seen_the_images_claims_nothing(workplace):
    found = as_json("inspect", "--dataset", "wikiart", "--dry-run")
    assert (found["images"], found["contact_sheet"], "range" in found["plan"]) == (None, None, False)


def test_inspect_shows_values_in_their_units_and_each_channel(workplace, capsys):
    values = np.random.default_rng(0).uniform(1e6, 1e6 + 1, (60, 4, 8, 8))
    values[:, 1, :, :4] += 5
    values[:, 2] = 1e6 + 0.5
    values[17, 0, 0, 0], values[3, 1, 0, 0] = 1e6 - 2.5, 1e6 + 7.25
    np.save("fields.npy", values)
    found = as_json("inspect", "--dataset", "fields.npy", "--out", "look", "--set", "data.axes=NCHW")
    assert found["images"]["range"] == pytest.approx([1e6 - 2.5, 1e6 + 7.25], abs=1e-3)
    said = capsys.readouterr().err
    assert "999997.5 to 1000007.25" in said and "values, stored as float64" in said
    assert found["contact_sheet"] == str(Path("look/contact-sheet.png").absolute())
    halves, flat = (tile(found["contact_sheet"], 2, 4 + channel, CAPTION_PIXELS) for channel in (1, 2))
    assert halves[..., :4].min() > 150 > 60 > halves[..., 4:].max()
    assert not flat.any()


def test_a_range_shows_no_rounding_error(workplace, pictures):
    found = freqdiff.inspect(pictures - 7, settings={"data.kind": "values"}, dry_run=True)
    assert found.plan["range"] == "0 to 193"


def test_each_tile_is_captioned_with_its_own_class(workplace, pictures):
    labels = np.arange(120) % 2
    pictures[:, 0, 0, 0] = labels
    data = TensorDataset(torch.from_numpy(pictures), torch.from_numpy(labels))
    found = freqdiff.inspect(data, settings={"data.labels": True})
    sheet, captions = np.asarray(Image.open(found.contact_sheet)), set()
    for column in range(8):
        caption = sheet[STEP : STEP + CAPTION_PIXELS, column * STEP : (column + 1) * STEP]
        captions.add((tile(found.contact_sheet, 0, column)[0, 0, 0], caption.tobytes()))
    assert len(captions) == len(dict(captions)) == len(set(dict(captions).values())) == 2
    assert found.images.classes == ["0", "1"]


def test_a_comparison_on_a_tensor_resumes_and_its_repeat_file_names_the_same_job(workplace, pictures, capsys):
    def compare():
        return freqdiff.compare(torch.tensor(pictures), ["power_law:alpha=-1"], settings=TINY).as_json()

    first, trained = compare(), len(workplace)
    assert "120: 72 train" in capsys.readouterr().err
    assert (compare()["duels"], len(workplace)) == (first["duels"], trained)
    report = Path(first["report"]).parent
    words = shlex.split((report / "repeat.sh").read_text().split("&& freqdiff ")[1])[:-2]
    again = as_json(*words, report / "settings.yaml", "--set", "run.device=cpu", "--set", "run.cores=1")
    assert (again["name"], len(workplace)) == (first["name"], trained)


def test_the_other_functions_take_data_in_memory(workplace, pictures):
    np.save("mine.npy", pictures)
    data = TensorDataset(torch.from_numpy(pictures))
    freqdiff.train(data, "white", "model", settings=TINY)
    assert freqdiff.evaluate("model", "mine.npy").held_out
    scores = freqdiff.evaluate(pictures[:20], data, settings=TINY)
    assert scores.fid == pytest.approx(
        freqdiff.Judge(data, settings=TINY)._scorers["test"].score(pictures[:20])["fid"]
    )
    assert freqdiff.reproduce("figure2", pictures).rows == freqdiff.reproduce("figure2", "mine.npy").rows
    assert freqdiff.search(pictures, "power_law", settings=TINY, dry_run=True).images.count == 120
    matched = [freqdiff.load_operator("data_matched:k=0.5", images=each) for each in (data, pictures)]
    assert matched[0].table.fingerprint == matched[1].table.fingerprint
