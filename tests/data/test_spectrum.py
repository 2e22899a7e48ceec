from pathlib import Path

import numpy as np
import pytest
import torch

from freqdiff import PowerLaw
from freqdiff.data.bands import BandSettings, to_pixels, to_signal
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
from freqdiff.data.spectrum import Spectrum, excess_bands, fitted_slope
from freqdiff.experiments.paper import BANDS
from tests.support import shared_data

FASHION = "/usr/share/datasets/fashion-mnist"


@pytest.fixture(scope="module", params=["digits", "cifar10-5k", "quickdraw-3k.npz", FASHION])
def images(request, digits):
    if request.param == "digits":
        return torch.tensor(digits.train[:500])
    if request.param == FASHION and not Path(FASHION).exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    path = FASHION if request.param == FASHION else shared_data(request.param)
    return torch.tensor(prepare(find_source(str(path), DataSettings(limit=800))).train)


def test_clean_images_have_no_band(images):
    assert excess_bands(Spectrum.measure(images)) == []
    assert excess_bands(Spectrum.measure(images[:40])) == []


def test_each_of_the_papers_corruptions_is_found(images):
    for band in BANDS:
        (found,) = excess_bands(Spectrum.measure(images[:200], BandSettings(corrupt=str(band))))
        assert found.band == pytest.approx(band, abs=0.03)


@pytest.mark.parametrize("drifts", [False, True])
def test_stripes_saved_in_8_bits_are_found(images, drifts):
    phase = drifts * 7 * torch.rand(len(images), 1, 1, 1, generator=torch.manual_seed(0))
    stripes = 0.15 * torch.sin(2 * torch.pi * 0.3 * torch.arange(images.shape[-1]) + phase)
    (found,) = excess_bands(Spectrum.measure(to_pixels(0.8 * to_signal(images) + stripes)))
    assert found.band.low < 0.3 / 0.5**0.5 < found.band.high < found.band.low + 0.16


@pytest.mark.parametrize("size", [(32, 32), (96, 130)])
def test_the_slope_of_a_power_law_is_recovered(size):
    spectrum = Spectrum.measure(
        PowerLaw(-1.2).noise_like(torch.empty(60, 2, *size), generator=torch.manual_seed(0))
    )
    assert excess_bands(spectrum) == []
    assert fitted_slope(spectrum, []) == pytest.approx(-2.4, abs=0.06)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (8, 8)])
def test_tiny_and_blank_images_are_no_trouble(size):
    assert excess_bands(Spectrum.measure(np.zeros((5, 1, *size), np.uint8))) == []
