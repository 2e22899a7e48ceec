import numpy as np
import pytest
import torch

from freqdiff.metrics.scorer import radial_spectrum, spectrum_error

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 15, 22)])
def test_white_noise_has_its_variance_in_every_ring(shape, random_images):
    images = random_images(2000, *shape)
    assert radial_spectrum(images, CPU) == pytest.approx(images.var(), rel=0.1)


def test_stripes_put_their_power_in_their_own_ring():
    stripes = (128 + 100 * np.cos(2 * np.pi * 5 * np.arange(32) / 32)).round().astype(np.uint8)
    spectrum = radial_spectrum(np.tile(stripes, (2, 1, 32, 1)), CPU)
    assert np.flatnonzero(spectrum > 10).tolist() == [4]  # rings count from one cycle an image


def test_double_contrast_is_six_decibels_and_brightness_is_nothing(random_images):
    images = random_images(20, 3, 16, 16) // 2
    plain, doubled, brighter = (radial_spectrum(x, CPU) for x in (images, images * 2, images + 100))
    assert spectrum_error(plain, doubled) == pytest.approx(6.02, abs=0.01)
    assert spectrum_error(doubled, plain) == pytest.approx(6.02, abs=0.01)
    assert spectrum_error(plain, brighter) == pytest.approx(0, abs=1e-9)


def test_blank_images_have_a_large_finite_error(random_images):
    images = random_images(20, 1, 16, 16)
    error = spectrum_error(radial_spectrum(images, CPU), radial_spectrum(images * 0, CPU))
    assert error == pytest.approx(10 * np.log10(12 * images.var()), abs=0.5)
