import numpy as np
import pytest
import torch
from scipy import stats

from freqdiff import InputError
from freqdiff.data.bands import BandSettings, BandTransform, to_signal
from freqdiff.noise.grid import band

GREY = torch.full((400, 2, 16, 16), 128, dtype=torch.uint8)
NUMBERS = torch.arange(400)


def treated(images=GREY, numbers=NUMBERS, **bands):
    return BandTransform.of(BandSettings(**bands), images.shape[2:])(images, numbers)


def test_corruption_is_gaussian_with_the_given_deviation_and_only_in_its_band():
    noise = treated(corrupt="0.3:0.5:0.4") - to_signal(GREY)
    power = torch.fft.fft2(noise, norm="ortho").abs().square().mean((0, 1))
    inside = band(0.3, 0.5, 16, 16).bool()
    assert float(noise.std()) == pytest.approx(0.4, rel=0.02)
    assert power[~inside].max() < 1e-10
    assert power[inside].max() / power[inside].min() < 1.3
    assert abs(stats.kurtosis(noise.flatten())) < 0.05
    assert np.abs(np.corrcoef(noise.flatten(1)) - np.eye(400)).mean() < 0.08


def test_an_image_keeps_its_corruption_in_any_batch_and_no_other_split_has_it():
    whole = treated(corrupt="0.3:0.5")
    torch.testing.assert_close(treated(GREY[:2], torch.tensor([7, 3]), corrupt="0.3:0.5"), whole[[7, 3]])
    transform = BandTransform.of(BandSettings(corrupt="0.3:0.5"), (16, 16))
    torch.testing.assert_close(next(transform.chunks(GREY)), whole)
    assert not torch.allclose(next(transform.chunks(GREY, "test")), whole, atol=1)
    assert whole.abs().max() > 3  # it is not clipped


def test_omitting_the_band_removes_all_of_the_corruption():
    torch.testing.assert_close(
        treated(corrupt="0.3:0.5", omit="0.3:0.4,0.4:0.6"), to_signal(GREY), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("omit", "left"),
    [
        (None, True),
        ("0.3:0.45", True),
        ("0.3:0.35,0.4:0.5", True),
        ("0.4:1, 0.2:0.4", False),
        ("0.301:0.499", False),
    ],
)
def test_only_omitting_all_of_a_corruption_brings_the_pixel_range_back(omit, left):
    assert BandTransform.of(BandSettings(corrupt="0.3:0.5", omit=omit), (16, 16)).leaves_corruption == left


def test_spellings_of_one_band_name_one_search():
    assert BandSettings(corrupt=" .50:0.6 ", omit=(0.5, 0.6)) == BandSettings(
        corrupt="0.5:0.6:1", omit="0.5:0.60"
    )


@pytest.mark.parametrize(
    ("omit", "message"), [("0:1", "leaves nothing"), ("0.01:0.02", "holds no frequency")]
)
def test_a_band_that_does_not_fit_the_images_is_refused(omit, message):
    with pytest.raises(InputError, match=message):
        treated(omit=omit)
