import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import BandPass, ExpDecay, InputError, PowerLaw, TwoBand, White
from freqdiff.noise.grid import band, radial_profile, radius
from tests.support import every_family, mean_square

sides = st.integers(8, 70)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@every_family
@pytest.mark.parametrize("size", [(16, 16), (9, 15), (12, 7)])
def test_measured_spectrum_is_w_squared(operator, size):
    noise = operator.noise_like(torch.empty(3000, 2, *size), generator=seeded(), t=300)
    coefficients = torch.fft.fft2(noise, norm="ortho")
    expected = operator.weights(*size, t=300) ** 2
    assert ((coefficients.abs() ** 2).mean((0, 1)) / expected - 1).abs().max() < 0.08
    assert (
        (coefficients[:, 0] * coefficients[:, 1].conj()).mean(0).abs() / expected
    ).max() < 0.08  # channels are apart


@every_family
@given(height=sides, width=sides)
def test_weights_are_symmetric_with_mean_square_gain_squared(operator, height, width):
    w = operator.weights(height, width)
    assert (w.shape, w.dtype) == ((height, width), torch.float64)
    assert torch.allclose(w, w.flip(0, 1).roll((1, 1), (0, 1)), rtol=1e-13, atol=0)
    assert float(w.square().mean()) == pytest.approx(mean_square(operator))


@every_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_noise_keeps_shape_and_dtype(operator, dtype):
    x = torch.zeros(2, 5, 3, 11, 14, dtype=dtype)
    noise = operator.noise_like(x, generator=seeded(), t=300)
    assert (noise.shape, noise.dtype) == (x.shape, dtype)
    assert torch.equal(noise, operator.noise_like(x, generator=seeded(), t=300))
    assert operator.noise_like(x[:0], t=0).shape == x[:0].shape


@every_family
@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_noise_is_made_on_the_device_of_its_model(operator, device):
    assert operator.noise_like(torch.empty(2, 3, 9, 8, device=device), t=5).device.type == device


@every_family
def test_dc_gain_moves_dc_alone(operator):
    ratio = (
        replace(operator, dc_gain=3).amplitudes(16, 16).low
        / replace(operator, dc_gain=1).amplitudes(16, 16).low
    )
    ratio = (ratio / ratio[0, 1]).flatten()
    assert ratio.tolist() == pytest.approx([3] + [1] * 255)


@pytest.mark.parametrize(
    "operator", [White(), PowerLaw(0), ExpDecay(0), BandPass(0, 1), TwoBand(0.5)], ids=str
)
def test_white_in_any_family_is_randn(operator):
    noise = operator.noise_like(torch.empty(2, 3, 8, 8), generator=seeded())
    assert torch.equal(noise, torch.randn(2, 3, 8, 8, generator=seeded()))


def test_draws_are_scaled_by_a_constant_and_not_by_their_own_spread():
    noise = PowerLaw(-2).noise_like(torch.empty(500, 16, 16), generator=seeded())
    assert noise.square().mean((1, 2)).std() > 0.3


def test_formulas():
    w = PowerLaw(-1).weights(32, 64)
    assert float(w[0, 0]) == float(w[0, 1]) == pytest.approx(4 * float(w[0, 4]))
    w = ExpDecay(8).weights(32, 32)
    assert float(w[0, 8] / w[0, 0]) == pytest.approx(math.exp(-8 * 0.25**2))
    w = TwoBand(0.3, 0.4, b_l=0.6, a_h=0.3).weights(32, 32)
    assert (w[[0, 7, 16], [0, 7, 16]] / w[0, 0]).tolist() == pytest.approx([1, 0.5 / 0.3, 0.4 / 0.3])


def test_floor_is_a_share_of_the_rms_before_scaling():
    w = BandPass(0, 0.5, floor=0.05).weights(32, 32)
    assert float(w.min() / w.max()) == pytest.approx(0.05 * math.sqrt(band(0, 0.5, 32, 32).mean()))


@given(edge=st.floats(0.2, 0.8), height=sides, width=sides)
def test_two_bands_that_meet_hold_every_bin_once(edge, height, width):
    assert (band(0, edge, height, width) + band(edge, 1, height, width) == 1).all()


@pytest.mark.parametrize("side", [12, 28, 32, 100])
def test_a_bin_on_an_edge_belongs_to_the_upper_band(side):
    assert band(0.5, 1, side, side)[side // 4, side // 4] == 1


def test_radial_profile_of_the_radius_is_the_radius():
    radii, means = radial_profile(radius(20, 31).expand(2, -1, -1))
    assert radii[0] == 0
    assert torch.allclose(means, radii.expand(2, -1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PowerLaw(math.nan), "alpha must be a finite number"),
        (lambda: PowerLaw("1"), "alpha must be a finite number"),
        (lambda: White(gain=0), "gain must be above 0"),
        (lambda: BandPass(0.5, 0.4), "b must be above a"),
        (lambda: TwoBand(1.2), "gamma_l must be between 0 and 1"),
        (lambda: BandPass(0.01, 0.02).weights(8, 8), "holds no frequency of a 8×8 image"),
        (lambda: PowerLaw(-900).weights(32, 32), "no finite, non-zero weights"),
        (lambda: BandPass(0, 0.5).trainable(8, 8), "add floor=0.05"),
        (lambda: White(dc_gain=0).trainable(8, 8), "set dc_gain above 0"),
        (lambda: White().noise_like(torch.zeros(4, 4, dtype=torch.uint8)), "floating"),
    ],
)
def test_bad_input_names_the_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()
