"""Searches against a user's own baseline, and over settings beside the operator."""

import json
import math
import shlex
from pathlib import Path

import pytest

import freqdiff
from freqdiff import PowerLaw, White
from freqdiff.noise.serialization import parse_operator
from freqdiff.tracking.ledger import Ledger
from tests.stand_ins import scored, without_ray
from tests.support import TINY, as_json, example, refusal

UNTIL_DECIDED = TINY | {"confirm": {}, "search": {}}
TUNING = "how-to/tune-settings.md"


class ByNoise:
    def __init__(self, **fids):
        self.fids = fids

    def trial(self, run):
        yield scored(run, self.fids.get(run.operator.family, 20))


class ByLearningRate:
    """The usual rate of 0.007 suits only shaped noise. At its own best rate, white scores `white`."""

    def __init__(self, white):
        self.white = white

    def trial(self, run):
        best_rate, fid = (0.02, self.white) if run.operator.family == "white" else (0.007, 10)
        rate = dict(run.operator.settings).get("train.lr", 0.007)
        yield scored(run, fid * (1 + math.log(rate / best_rate) ** 2))


def typed(page, number):
    return as_json(*shlex.split(example(page, "sh", number))[1:], "--settings", "tiny.yaml")


@pytest.fixture
def space(workplace):
    Path("space.yaml").write_text(example(TUNING, "yaml", 0))
    return "space.yaml"


def test_beating_white_noise_is_not_enough_against_a_better_baseline(workplace, monkeypatch):
    done = without_ray(monkeypatch, ByNoise(power_law=15, offset=10))
    plain = freqdiff.search("mnist-5k", "power_law", trials=3, settings=UNTIL_DECIDED)
    done.clear()
    result = freqdiff.search(
        "mnist-5k", "power_law", trials=3, baseline="offset:strength=0.1", settings=UNTIL_DECIDED
    )
    assert (plain.verdict, result.verdict) == ("better", "worse")
    assert "white" not in {run.spec for run in done}
    assert result.trials[0].spec == result.duels[0].rival.operator == "offset:strength=0.1"
    assert result.operator == freqdiff.load_operator(result.model_uri) == freqdiff.Offset(0.1)
    assert freqdiff.load_operator(plain.model_uri) == plain.candidate
    assert "Train with your baseline (offset:strength=0.1)" in repr(result)
    assert result.nearest_offsets == {}

    done.clear()
    words = shlex.split(result.report.with_name("repeat.sh").read_text().split("&&")[1])[1:-1]
    home = Path("freqdiff-runs").absolute()
    monkeypatch.chdir(result.report.parent)
    assert as_json(*words, "--home", home, "--set", "run.cores=1")["name"] == result.name
    assert not done


def test_a_winner_displaces_the_baseline_and_names_its_nearest_offset(workplace, monkeypatch, capsys):
    without_ray(monkeypatch, ByNoise(offset=10, power_law=15))
    found = freqdiff.search("mnist-5k", "offset", trials=3, baseline=PowerLaw(-0.5), settings=UNTIL_DECIDED)
    assert found.verdict == "better"
    assert freqdiff.load_operator(found.model_uri) == found.candidate
    assert len(found.duels) == 1
    nearest = found.as_json()["nearest_offsets"][found.candidate_spec]
    assert nearest == pytest.approx({"strength": found.candidate.strength, "captured": 1}, rel=0.06)
    assert f"--noise_offset {nearest['strength']:g}," in capsys.readouterr().err


def test_a_baseline_from_another_size_or_other_data_keeps_its_weights(workplace, monkeypatch):
    without_ray(monkeypatch, ByNoise(data_matched=10))
    carried = "power_law:alpha=-1,size=16x16,carry=pixel"
    for _ in range(2):
        result = freqdiff.search("mnist-5k", "data_matched", trials=2, baseline=carried, settings=TINY)
        assert [duel.rival.operator for duel in result.duels] == [carried]
        assert result.baseline.size == (16, 16)
    flat = result.candidate.fixed_at((32, 32))
    other = freqdiff.DataMatched(flat.k).fixed_at((32, 32), 1 + flat.table.values[None])
    result = freqdiff.search("mnist-5k", "data_matched", trials=2, baseline=other, settings=TINY)
    assert result.baseline.table == other.table != result.candidate.table


