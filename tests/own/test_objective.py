import math
import sys
import textwrap
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch

import freqdiff
from freqdiff import InputError
from freqdiff.training.objective import ObjectiveTask
from freqdiff.training.run import Run
from freqdiff.tuning.shipping import fingerprint, pickled
from tests.support import TINY

RUN = Run("trial-001", "trial", "power_law", 1, "power_law:alpha=-0.5", seed=2**40 + 7)


def bowl(operator, seed):
    """Lowest at α = −0.6, and below zero there."""
    alpha = operator.parameters.get("alpha", 0)
    return (alpha + 0.6) ** 2 - 0.1 + np.random.default_rng(seed).normal(0, 0.01)


def test_a_known_optimum_is_found_confirmed_registered_and_resumed(workplace):
    def search():
        return freqdiff.search(objective=bowl, family="power_law", trials=9, settings={"data.size": 24})

    result = search()
    assert result.operator.alpha == pytest.approx(-0.6, abs=0.15)
    assert result.verdict == "better"
    registered = freqdiff.load_operator(result.model_uri)
    assert (registered, registered.size) == (result.operator, (24, 24))
    assert "your objective bowl" in result.report.read_text()
    assert len({run.seed for run in workplace}) == len(workplace) == 15
    assert search().as_json() == result.as_json()
    assert len(workplace) == 15


def ending(objective, run=RUN):
    *_, last = ObjectiveTask(cloudpickle.dumps(objective), None, 1).trial(run)
    return last.run


def test_scores_may_be_yielded_named_or_not_finite():
    yielded = ending(lambda operator, seed: iter([math.nan, torch.tensor(3.0), {"fid": 2, "kid": 0.5}]))
    assert yielded.curves == {"score": [(2, 3), (3, 2)], "fid": [(3, 2)], "kid": [(3, 0.5)]}
    assert ending(lambda operator, seed: math.inf).state == "diverged"
    assert ending(lambda operator, seed: seed).score("score") == 7
    for answer in None, "low", {"loss": 1}, iter([]):
        with pytest.raises(InputError, match="the objective"):
            ending(lambda operator, seed, answer=answer: answer)


def test_a_judge_keeps_the_test_split_for_confirmation(digits, inception_weights):
    judge = freqdiff.Judge("mnist-5k", settings={"eval": TINY["eval"]})

    def copies_the_test_images(operator, seed):
        return judge(digits.test[:32] / 127.5 - 1)

    confirming = Run("confirm", "confirm", "", 0, "white", 0)
    assert (
        ending(copies_the_test_images, confirming).score("score")
        < 0.01
        < 1
        < copies_the_test_images(None, 0)["fid"]
    )
    assert torch.equal(judge.train_images, torch.tensor(digits.train))


def in_a_notebook(cell, name="<cell 1>"):
    names = {"__name__": "__main__", "np": np, "torch": torch, "partial": partial}
    exec(compile(textwrap.dedent(cell), name, "exec"), names)
    return names["fn"]


CELL = """
    rate, data, tags = 0.1, torch.ones(3), {"a", "b"}
    class Net(torch.nn.Module):
        def forward(self, x):
            return 2 * x
    def helper(x, scale=3):
        return [scale * Net()(x) for _ in tags]
    def train(operator, seed, steps):
        return helper(data * rate), np.zeros(steps)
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
    again = in_a_notebook("\n    # a comment\n    unrelated = 1" + CELL, "<cell 9>")
    assert fingerprint(again) == fingerprint(in_a_notebook(CELL))


def test_a_users_module_travels_with_the_function_and_counts_in_its_fingerprint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    prints = []
    for value in 1, 2:
        (tmp_path / "my_models.py").write_text(f"def loss():\n    return {value}\n")
        function = in_a_notebook("import my_models\ndef fn(operator, seed): return my_models.loss()")
        prints.append(fingerprint(function))
        sent = pickled(function)
        del sys.modules["my_models"]
    (tmp_path / "my_models.py").unlink()
    assert cloudpickle.loads(sent)(None, 0) == 2
    assert prints[0] != prints[1]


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
