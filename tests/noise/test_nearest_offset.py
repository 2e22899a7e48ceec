import pytest
import torch
from torch.distributions import Normal, kl_divergence

from freqdiff import BandPass, Offset, PowerLaw, Pyramid, TimeVarying, White
from freqdiff.noise.nearest_offset import TIMESTEPS, nearest_offset
from tests.support import every_family, example


@pytest.mark.parametrize("size", [(32, 32), (9, 14), (512, 384)])
@pytest.mark.parametrize("strength", [0.001, 0.0357, 0.1, 2])
def test_an_offset_is_its_own_nearest(strength, size):
    assert nearest_offset(Offset(strength, gain=2), size) == (strength, pytest.approx(1, abs=1e-3))


def test_a_dc_gain_is_an_offset():
    assert nearest_offset(White(dc_gain=(1 + 0.2**2 * 600) ** 0.5), (20, 30)) == (0.2, pytest.approx(1))


@pytest.mark.parametrize("operator", [PowerLaw(0.5), White(dc_gain=0.5), BandPass(0.5, 1)], ids=str)
def test_no_offset_helps_where_dc_is_weak(operator):
    assert nearest_offset(operator, (32, 32)) == (0, 0)


@pytest.mark.parametrize("operator", [White(), White(gain=3), PowerLaw(0), Offset(0)], ids=str)
@pytest.mark.parametrize("size", [(1, 1), (33, 47)])
def test_white_noise_is_an_offset_of_zero(operator, size):
    assert nearest_offset(operator, size) == (0, 1)


@pytest.mark.parametrize("operator", [PowerLaw(-1), Pyramid(0.8), TimeVarying(-0.2, -1)], ids=str)
def test_it_agrees_with_a_search_over_strengths_and_scales(operator):
    noise = Normal(0, torch.stack([operator.weights(8, 10, t) for t in TIMESTEPS]))
    scales = torch.linspace(0.6, 1.1, 201).view(-1, 1, 1, 1)
    strengths = [step / 100 for step in range(60)]
    divergences = [
        float(kl_divergence(noise, Normal(0, scales * Offset(c).weights(8, 10))).mean((1, 2, 3)).min())
        for c in strengths
    ]
    best = min(divergences)
    expected = strengths[divergences.index(best)], 1 - best / divergences[0]
    assert nearest_offset(operator, (8, 10)) == pytest.approx(expected, abs=0.01)


@every_family
def test_every_family_has_one(operator):
    strength, captured = nearest_offset(operator, (24, 16))
    assert strength >= 0 and 0 <= captured <= 1
    assert (strength == 0) == (captured == 0)


def test_the_manuals_figures():
    imports, calls = example("reference/operators.md", "python", 1).split("\n\n")
    exec(imports, names := {})
    for line in calls.splitlines():
        found = eval(line, names)
        assert line.endswith(f"# strength {found.strength:g}, captured {found.captured:.2f}")
