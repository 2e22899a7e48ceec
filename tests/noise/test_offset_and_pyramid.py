"""The two families against the noise that training scripts draw."""

import random

import pytest
import torch
from torch.nn.functional import interpolate

from freqdiff import InputError, Offset, Pyramid, load_operator, save_operator
from freqdiff.tuning.space import builtin_space, find_spaces


def scripts_offset(shape, strength):
    return torch.randn(shape) + strength * torch.randn(*shape[:2], 1, 1)


def upsampled(noise, size):
    return interpolate(noise, size, mode="bilinear")


def scripts_pyramid(shape, discount, iterations, ratios):
    total = torch.randn(shape)
    for level in range(iterations):
        shrink = ratios.uniform(2, 4) ** level
        sides = [max(int(side / shrink), 1) for side in shape[2:]]
        total += discount**level * upsampled(torch.randn(*shape[:2], *sides), shape[2:])
        if 1 in sides:
            break
    return total / total.std()


def power(noise):
    return torch.fft.fft2(noise, norm="ortho").abs().square()


@pytest.mark.parametrize(("strength", "size"), [(0.1, (32, 32)), (0.5, (9, 14))])
def test_offset_has_the_spectrum_of_the_flag(strength, size):
    torch.manual_seed(0)
    measured = power(scripts_offset((5000, 4, *size), strength)).mean((0, 1))
    assert (measured / Offset(strength).weights(*size) ** 2 - 1).abs().max() < 0.03


@pytest.mark.parametrize(
    ("discount", "levels", "size"), [(0.3, 6, (32, 32)), (0.8, 10, (13, 22)), (0.9, 2, (16, 16))]
)
def test_pyramid_has_the_mean_spectrum_of_the_flags(discount, levels, size):
    torch.manual_seed(0)
    ratios, batches = random.Random(0), 1500
    drawn = (scripts_pyramid((4, 4, *size), discount, levels, ratios) for _ in range(batches))
    measured = sum(power(noise).mean((0, 1)) for noise in drawn) / batches
    assert (measured / Pyramid(discount, levels).weights(*size) ** 2 - 1).abs().max() < 0.05


@pytest.mark.parametrize("size", [(1, 5), (2, 2), (5, 3), (7, 37), (24, 18)])
def test_pyramid_is_exact_before_rescaling(size):
    """Upsampling each coarse pixel alone gives a level's power without any random draw."""
    ratios = (2 + (torch.arange(20_000, dtype=torch.float64) + 0.5) / 10_000)[:, None]
    expected, reached = torch.ones(size, dtype=torch.float64), 1.0
    for level in range(6):
        sides = (torch.tensor(size) / ratios**level).long().clamp(min=1)
        for coarse, count in zip(*sides.unique(dim=0, return_counts=True), strict=True):
            impulses = torch.eye(int(coarse.prod())).view(1, -1, *coarse)
            expected += (
                0.7 ** (2 * level) * reached * count / len(sides) * power(upsampled(impulses, size))[0].sum(0)
            )
        reached *= float((sides.amin(1) > 1).double().mean())
    assert torch.allclose(Pyramid(0.7, 6).weights(*size) ** 2, expected / expected.mean(), rtol=1e-3)


@pytest.mark.parametrize("family", ["offset", "pyramid"])
def test_a_searched_winner_follows_its_flags_at_another_size(family, tmp_path):
    winner = builtin_space(family).on((32, 32), None).at([0.7])
    save_operator(winner, tmp_path / "op.json")
    loaded, typed = load_operator(tmp_path / "op.json"), load_operator(str(winner))
    assert (loaded.size, typed.size) == ((32, 32), None)
    assert torch.equal(loaded.weights(512, 384), typed.weights(512, 384))
    assert loaded.text_at((512, 384)) == str(winner)
    assert family in [space.family for space in find_spaces("auto", None)]


def test_offset_leaves_the_other_frequencies_alone():
    w = load_operator("offset:strength=0.1").weights(128, 128).flatten()
    assert w.tolist() == pytest.approx([12.839] + [1] * (128**2 - 1), rel=1e-4)


def test_the_mildest_values_are_white():
    assert all(operator.is_white for operator in (Offset(0), Pyramid(0), Pyramid(0.5, 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("offset:strength=-0.1", "strength must be at least 0"),
        ("pyramid:discount=6,levels=0.3", "discount must be between 0 and 1"),
        ("pyramid:discount=0.3,levels=2.5", "levels must be a whole number"),
        ("pyramid:discount=0.3,levels=0", "levels must be a whole number"),
    ],
)
def test_bad_values_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        load_operator(text)