def test_the_offset_how_to(workplace):
    Path("tiny.yaml").write_text(json.dumps(TINY | {"network.unshuffle": 1}))
    compared = typed("how-to/offset-noise.md", 0)
    assert compared["duels"][0]["rival"]["operator"] == "white"
    searched = typed("how-to/offset-noise.md", 1)
    assert searched["baseline"] == searched["duels"][0]["rival"]["operator"] == "offset:strength=0.1"
    assert searched["protocol"]["eval"]["sampler"] == "stock"
    freqdiff.train("mnist-5k", searched["model_uri"], "model", settings="tiny.yaml")
    assert json.loads(Path("model/model.json").read_text())["settings"]["eval"]["sampler"] == "stock"


def test_compare_tests_white_noise_against_a_named_baseline(workplace, monkeypatch):
    without_ray(monkeypatch, ByNoise(offset=10))
    [duel] = freqdiff.compare("mnist-5k", ["white"], baseline="offset:strength=0.1", settings=TINY).duels
    assert duel.specs == ("white", "offset:strength=0.1")


@pytest.mark.parametrize(("white", "verdict"), [(9, "worse"), (14, "better")])
def test_a_lucky_learning_rate_is_no_win_for_the_noise(space, monkeypatch, white, verdict):
    without_ray(monkeypatch, ByLearningRate(white))
    result = freqdiff.search("mnist-5k", space=space, settings=UNTIL_DECIDED)
    assert [run.operator.family for run in result.trials] == ["white", "power_law"] * 8
    assert [dict(run.operator.settings) for run in result.trials[:2]] == [{"train.lr": 0.007}] * 2
    assert dict(result.baseline.settings)["train.lr"] == pytest.approx(0.02, rel=0.2)
    assert result.verdict == verdict
    expected = result.candidate if verdict == "better" else result.baseline
    assert (
        freqdiff.load_operator(result.model_uri) == freqdiff.load_operator(result.operator_file) == expected
    )
    assert parse_operator(str(expected)) == expected


def test_a_newly_tuned_baseline_is_a_new_test(space, monkeypatch):
    class OneGoodOperator(ByLearningRate):
        def trial(self, run):
            if run.operator.is_white:
                yield from super().trial(run)
            else:
                yield scored(run, 5 if run.role == "confirm" or run.number == 1 else 50)

    without_ray(monkeypatch, OneGoodOperator(10))
    first, second = (freqdiff.search("mnist-5k", space=space, trials=n, settings=TINY) for n in (2, 10))
    assert first.candidate == second.candidate
    assert first.baseline != second.baseline
    looks = Ledger.read(second.report.parents[1]).looks
    assert [(look.number, look.baseline) for look in looks] == [
        (1, first.baseline_spec),
        (2, second.baseline_spec),
    ]


def test_controls_train_with_the_baselines_settings(space, monkeypatch):
    done = without_ray(monkeypatch, ByLearningRate(30))
    settings = UNTIL_DECIDED | {"confirm": {"control_trials": 2}}
    result = freqdiff.search("mnist-5k", space=space, trials=6, settings=settings)
    assert [run.operator.settings for run in done if run.role == "control"] == [result.baseline.settings] * 4


