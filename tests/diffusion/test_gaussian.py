"""On Gaussian images the exact denoiser is the Wiener filter, so every sampler's output is known."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from freqdiff import PowerLaw, White, load_images
from freqdiff.data.spectrum import Spectrum
from freqdiff.data.treatment import to_pixels
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.diffusion.spectral import Spectral
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.noise.schedule import Schedule
from freqdiff.settings.presets import PRESETS, preset_settings
from freqdiff.tuning.space import shipped_space
from tests.support import every_family, shared_data

SIZE = 6, 7
SCHEDULE = Schedule.linear()


@pytest.fixture(scope="module")
def gaussian():
    """Correlated channels, a mean that is not flat, and enough power at DC to survive until T."""
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(3, 3, generator=generator)).Q
    power = torch.tensor([1.0, 0.3, 0.1]).view(3, 1, 1) / (cycles_per_pixel(*SIZE) ** 2 + 1e-4)
    return Spectrum(torch.randn(3, *SIZE, generator=generator), axes, power.float())


def waves(images, spectrum):
    return torch.fft.fft2(torch.einsum("ck,nchw->nkhw", spectrum.axes, images - spectrum.mean), norm="ortho")


def wiener(spectrum, operator):
    def predict(x_t, t):
        sigma = float(SCHEDULE.sigma[t[0]])
        noise_power = (sigma * operator.weights(*SIZE, t=t[0]).float()) ** 2
        noise = waves(x_t * (1 + sigma**2) ** 0.5, spectrum) * noise_power / (spectrum.power + noise_power)
        return torch.einsum("ck,nkhw->nchw", spectrum.axes, torch.fft.ifft2(noise, norm="ortho").real) / sigma

    return predict


def closed_form(sampler, power, operator, steps):
    """The output's variance in each bin, worked out apart from the samplers' code."""
    sigma = SCHEDULE.sigma[SCHEDULE.timesteps(steps)].view(-1, 1, 1, 1)
    noise = (sigma * operator.amplitudes(*power.shape[1:]).at(sigma)) ** 2
    gain = power / (power + noise)
    variance, earlier_estimate = power + noise[0], None
    for i in range(steps - 1):
        fall = noise[i + 1] / noise[i]
        if sampler == "ddpm":
            variance = (gain[i] * (1 - fall) + fall) ** 2 * variance + noise[i + 1] * (1 - fall)
            continue
        estimate = used = gain[i] * variance.sqrt()
        if sampler == "dpm_solver" and i:
            r = (noise[i - 1] / noise[i]).log() / -fall.log()
            used = (1 + 1 / (2 * r)) * estimate - earlier_estimate / (2 * r)
        variance, earlier_estimate = (fall.sqrt() * variance.sqrt() + (1 - fall.sqrt()) * used) ** 2, estimate
    return gain[-1] ** 2 * variance


@every_family
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("recipe", ["ddpm", "spectral"])
def test_samples_have_the_closed_form_variance(gaussian, operator, sampler, recipe):
    process, predict = Process(operator, gaussian, bounded=False), wiener(gaussian, operator)
    if recipe == "spectral":  # where an untrained network, which answers zero, is exact already
        process, predict = replace(process, recipe=Spectral()), lambda x, t: 0 * x
    generator = torch.Generator().manual_seed(1)
    white = torch.randn(6000, 3, *SIZE, generator=generator)
    images = process.on("cpu").reverse(predict, white, SCHEDULE.timesteps(5), sampler, generator)
    expected = closed_form(sampler, gaussian.power, operator, 5)
    found = waves(images, gaussian) / expected.sqrt()
    assert ((found.abs() ** 2).mean(0) - 1).abs().max() < 0.07
    assert found.mean(0).abs().max() < 0.06
    assert (found[:, 0] * found[:, 1].conj()).mean(0).abs().max() < 0.06


@every_family
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_variance_tends_to_the_spectrum(gaussian, operator, sampler):
    errors = [
        float((closed_form(sampler, gaussian.power, operator, steps) / gaussian.power - 1).abs().max())
        for steps in (8, 50, 1000)
    ]
    assert errors[0] > errors[1] > errors[2] or errors[1] < 0.01
    assert errors[2] < 0.06


def test_the_start_holds_what_is_left_of_the_images_at_t(gaussian):
    process, sigma = Process(PowerLaw(2), gaussian), float(SCHEDULE.sigma[-1])
    assert process.worst_final_snr() > 10
    white = torch.randn(8000, 3, *SIZE, generator=torch.Generator().manual_seed(0))
    start = process.on("cpu").start(white, torch.tensor([999]))
    expected = gaussian.power + (sigma * process.operator.weights(*SIZE)) ** 2
    assert ((waves(start, gaussian).abs() ** 2).mean(0) / expected - 1).abs().max() < 0.07


def test_values_start_as_low_as_the_gaussian_start_allows(gaussian):
    faint = replace(gaussian, power=gaussian.power.clamp(max=9))
    assert Process(White(), faint).timesteps(8)[0] == 999
    first = Process(White(gain=2), faint, pictures=False).timesteps(8)[0]
    assert SCHEDULE.sigma[first] == pytest.approx(3, rel=0.01)


def test_measuring_recovers_a_known_spectrum(gaussian):
    faint = Spectrum(gaussian.mean / 10, gaussian.axes, gaussian.power.clamp(max=50) / 1000)
    white = torch.randn(8000, 3, *SIZE, generator=torch.Generator().manual_seed(0))
    measured = Spectrum.measure(
        to_pixels(Process(White(gain=1e-4), faint).on("cpu").start(white, torch.tensor([0])))
    )
    assert (measured.mean - faint.mean).abs().max() < 0.01
    assert torch.allclose((measured.axes.T @ faint.axes).abs(), torch.eye(3), atol=0.03)
    assert (measured.power / faint.power - 1).abs().max() < 0.1


@pytest.fixture(scope="module", params=["digits", "sketches", "photographs", "photographs at 64 px"])
def real_power(request, digits):
    if request.param == "digits":
        return Spectrum.of(digits).power
    name = "quickdraw-3k.npz" if request.param == "sketches" else "cifar10-5k/test-00000-of-00001.parquet"
    return Spectrum.measure(load_images(shared_data(name), 64 if "64" in request.param else None)).power


def shipped_corners(power):
    for family in FAMILIES:
        space = shipped_space(family).on(tuple(power.shape[1:]), power)
        yield from map(space.at, product((0, 1), repeat=len(space.searched)))


def test_shipped_spaces_drown_real_images_by_t(real_power):
    for operator in shipped_corners(real_power):
        assert Process(operator, Spectrum(real_power, None, real_power)).worst_final_snr() < 1, operator


@pytest.mark.parametrize("preset", PRESETS)
def test_sampler_error_cannot_pick_the_winner(real_power, preset):
    scoring = preset_settings(preset).eval
    for operator in shipped_corners(real_power):
        weights = operator.weights(*real_power.shape[1:], t=0)
        ratio = closed_form(scoring.sampler, real_power, operator, scoring.steps) / real_power
        # What lies under the schedule's lowest noise is lost at any step count, by any sampler.
        reachable = real_power / (real_power + (SCHEDULE.sigma[0] * weights) ** 2)
        assert (ratio / reachable - 1).abs().max() < 0.15, operator
        if len(real_power) == 1:
            assert (ratio - 1).abs().max() < 0.15, operator
