"""On Gaussian images the exact denoiser is the Wiener filter, so every sampler's output is known."""

from itertools import product

import pytest
import torch

from freqdiff import PowerLaw, load_images
from freqdiff.data.spectrum import Spectrum, to_pixels
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.diffusion.schedule import Schedule
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.grid import cycles_per_pixel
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


def wiener(spectrum, weights):
    def predict(x_t, t):
        sigma = float(SCHEDULE.sigma[t[0]])
        noise_power = (sigma * weights.float()) ** 2
        noise = waves(x_t * (1 + sigma**2) ** 0.5, spectrum) * noise_power / (spectrum.power + noise_power)
        return torch.einsum("ck,nkhw->nchw", spectrum.axes, torch.fft.ifft2(noise, norm="ortho").real) / sigma

    return predict


def closed_form(sampler, power, weights, steps):
    """The output's variance in each bin, worked out apart from the samplers' code."""
    noise = (SCHEDULE.sigma[SCHEDULE.timesteps(steps)].view(-1, 1, 1, 1) * weights) ** 2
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
def test_samples_have_the_closed_form_variance(gaussian, operator, sampler):
    process, generator = Process(operator, gaussian), torch.Generator().manual_seed(1)
    white = torch.randn(6000, 3, *SIZE, generator=generator)
    predict = wiener(gaussian, process.weights())
    images = process.reverse(predict, white, SCHEDULE.timesteps(8), sampler, generator, clamp=False)
    expected = closed_form(sampler, gaussian.power, process.weights(), 8)
    found = waves(images, gaussian) / expected.sqrt()
    assert ((found.abs() ** 2).mean(0) - 1).abs().max() < 0.07
    assert found.mean(0).abs().max() < 0.06
    assert (found[:, 0] * found[:, 1].conj()).mean(0).abs().max() < 0.06


@every_family
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_variance_tends_to_the_spectrum(gaussian, operator, sampler):
    errors = [
        float(
            (closed_form(sampler, gaussian.power, operator.weights(*SIZE), steps) / gaussian.power - 1)
            .abs()
            .max()
        )
        for steps in (8, 50, 1000)
    ]
    assert errors[0] > errors[1] > errors[2] or errors[1] < 0.01
    assert errors[2] < 0.06


def test_the_start_holds_what_is_left_of_the_images_at_t(gaussian):
    process, sigma = Process(PowerLaw(2), gaussian), float(SCHEDULE.sigma[-1])
    assert SCHEDULE.worst_final_snr(gaussian.power, process.weights()) > 10
    start = process.start(torch.randn(8000, 3, *SIZE, generator=torch.Generator().manual_seed(0)), sigma)
    expected = gaussian.power + (sigma * process.weights()) ** 2
    assert ((waves(start, gaussian).abs() ** 2).mean(0) / expected - 1).abs().max() < 0.07


def test_measuring_recovers_a_known_spectrum(gaussian):
    faint = Spectrum(gaussian.mean / 10, gaussian.axes, gaussian.power.clamp(max=50) / 1000)
    white = torch.randn(8000, 3, *SIZE, generator=torch.Generator().manual_seed(0))
    measured = Spectrum.measure(to_pixels(Process(PowerLaw(0), faint).start(white, 0)))
    assert (measured.mean - faint.mean).abs().max() < 0.01
    assert torch.allclose((measured.axes.T @ faint.axes).abs(), torch.eye(3), atol=0.03)
    assert (measured.power / faint.power - 1).abs().max() < 0.1


@pytest.fixture(scope="module", params=["digits", "sketches", "photographs", "photographs at 64 px"])
def real_power(request, digits):
    if request.param == "digits":
        return Spectrum.of(digits).power
    name = "quickdraw-3k.npz" if request.param == "sketches" else "cifar10-5k/test-00000-of-00001.parquet"
    return Spectrum.measure(load_images(shared_data(name), 64 if "64" in request.param else None)).power


def shipped_corners():
    for space in map(shipped_space, FAMILIES):
        yield from map(space.at, product((0, 1), repeat=len(space.searched)))


def test_shipped_spaces_drown_real_images_by_t(real_power):
    for operator in shipped_corners():
        assert SCHEDULE.worst_final_snr(real_power, operator.weights(*real_power.shape[1:])) < 1, operator


@pytest.mark.parametrize("preset", PRESETS)
def test_sampler_error_cannot_pick_the_winner(real_power, preset):
    scoring = preset_settings(preset).eval
    for operator in shipped_corners():
        weights = operator.weights(*real_power.shape[1:])
        ratio = closed_form(scoring.sampler, real_power, weights, scoring.steps) / real_power
        # What lies under the schedule's lowest noise is lost at any step count, by any sampler.
        reachable = real_power / (real_power + (SCHEDULE.sigma[0] * weights) ** 2)
        assert (ratio / reachable - 1).abs().max() < 0.15, operator
        if len(real_power) == 1:
            assert (ratio - 1).abs().max() < 0.15, operator