def test_settings_really_reach_training_and_the_final_model(space, workplace):
    searched = typed(TUNING, 0)
    first, _, tuned = searched["trials"]
    assert first["operator"] == "white:train.lr=0.007" != tuned["operator"]
    assert first["fid"] != tuned["fid"]  # They share their seed and their noise.

    def trained(out, operator, **changes):
        scores = freqdiff.train("mnist-5k", operator, out, settings=TINY | changes)
        return scores.fid, json.loads(Path(out, "model.json").read_text())["settings"]["train"]["lr"]

    carried = trained("carried", "white:train.lr=0.002")
    assert carried == trained("typed", White(), **{"train.lr": 0.002})
    assert carried[1] == 0.002
    assert trained("overridden", "white:train.lr=0.002", **{"train.lr": 0.004})[1] == 0.004


def test_the_next_command_trains_with_the_tuned_settings(space, monkeypatch, capsys):
    without_ray(monkeypatch, ByLearningRate(9))
    Path("mine.yaml").write_text(json.dumps(TINY | {"train.lr": 0.002}))
    words = "--dataset", "mnist-5k", "--space", space, "--settings", "mine.yaml", "--set", "train.lr=0.003"
    tuned = dict(parse_operator(as_json("search", *words, "--trials", 6)["operator"]).settings)["train.lr"]
    printed = next(line for line in capsys.readouterr().err.splitlines() if "freqdiff train" in line)
    without_ray(monkeypatch)
    as_json(*shlex.split(printed)[1:])
    assert json.loads(Path("model/model.json").read_text())["settings"]["train"]["lr"] == tuned > 0.003


def test_compare_shares_a_setting_unless_the_operators_differ(workplace, monkeypatch):
    without_ray(monkeypatch, ByNoise())
    [duel] = typed(TUNING, 1)["duels"]
    assert duel["rival"]["operator"] == "white:train.lr=0.008"
    assert duel["challenger"]["operator"] == "power_law:alpha=-0.4,train.lr=0.0052"
    alone = freqdiff.compare("mnist-5k", ["power_law:alpha=-0.4,train.lr=0.0052"], settings=TINY)
    assert alone.duels[0].specs == ("power_law:alpha=-0.4", "white")
    assert alone.protocol.settings.train.lr == 0.0052
    with pytest.raises(freqdiff.InputError, match="different values"):
        freqdiff.compare("mnist-5k", ["white:train.lr=0.1", "white:train.lr=0.2"], settings={"train.lr": 1})


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ("eval.samples: {low: 100, high: 200}", "changes how scores are measured"),
        ("data.limit: {choices: [100, 200]}", "changes how scores are measured"),
        ("train.steps: {low: 100, high: 200}", "changes what a trial costs"),
        ("seed: {choices: [1, 2]}", "the same for all runs"),
        ("train.lrr: {low: 0.1, high: 0.2}", "train.lr"),
        ("train.lr: 0.1", "--set train.lr=VALUE"),
        ("train.lr: {low: 0, high: 0.1}", "cannot search train.lr"),
        ("train: {ema: {low: 0.5, high: 1}}", "cannot search train.ema"),
        ("train.label_dropout: {low: 0.1, high: 0.2}", "labels"),
        ("eval.guidance: {low: 1, high: 3}", "labels"),
    ],
)
def test_a_setting_that_cannot_be_searched_is_refused(workplace, capsys, block, cause):
    Path("space.yaml").write_text(f"family: power_law\nparameters: {{alpha: -0.5}}\nsettings:\n  {block}\n")
    words = "search", "--dataset", "mnist-5k", "--space", "space.yaml", "--settings", "tiny.yaml"
    assert cause in refusal(capsys, *words)
    assert not workplace


def test_an_operator_cannot_carry_a_setting_of_the_measure(workplace, capsys):
    words = "compare", "--dataset", "mnist-5k", "--operator", "power_law:alpha=1,eval.samples=9"
    assert "changes how scores are measured" in refusal(capsys, *words)


def test_an_own_objective_has_no_settings_to_search(space):
    with pytest.raises(freqdiff.InputError, match=r"train\.lr has no effect on your own objective"):
        freqdiff.search(space=space, objective=lambda operator, seed: 0)
