import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import InputError, PowerLaw, TwoBand, load_operator, save_operator
from tests.support import every_family


@every_family
def test_text_and_json_give_the_operator_back(operator, tmp_path):
    save_operator(operator, tmp_path / "op.json")
    assert load_operator(str(tmp_path / "op.json")) == operator
    assert load_operator(str(operator)) == replace(operator, table=None)


@given(gamma_l=st.floats(0, 1), gamma_h=st.none() | st.floats(0, 9), gain=st.floats(1e-9, 1e20))
def test_text_loses_no_digit(gamma_l, gamma_h, gain):
    operator = TwoBand(gamma_l, gamma_h, gain=gain)
    assert load_operator(str(operator)) == operator


def test_text_leaves_defaults_out():
    assert str(TwoBand(0.7)) == "two_band:gamma_l=0.7"
    assert str(load_operator(" power_law: dc_gain = 2.0, alpha = −5e-1 ")) == "power_law:alpha=-0.5,dc_gain=2"


def test_version_1_opens_as_an_editor_saves_it(tmp_path):
    stored = {"format": "freqdiff-operator", "version": 1, "family": "power_law", "parameters": {"alpha": -1}}
    (tmp_path / "op.json").write_text(json.dumps(stored, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert load_operator(tmp_path / "op.json") == PowerLaw(-1)
    (tmp_path / "op.json").write_text(json.dumps(stored | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade freqdiff"):
        load_operator(tmp_path / "op.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("powerlaw:alpha=1", "did you mean 'power_law'"),
        ("power_law", "needs a value for alpha"),
        ("power_law:alpah=1", "did you mean 'alpha'"),
        ("power_law:alpha=0,5", "not NAME=NUMBER"),
        ("power_law:alpha=1,alpha=2", "alpha twice"),
        ("missing.json", "cannot read missing.json"),
        ("models:/name", "not a model URI"),
        ("models:/name@best", "no MLflow record"),
    ],
)
def test_bad_text_names_the_cause(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_operator(text)
    assert not list(tmp_path.iterdir())
