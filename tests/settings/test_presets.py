import re

import pytest

from freqdiff import InputError
from freqdiff.schema import parse_yaml
from freqdiff.settings.presets import (
    PRESETS,
    flatten,
    override,
    parse_assignments,
    preset_settings,
    read_settings_file,
)
from tests.support import ROOT


def typed(*assignments):
    return override(preset_settings("quick"), parse_assignments(assignments))


def test_values_are_read_as_people_type_them():
    settings = typed("train.lr=1e-3", "train.steps=1e4", "network.widths=[8, 16]", "data.size=32x48")
    assert (settings.train.lr, settings.train.steps) == (0.001, 10_000)
    assert (settings.network.widths, settings.data.size) == ((8, 16), (32, 48))


def test_a_file_may_nest_or_dot_its_keys(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(
        "train:\n  lr: 1e-3\neval.samples: 50\nconfirm:\n  # seeds: 9\n", "utf-8-sig", newline="\r\n"
    )
    assert override(preset_settings("quick"), read_settings_file(path)) == typed(
        "train.lr=0.001", "eval.samples=50"
    )


def test_presets_choose_their_confirmation():
    chosen = [
        (s.confirm.margin, s.confirm.control_trials > 0)
        for s in map(preset_settings, ["quick", "standard", "paper"])
    ]
    assert chosen == [(0.1, False), (0.03, True), (0.03, True)]


@pytest.mark.parametrize("change", ["search.trials=99", "confirm.seeds=9", "run.budget=1h", "run.cores=1"])
def test_how_much_and_where_are_no_part_of_a_score(change):
    assert typed(change).scored() == typed().scored() != typed("train.batch=3").scored()


def test_the_reference_has_every_setting_with_its_value_under_each_preset():
    page = (ROOT / "docs/reference/settings.md").read_text()
    rows = re.findall(r"^\| `([a-z_.]+)` \| `(.*?)` \| `(.*?)` \| `(.*?)` \|", page, re.M)
    for column, preset in enumerate(PRESETS, 1):
        documented = sorted((row[0], parse_yaml(row[column], row[0])) for row in rows)
        assert documented == sorted(flatten(preset_settings(preset).model_dump(mode="json")).items())


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", "90 min", "1H 30M", "5400s"])
def test_a_budget_is_read_as_people_write_it(text):
    assert typed(f"run.budget={text}").run.budget_seconds == 5400


@pytest.mark.parametrize("text", ["90", "0m", "-5m", "1:30", "3 months", "soon"])
def test_a_budget_without_a_clear_unit_is_refused(text):
    with pytest.raises(InputError, match="write a time with its unit"):
        typed(f"run.budget={text}")


def test_the_settings_file_of_an_earlier_report_still_loads():
    assert typed("launcher=inline") == typed()
