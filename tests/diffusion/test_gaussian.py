"""On Gaussian images the exact denoiser is the Wiener filter, so every sampler's output is known."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from freqdiff import PowerLaw, White, load_images
from freqdiff.data.bands import to_pixels
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.diffusers_compat import PREDICTIONS
from freqdiff.diffusion.process import CLEAN_SNR, DROWNED_SNR, Process
from freqdiff.diffusion.recipes import DDPM, EDM, RECIPES, Flow, Spectral
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.noise.schedule import Schedule
from freqdiff.settings.presets import PRESETS, preset_settings
from freqdiff.tuning.space import builtin_space
from tests.support import every_family, shared_data

SIZE = 6, 7
SCHEDULE = Schedule.linear()
WHOLE = range(1000)


@pytest.fixture(scope="module")
def gaussian():
    """Correlated channels, a mean that is not flat, and enough power at DC to survive until T."""
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(3, 3, generator=generator)).Q
    power = torch.tensor([1.0, 0.3, 0.1]).view(3, 1, 1) / (cycles_per_pixel(*SIZE) ** 2 + 1e-4)
    return Spectrum(torch.randn(3, *SIZE, generator=generator), axes, power.float())


def coefficients(images, spectrum):
    return torch.fft.fft2(torch.einsum("ck,nchw->nkhw", spectrum.axes, images - spectrum.mean), norm="ortho")


def wiener(spectrum, operator):
    def predict(x_t, t):
        sigma = float(SCHEDULE.sigma[t[0]])
        noise_power = (sigma * operator.weights(*SIZE, t=t[0]).float()) ** 2
        noise = (
            coefficients(x_t * (1 + sigma**2) ** 0.5, spectrum) * noise_power / (spectrum.power + noise_power)
        )
        return torch.einsum("ck,nkhw->nchw", spectrum.axes, torch.fft.ifft2(noise, norm="ortho").real) / sigma

    return predict


def from_coefficients(values, spectrum):
    return torch.einsum("ck,nkhw->nchw", spectrum.axes, torch.fft.ifft2(values, norm="ortho").real)


def noise_spectrum(operator, sigma):
    return operator.amplitudes(*SIZE).at(torch.tensor(sigma)).float() ** 2


def exact_velocity(spectrum, operator):
    """E[ε − x_0 | x_t] for x_t = (1 − t)·x_0 + t·ε, at diffusers' timestep 1000·t."""

    def predict(x_t, timestep):
        t = float(timestep[0]) / 1000
        noise = noise_spectrum(operator, t / (1 - t))
        gain = (t * noise - (1 - t) * spectrum.power) / ((1 - t) ** 2 * spectrum.power + t**2 * noise)
        centred = coefficients(x_t + t * spectrum.mean, spectrum)  # those of x_t − (1 − t)·μ
        return from_coefficients(gain * centred, spectrum) - spectrum.mean

    return predict


def exact_edm_network(spectrum, operator):
    """The F of Karras et al. for which D = c_skip·x + c_out·F(c_in·x, c_noise) is E[x_0 | x]."""

    def predict(scaled, c_noise):
        sigma = float((4 * c_noise[0]).exp())
        total = sigma**2 + 0.25
        x, gain = (
            scaled * total**0.5,
            spectrum.power / (spectrum.power + sigma**2 * noise_spectrum(operator, sigma)),
        )
        denoised = spectrum.mean + from_coefficients(gain * coefficients(x, spectrum), spectrum)
        return (denoised - 0.25 / total * x) / (0.5 * sigma / total**0.5)

    return predict


EXACT_NETWORKS = {
    "ddpm": wiener,
    "edm": exact_edm_network,
    "flow": exact_velocity,
    "spectral": lambda spectrum, operator: lambda x, t: 0 * x,  # An untrained network is exact already.
}


