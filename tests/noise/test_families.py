from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import (
    DataMatched,
    InputError,
    PowerLaw,
    Radial,
    TimeVarying,
    White,
    load_operator,
    save_operator,
)
from freqdiff.data.spectrum import Spectrum
from freqdiff.noise.schedule import Schedule
from tests.support import every_family, mean_square

SIGMA = Schedule.linear().sigma.view(-1, 1, 1)


def test_data_matched_gives_every_frequency_one_snr_and_is_saved_with_its_spectrum(digits, tmp_path):
    operator = load_operator("data_matched:k=1", images=digits.train)
    snr = Spectrum.of(digits).power[0] / operator.weights(32, 32) ** 2
    assert snr.max() / snr.min() < 1.001
    save_operator(operator, tmp_path / "op.json")
    assert torch.equal(load_operator(tmp_path / "op.json").weights(32, 32), operator.weights(32, 32))
    assert replace(operator, k=0).is_white
    with pytest.raises(InputError, match="follows a data set's spectrum"):
        DataMatched(1).weights(32, 32)


def test_radial_passes_through_its_knots_without_overshoot():
    w = Radial(8, 4, 4, 1, 0.5).weights(32, 32).diagonal()[:17]  # the radius is k/16 along the diagonal
    assert (w[[0, 2, 4, 8, 16]] / w[8]).tolist() == pytest.approx([8, 4, 4, 1, 0.5])
    assert (w.diff() < 1e-12).all()
    assert Radial().is_white


@given(high=st.floats(-3, 3), low=st.floats(-3, 3), switch=st.floats(0.01, 100))
def test_every_frequency_of_time_varying_noise_only_grows(high, low, switch):
    w = TimeVarying(high, low, switch).amplitudes(6, 8).at(SIGMA)
    assert ((SIGMA * w).diff(dim=0) > 0).all()
    assert torch.allclose(w.square().mean((1, 2)), torch.ones(1000, dtype=w.dtype))


def test_time_varying_noise_goes_from_one_end_to_the_other():
    operator, x = TimeVarying(alpha_high=0.3, alpha_low=-1), torch.empty(2, 1, 8, 8)
    assert torch.allclose(operator.weights(8, 8, t=0), PowerLaw(-1).weights(8, 8), rtol=0.01)
    assert torch.allclose(operator.weights(8, 8, t=999), PowerLaw(0.3).weights(8, 8), rtol=0.01)

    def noise(**time):
        return operator.noise_like(x, generator=torch.Generator().manual_seed(0), **time)

    each = noise(t=torch.tensor([0, 999]))
    torch.testing.assert_close(each, torch.stack([noise(t=0)[0], noise(sigma=float(SIGMA[999]))[1]]))
    for time, message in (
        ({}, "either t= or sigma="),
        ({"t": 0.5}, "whole timesteps"),
        ({"t": x.flatten().int() * 0}, "128 noise"),
    ):
        with pytest.raises(InputError, match=message):
            noise(**time)


def test_each_carry_keeps_what_it_says():
    searched = PowerLaw(-1).fixed_at((32, 32))
    small, (pixel, image, formula) = (
        searched.weights(32, 32),
        (replace(searched, carry=carry).weights(512, 512) for carry in ("pixel", "image", "formula")),
    )
    assert torch.equal(searched.weights(512, 512), pixel)
    assert (small[0, 1], formula[0, 1]) == pytest.approx((6.9, 82), rel=0.01)
    assert torch.allclose(pixel[::16, ::16], small, rtol=0.03)
    assert torch.allclose(pixel[1, 1], pixel[0, 1], rtol=0.01)
    assert pixel.max() < 1.03 * small.max()
    assert torch.allclose(image[:16, :16] / image[0, 1], small[:16, :16] / small[0, 1])


def test_offset_noise_stays_at_dc_when_carried():
    w = White(dc_gain=8).fixed_at((16, 16)).weights(64, 64).flatten()
    assert (w / w[1]).tolist() == pytest.approx([8] + [1] * 4095)


@every_family
@pytest.mark.parametrize("carry", ["pixel", "image"])
@pytest.mark.parametrize("size", [(8, 10), (33, 48)])
def test_a_carried_operator_is_sound_and_is_saved_whole(operator, carry, size, tmp_path):
    carried = replace(operator.fixed_at((16, 16)), carry=carry)
    w = carried.weights(*size)
    assert torch.allclose(w, w.flip(0, 1).roll((1, 1), (0, 1)))
    assert float(w.square().mean()) == pytest.approx(mean_square(operator))
    save_operator(carried, tmp_path / "op.json")
    assert torch.equal(load_operator(tmp_path / "op.json").weights(*size), w)
    if not operator.table:
        assert torch.equal(load_operator(carried.text_at(size)).weights(*size), w)


def test_noise_follows_the_carry_though_equality_does_not():
    x, formula = torch.empty(1, 64, 64), PowerLaw(-1)
    draws = [op.noise_like(x, generator=torch.manual_seed(0)) for op in (formula, formula.fixed_at((8, 8)))]
    assert not torch.allclose(*draws, atol=0.1)
