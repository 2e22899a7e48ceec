import json
import shlex
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import freqdiff
from freqdiff import InputError
from freqdiff.remote.forward import Input
from freqdiff.training.records import spec_among
from freqdiff.tuning.space import find_spaces
from tests.support import as_json, example


@pytest.fixture
def operator_of(tmp_path):
    def operator_of(body, values=""):
        (tmp_path / "my.py").write_text(
            f"import numpy as np, torch\ndef fn(fy, fx, a=1):\n    return {body}\n"
        )
        return freqdiff.load_operator(f"{tmp_path}/my.py:fn{values}").fixed_at((8, 9))

    return operator_of


def test_the_manuals_oriented_search_runs_and_its_operator_needs_no_code(workplace):
    Path("my.py").write_text(example("how-to/own-weighting.md", "python", 0))
    Path("space.yaml").write_text(example("how-to/own-weighting.md", "yaml", 0))
    phase = np.random.default_rng(0).uniform(0, 7, (200, 1, 1))
    y, x = np.mgrid[:16, :16]
    np.save("stripes.npy", (128 + 100 * np.sin(0.9 * x + 0.4 * y + phase)).astype(np.uint8))
    result = as_json(*shlex.split(example("how-to/own-weighting.md", "sh", 0))[1:], "--settings", "tiny.yaml")
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 3
    assert len(result["duels"][0]["challenger"]["scores"]) == 2
    expected = freqdiff.load_operator(result["candidate"]).weights(16, 16)
    assert not torch.allclose(expected, expected.T, rtol=0.01)

    Path("my.py").write_text("raise SystemExit")
    saved = freqdiff.load_operator(result["model_uri"].replace("@best", "@candidate"))
    assert torch.equal(saved.weights(16, 16), expected)


@pytest.mark.parametrize("library", ["np", "torch"])
def test_a_function_for_either_library_gives_real_noise_at_nyquist_too(operator_of, library):
    w = operator_of(f"1 + a * {library}.abs({library}.sin(3 * (fy + 2 * fx)))", ":a=2,gain=3").weights(8, 9)
    fy, fx = torch.meshgrid(torch.fft.fftfreq(8), torch.fft.fftfreq(9), indexing="ij")
    ratio = w / (1 + 2 * torch.sin(3 * (fy + 2 * fx)).abs())
    assert ratio[fy != -0.5].std() < 1e-6
    assert torch.equal(w, w.flip(0, 1).roll((1, 1), (0, 1)))
    assert float(w.square().mean()) == pytest.approx(9)


@pytest.mark.parametrize(
    ("body", "values", "message"),
    [
        ("1 + fx", "", "asymmetric.* 1.11111 at fy=0, fx=0.111111"),
        ("fx**2 - 0.1", "", "negative"),
        ("1 / (fx**2 + fy**2)", "", "not finite.* inf at fy=0, fx=0"),
        ("fx * 1j", "", "real numbers"),
        ("None", "", "real numbers"),
        ("fx[0] ** 2", "", "shaped like fy and fx"),
        ("fx / nothing", "", "my.py:fn failed at line 3: NameError"),
        ("fx +", "", "SyntaxError"),
        ("fx**2", ":b=1", "unexpected keyword argument 'b'"),
    ],
)
def test_an_unfit_function_gets_a_clear_error(operator_of, body, values, message):
    with pytest.raises(InputError, match=message):
        operator_of(body, values)


def test_an_edit_starts_a_new_search_and_does_not_pass_for_the_holder_of_best(operator_of, tmp_path):
    (tmp_path / "space.yaml").write_text("family: my.py:fn\nparameters: {a: {low: 1, high: 2}}")
    operators, identities = [], []
    for body in "1 + a * fx**2", "1 + a * fy**2":
        operators.append(operator_of(body))
        identities.append(find_spaces(None, tmp_path / "space.yaml")[0].on((8, 9), None).identity())
    assert identities[0] != identities[1]
    named = {"my.py:fn": operators[0]}
    assert spec_among(operators[0], None, named) == "my.py:fn" != spec_among(operators[1], None, named)


def test_noise_follows_an_edit_within_one_process(tmp_path):
    draws = []
    for axis in "fx", "fy":
        (tmp_path / "my.py").write_text(f"def fn(fy, fx, n): return sum({axis}**2 for _ in range(n))")
        operator = freqdiff.load_operator(f"{tmp_path}/my.py:fn:n=2")
        draws.append(operator.noise_like(torch.empty(8, 8), generator=torch.manual_seed(0)))
    assert not torch.allclose(*draws)


def test_a_function_is_copied_to_the_head_wherever_it_is_named(tmp_path):
    (file := tmp_path / "my.py").touch()
    for flag, before, after in (
        ("--family", "", ":fn"),
        ("--operator", "", ":fn:a=1"),
        ("--set", "eval.decoder=", ":fn"),
    ):
        found = Input.named_by(flag, f"{before}{file}{after}")
        assert (found.source, found.on_head) == (file, f"{before}{found.folder}/my.py{after}")


@pytest.mark.parametrize("method", ["shape", "weights"])
def test_a_subclass_is_never_taken_for_its_parent(method, workplace):
    operator = type("Mine", (freqdiff.PowerLaw,), {method: lambda self, *size: torch.ones(size) * 2})(-1)
    for use in (
        lambda: freqdiff.save_operator(operator, "operator.json"),
        lambda: freqdiff.train("mnist-5k", operator, "model", settings="tiny.yaml"),
        lambda: freqdiff.compare("mnist-5k", [operator], settings="tiny.yaml"),
    ):
        with pytest.raises(InputError, match="Mine is a subclass of your own"):
            use()
    if method == "weights":
        with pytest.raises(InputError, match="overrides weights"):
            operator.noise_like(torch.empty(8, 8))


def test_twenty_parameters_are_checked_at_a_sample_of_their_corners(tmp_path):
    (tmp_path / "my.py").write_text("def fn(fy, fx, **p): return 1 + sum(p.values()) * fx**2")
    ranges = {f"p{n}": {"low": 0, "high": 1} for n in range(20)}
    (tmp_path / "space.yaml").write_text(json.dumps({"family": "my.py:fn", "parameters": ranges}))
    [space] = find_spaces(None, tmp_path / "space.yaml")
    corners = [set(space.values(operator).values()) for operator in islice(space.landmarks(), 2000)]
    assert len(corners) < 1000
    assert corners[:3] == [{0}, {1}, {0, 1}]