def closed_form(sampler, power, operator, steps, among=WHOLE, schedule=SCHEDULE):
    """The output's variance in each bin, worked out apart from the samplers' code.

    Each step is linear in x and in the previous estimate e, so it is enough to follow their covariances.
    """
    sigma = schedule.sigma[schedule.timesteps(steps, among)].view(-1, 1, 1, 1)
    noise = (sigma * operator.amplitudes(*power.shape[1:]).at(sigma)) ** 2
    gain, stochastic = power / (power + noise), sampler in ("ddpm", "sde_dpm_solver")
    xx, xe, ee = power + noise[0], 0, 0
    for i in range(len(sigma) - 1):
        fall = noise[i + 1] / noise[i]
        kept, fresh = (fall, noise[i + 1] * (1 - fall)) if stochastic else (fall.sqrt(), 0)
        ahead = fall.log() / (noise[i] / noise[i - 1]).log() / 2 if "solver" in sampler and i else 0
        of_x, of_e = kept + (1 - kept) * (1 + ahead) * gain[i], -(1 - kept) * ahead
        xx, xe, ee = (
            of_x**2 * xx + 2 * of_x * of_e * xe + of_e**2 * ee + fresh,
            gain[i] * (of_x * xx + of_e * xe),
            gain[i] ** 2 * xx,
        )
    return gain[-1] ** 2 * xx


@every_family
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("name", RECIPES)
def test_samples_have_the_closed_form_variance(gaussian, operator, sampler, name):
    schedule, predict = (recipe := RECIPES[name]()).schedule(), EXACT_NETWORKS[name](gaussian, operator)
    process, among = (
        Process(operator, gaussian, schedule, recipe, bounded=False),
        schedule.between(0, torch.inf),
    )
    generator = torch.Generator().manual_seed(1)
    white = torch.randn(6000, 3, *SIZE, generator=generator)
    images = process.on("cpu").reverse(predict, white, schedule.timesteps(5, among), sampler, generator)
    expected = closed_form(sampler, gaussian.power, operator, 5, among, schedule)
    found = coefficients(images, gaussian) / expected.sqrt()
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
    assert ((coefficients(start, gaussian).abs() ** 2).mean(0) / expected - 1).abs().max() < 0.07


def test_the_noise_range_follows_the_data_and_the_operator(gaussian):
    faint = replace(gaussian, power=gaussian.power.clamp(max=9))
    for operator in White(), White(gain=2), PowerLaw(-0.5):
        first, *_, last = SCHEDULE.sigma[Process(operator, faint).timesteps(8)]
        snr = faint.power / operator.weights(*SIZE) ** 2
        assert snr.max() / first**2 == pytest.approx(DROWNED_SNR, rel=0.03)
        assert snr.min() / last**2 == pytest.approx(CLEAN_SNR, rel=0.1)


@every_family
def test_training_reaches_the_closed_form_minimum_of_the_loss(gaussian, operator):
    """A filter with a free gain for each frequency, colour axis and timestep can be the exact denoiser."""
    data = replace(gaussian, power=gaussian.power.clamp(max=30))
    diffusion, generator = Process(operator, data, bounded=False).on("cpu"), torch.manual_seed(0)
    levels = torch.tensor([150, 400, 600])
    sigma = SCHEDULE.sigma[levels].float().view(-1, 1, 1, 1)
    gains = torch.zeros(3, 3, *SIZE, requires_grad=True)

    def predict(x_t, t):
        level = torch.bucketize(t, levels)
        noise = gains[level] * coefficients(x_t * (1 + sigma[level] ** 2).sqrt(), data) / sigma[level]
        return torch.einsum("ck,nkhw->nchw", data.axes, torch.fft.ifft2(noise, norm="ortho").real)

    def loss(count):
        clean = data.draw(3 * count, generator)
        return diffusion.loss(predict, clean, torch.randn_like(clean), levels.repeat(count))

    optimizer = torch.optim.Adam([gains], 0.05, betas=(0.8, 0.95))
    cooling = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
    for _ in range(150):
        loss(64).backward()
        optimizer.step(), cooling.step(), optimizer.zero_grad()
    w2 = operator.amplitudes(*SIZE).at(sigma) ** 2
    minimum = (w2 * data.power / (data.power + sigma**2 * w2)).mean()
    assert loss(3000).item() == pytest.approx(minimum.item(), rel=0.015)


