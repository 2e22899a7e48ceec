import importlib
import math
import random
import sys
import textwrap
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import freqdiff
from freqdiff import InputError
from freqdiff.errors import Diverged
from freqdiff.noise.families import PowerLaw, White
from freqdiff.tracking.store import Store
from freqdiff.training.objective import ObjectiveTask
from freqdiff.training.records import Run
from freqdiff.tuning.objective import fingerprint, pickled
from tests.support import TINY

RUN = Run("trial-001", "trial", "power_law", 1, PowerLaw(-0.5), seed=7)


def bowl(operator, seed):
    """Lowest at α = −0.6, and below zero there."""
    alpha = operator.parameters.get("alpha", 0)
    return (alpha + 0.6) ** 2 - 0.1 + np.random.default_rng(seed).normal(0, 0.01) * (2 + alpha)


def test_a_known_optimum_is_found_confirmed_registered_and_resumed(workplace, capsys):
    def search():
        return freqdiff.search(objective=bowl, family="power_law", trials=9, settings={"data.size": 24})

    result = search()
    assert result.operator.alpha == pytest.approx(-0.6, abs=0.15)
    assert result.verdict == "better"
    assert f"Train with {result.operator}: it beats white noise." in capsys.readouterr().err
    assert freqdiff.load_operator(result.candidate_file) == result.operator
    assert result.duels[0].interval[1] < 0
    registered = freqdiff.load_operator(result.model_uri)
    assert (registered, registered.size) == (result.operator, (24, 24))
    assert "your objective bowl" in result.report.read_text()
    assert len({(run.spec, run.seed) for run in workplace}) == len(workplace) == 9 + 2 * 4
    assert search().as_json() == result.as_json()
    assert len(workplace) == 9 + 2 * 4


def ending(objective, run=RUN):
    *_, last = ObjectiveTask(cloudpickle.dumps((objective, {})), None, 1).trial(run)
    return last.run


def test_scores_may_be_yielded_named_or_not_finite():
    yielded = ending(lambda operator, seed: iter([math.nan, torch.tensor(3.0), {"fid": 2, "kid": 0.5}]))
    assert yielded.curves == {"score": [(2, 3), (3, 2)], "fid": [(3, 2)], "kid": [(3, 0.5)]}
    assert ending(lambda operator, seed: math.inf).state == "diverged"
    assert ending(lambda operator, seed: seed).final("score") == 7
    for answer in None, "low", {"loss": 1}, iter([]):
        with pytest.raises(InputError, match="the objective"):
            ending(lambda operator, seed, answer=answer: answer)


def test_a_generator_may_return_its_last_score_and_our_samplers_may_diverge():
    def returns(operator, seed):
        yield 2
        return {"score": 1, "checkpoint": "last.pt"}

    def diverges(operator, seed):
        raise Diverged

    assert ending(returns).final("score") == 1
    assert ending(diverges).state == "diverged"


def test_a_judge_keeps_the_test_split_for_confirmation(digits, inception_weights):
    judge = freqdiff.Judge("mnist-5k", settings={"eval": TINY["eval"]})

    def copies_the_test_images(operator, seed):
        return judge(digits.test[:32] / 127.5 - 1)

    confirming = Run("confirm", "confirm", "", 0, White(), 0)
    assert (
        ending(copies_the_test_images, confirming).final("score")
        < 0.01
        < 1
        < copies_the_test_images(None, 0)["fid"]
    )
    with pytest.raises(InputError, match="no negative value"):
        judge(digits.test[:32] / 255)
    assert torch.equal(judge.train_images, torch.tensor(digits.train))


def in_a_notebook(cell, name="<cell 1>"):
    names = {"__name__": "__main__", "np": np, "torch": torch, "partial": partial}
    exec(compile(textwrap.dedent(cell), name, "exec"), names)
    return names["fn"]


