import pytest
import torch

from freqdiff import BandPass, InputError, TwoBand, White, load_images
from freqdiff.data.bands import Band, BandSettings, kept_frequencies, refill, to_signal
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.experiments.paper import BANDS
from freqdiff.noise.grid import filtered, half_plane
from tests.support import shared_data

BAND = Band(0.3, 0.5)


def kept(band):
    return half_plane(kept_frequencies([band], 32, 32)).float()


def error_left(images, band, noise=0.0):
    """The refilled band's squared error, as a share of its power."""
    known = filtered(images + noise * torch.randn(images.shape, generator=torch.manual_seed(0)), kept(band))
    refilled = refill(known, kept(band), bounded=True)
    torch.testing.assert_close(filtered(refilled, kept(band)), known, atol=1e-5, rtol=0)
    return float(
        filtered(refilled - images, 1 - kept(band)).square().sum()
        / filtered(images, 1 - kept(band)).square().sum()
    )


@pytest.mark.parametrize("band", BANDS, ids=str)
def test_a_band_of_digits_is_refilled_even_when_the_rest_is_wrong(digits, band):
    images = to_signal(torch.tensor(digits.train[:12]))
    assert error_left(images, band) < 0.02
    assert error_left(images, band, noise=0.05) < 0.25


def test_part_of_a_band_of_photographs_is_refilled():
    images = to_signal(load_images(shared_data("cifar10-5k/test-00000-of-00001.parquet"))[:12])
    assert error_left(images, Band(0.3, 0.4)) < 0.6


@pytest.fixture(scope="module")
def process(digits):
    return Process(
        White(), Spectrum.measure(digits.train[:100], BandSettings(omit=str(BAND))), omitted=[BAND]
    )


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_network_never_sees_the_band_and_its_answers_there_go_nowhere(process, sampler):
    def predict(x, t):
        assert filtered(x, 1 - kept(BAND)).abs().max() < 1e-4
        return x + 5 * BandPass(*BAND).noise_like(x)

    white, diffusion = torch.randn(2, 1, 32, 32), process.on("cpu")
    images = diffusion.reverse(predict, white, process.timesteps(4), sampler)
    assert filtered(images, 1 - kept(BAND)).abs().max() < 1e-4
    clean, t = filtered(torch.randn(2, 1, 32, 32), kept(BAND)), torch.tensor([10, 500])
    torch.testing.assert_close(
        diffusion.loss(predict, clean, white, t), diffusion.loss(lambda x, t: x, clean, white, t)
    )


def test_an_operator_may_be_silent_only_where_the_band_is_omitted(process):
    papers = TwoBand(1, 1, b_l=BAND.low, a_h=BAND.high)
    assert Process(papers, process.spectrum, omitted=[BAND]).amplitudes().low.min() > 0
    with pytest.raises(InputError, match="puts no noise on"):
        Process(papers, process.spectrum, omitted=[Band(0.3, 0.4)]).amplitudes()