@pytest.mark.parametrize("recipe", [*map(DDPM, PREDICTIONS), *map(EDM, PREDICTIONS), Flow()], ids=str)
def test_training_as_sampled_forgives_only_what_the_clamp_removes(gaussian, recipe):
    faint = replace(gaussian, power=gaussian.power.clamp(max=9))
    process = Process(White(), faint, recipe.schedule(), recipe, trains_as_sampled=True)
    visited, trained = process.timesteps(8), process.training_timesteps()
    assert (trained.min(), trained.max()) == (visited.min(), visited.max())
    t = process.schedule.nearest(torch.zeros(1))

    def loss(pixel, estimate, **changes):
        diffusion, clean = replace(process, **changes).on("cpu"), torch.full((1, 3, *SIZE), pixel)
        at_0, at_1 = (recipe.estimate(lambda x, t, v=v: v + 0 * x, clean, diffusion.level(t)) for v in (0, 1))
        return diffusion.loss(lambda x, t: (estimate - at_0) / (at_1 - at_0), clean, 0 * clean, t).item()

    assert loss(-1.0, -1.5) == loss(1.0, 1.5) == 0
    counted = [loss(-1.0, -0.5), loss(0.75, 1.25), loss(1.0, 1.5, bounded=False)]
    assert counted == pytest.approx([loss(1.0, 1.5, trains_as_sampled=False)] * 3, rel=1e-4)
    assert min(counted) > 0.1


@pytest.mark.parametrize(
    ("mean", "bounded", "counts"), [(1.5, True, False), (0.5, True, True), (1.5, False, True)]
)
def test_spectral_forgives_overshoot_under_every_preset(mean, bounded, counts):
    # With almost no variance in the data, an untrained network's estimate is the mean image.
    flat = Spectrum(torch.full((1, *SIZE), mean), torch.eye(1), torch.full((1, *SIZE), 1e-4))
    diffusion = Process(White(), flat, recipe=Spectral(), bounded=bounded).on("cpu")
    white_image = torch.ones(1, 1, *SIZE)
    loss = diffusion.loss(lambda x, t: 0 * x, white_image, 0 * white_image, torch.tensor([300]))
    assert (loss > 0) == counts


def test_spectral_weighs_each_frequency_halfway_to_the_linear_denoisers_error(gaussian):
    level = Process(White(), gaussian, recipe=Spectral()).on("cpu").level(torch.tensor([300]))
    impulse = torch.zeros(1, 3, *SIZE)
    impulse[0, :, 0, 0] = gaussian.axes.sum(1)  # Its coefficients are 1 along every colour axis.
    weights = torch.fft.rfft2(Spectral().weighted(impulse, level)).abs() ** 2
    linear_error = (1 / level.data.power + level.sigma**-2) ** -0.5
    expected = 1 / (linear_error * linear_error.square().mean().sqrt())
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=0)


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
        space = builtin_space(family).on(tuple(power.shape[1:]), power)
        yield from map(space.at, product((0, 1), repeat=len(space.searched)))


def test_shipped_spaces_drown_real_images_by_t(real_power):
    for operator in shipped_corners(real_power):
        assert Process(operator, Spectrum(real_power, None, real_power)).worst_final_snr() < 1, operator


@pytest.mark.parametrize("preset", PRESETS)
def test_sampler_error_cannot_pick_the_winner(real_power, preset):
    scoring = preset_settings(preset).eval
    for operator in shipped_corners(real_power):
        weights = operator.weights(*real_power.shape[1:], t=0)
        among = Process(operator, Spectrum(real_power, None, real_power)).noise_range()
        ratio = closed_form(scoring.sampler, real_power, operator, scoring.steps, among) / real_power
        # What lies under the schedule's lowest noise is lost at any step count, by any sampler.
        reachable = real_power / (real_power + (SCHEDULE.sigma[0] * weights) ** 2)
        assert (ratio / reachable - 1).abs().max() < 0.15, operator
        if len(real_power) == 1:
            assert (ratio - 1).abs().max() < 0.15, operator