CELL = """
    from random import uniform
    rate, data, tags = 0.1, torch.ones(3), {"a", "b"}
    class Net(torch.nn.Module):
        width: int = 8
        def forward(self, x: torch.Tensor):
            return 2 * x
    def helper(x, scale=3):
        return [scale * Net()(x) for _ in tags]
    def train(operator, seed, steps):
        return helper(data * rate), np.zeros(steps), uniform(0, 1)
    fn = partial(train, steps=5)
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("0.1", "0.2"),
        ("ones", "zeros"),
        ("2 * x", "4 * x"),
        ("scale=3", "scale=4"),
        ("=5", "=6"),
        ('"b"', '"c"'),
    ],
)
def test_any_edit_that_a_function_can_see_starts_a_new_search(edit):
    assert fingerprint(in_a_notebook(CELL.replace(*edit))) != fingerprint(in_a_notebook(CELL))


def test_running_a_cell_again_finds_the_same_search():
    first = fingerprint(in_a_notebook(CELL))
    random.random()
    again = in_a_notebook("\n    # a comment\n    ones = zeros = 1" + CELL, "<cell 9>")
    assert fingerprint(again) == first


@pytest.mark.parametrize(
    "cell",
    [
        "import my_models\ndef fn(operator, seed): return my_models.loss()",
        "def fn(operator, seed):\n    from my_models import loss\n    return loss()",
    ],
)
def test_a_users_module_travels_with_the_function_and_counts_in_its_fingerprint(cell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    prints = []
    for value in 1, 2:
        (tmp_path / "my_models.py").write_text(f"def loss():\n    return {value}\n")
        function = in_a_notebook(cell)
        importlib.invalidate_caches()
        prints.append(fingerprint(function))
        sent = pickled(function)
        del sys.modules["my_models"]
    (tmp_path / "my_models.py").unlink()
    assert list(ObjectiveTask(sent, None, 1).trial(RUN))[-1].run.final("score") == 2
    sys.modules.pop("my_models", None)
    assert prints[0] != prints[1]


def test_a_package_installed_in_place_goes_by_name_and_counts_by_its_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("freqdiff.tuning.objective._distributed", lambda: {"in_place"})
    (tmp_path / "in_place").mkdir()
    (tmp_path / "in_place/__init__.py").write_text("import threading\nlock = threading.Lock()")
    function = in_a_notebook("import in_place\ndef fn(operator, seed): return in_place.lock")
    before = fingerprint(function)
    assert cloudpickle.loads(pickled(function))[0](None, 0) is function(None, 0)
    (tmp_path / "in_place/layers.py").write_text("width = 2")
    assert fingerprint(function) != before
    del sys.modules["in_place"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs a dataset, or your own"),
        ({"objective": lambda operator: 0}, r"takes \(operator, seed\)"),
        ({"objective": bowl, "recipe": "spectral"}, "recipe has no effect"),
        ({"objective": bowl, "family": "data_matched"}, "give dataset="),
        ({"objective": partial(lambda operator, seed, file: 0, file=(n for n in ()))}, "cannot be sent"),
    ],
)
def test_a_search_that_cannot_work_is_refused(keywords, message, tmp_path):
    with pytest.raises(InputError, match=message):
        freqdiff.search(**keywords, home=tmp_path / "home")
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    "pinned",
    [lambda seed: 0, lambda seed: seed % 2, lambda seed: 1e-7 * (seed % 97) / 97],
    ids=["ignored", "two values", "rounding only"],
)
def test_scores_that_ignore_the_seed_give_no_verdict(workplace, pinned):
    def objective(operator, seed):
        return 2 + operator.parameters.get("alpha", 0) + pinned(seed)

    result = freqdiff.search(objective=objective, family="power_law", trials=3)
    assert (result.verdict, result.duels[0].interval, result.best) == ("undecided", None, freqdiff.White())
    assert "ignore or pin its seed" in result.notes[-1]
    assert len(workplace) == 3 + 2 * 4  # more such seeds would show nothing


def test_luck_that_both_sides_share_still_gives_a_verdict(workplace):
    def objective(operator, seed):
        return 2 + operator.parameters.get("alpha", 0) + np.random.default_rng(seed).normal(0, 0.01)

    assert freqdiff.search(objective=objective, family="power_law", trials=3).verdict == "better"


def test_a_new_name_keeps_an_earlier_winner_out_and_the_recorded_seed_is_the_one_given(workplace):
    def reads_a_file(operator, seed):
        luck = np.random.default_rng(seed).normal(0, 0.01)
        return {
            "score": 2 + float(Path("slope").read_text()) * abs(operator.parameters.get("alpha", 0)) + luck,
            "given": seed,
        }

    results = []
    for name, slope in ("first", "-1"), ("second", "1"):
        Path("slope").write_text(slope)
        results.append(freqdiff.search(objective=reads_a_file, family="power_law", trials=3, name=name))
    assert [result.best.is_white for result in results] == [False, True]
    assert freqdiff.load_operator(results[0].model_uri) == results[0].candidate
    runs = [
        run.data
        for run in Store.of().connect().search_runs(["1"])
        if "seed" in run.data.params and "role" in run.data.tags
    ]
    assert len(runs) == len(workplace)
    assert all(
        int(run.params["seed"]) == run.metrics.get("given", run.metrics.get("test_given")) for run in runs
    )


@pytest.mark.parametrize("score", [1e308, -1e308, 10**400], ids=["1e308", "-1e308", "10**400"])
def test_a_score_too_large_to_square_is_a_divergence(score):
    assert ending(lambda operator, seed: score).state == "diverged"


@pytest.mark.parametrize(
    ("statement", "message"), [("sys.exit(3)", r"called sys.exit\(3\)"), ("1 / 0", "by zero")]
)
def test_an_error_names_the_users_file_and_line(statement, message):
    cell = f"import sys\ndef inner():\n    {statement}\ndef fn(operator, seed):\n    inner()"
    with pytest.raises(Exception, match=message) as raised:
        list(ObjectiveTask(pickled(in_a_notebook(cell, "/code/mine.py")), None, 1).trial(RUN))
    assert raised.value.__notes__ == ["mine.py, line 3"]
