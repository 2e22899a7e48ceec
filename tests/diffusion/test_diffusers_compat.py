import pytest
import torch
from diffusers import DDIMScheduler, UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import InputError, White
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.diffusers_compat import PREDICTIONS, build_scheduler, clip_of, recipe_of, schedule_of
from freqdiff.diffusion.process import Clip, Process
from freqdiff.diffusion.recipes import DDPM, RECIPES
from freqdiff.diffusion.unet import Denoiser, standard_unet
from freqdiff.noise.schedule import Schedule
from freqdiff.settings.presets import PRESETS, from_preset, preset_settings
from freqdiff.training.model import new_network


def small_network(unshuffle=1):
    torch.manual_seed(0)
    network = Denoiser(standard_unet(3 * unshuffle**2, [8, 8], layers=1, attention=1, groups=2), unshuffle)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return network.eval()


def ours_and_theirs(network, scheduler, white):
    """DDIM from the same noise. A flat spectrum makes our start the noise itself, as theirs is."""
    x = white
    for t in scheduler.timesteps:
        x = scheduler.step(network(x, t), t, x, use_clipped_model_output=True).prev_sample
    spectrum = Spectrum(torch.zeros(white.shape[1:]), torch.eye(3), torch.ones(white.shape[1:]))
    recipe, clip = DDPM(scheduler.config.prediction_type), clip_of(scheduler)
    process = Process(
        White(), spectrum, schedule_of(scheduler), recipe, bounded=bool(clip), clip=clip or Clip()
    )
    return process.on("cpu", white.dtype).reverse(network, white, scheduler.timesteps, "ddim"), x


@pytest.mark.parametrize("betas", ["linear", "scaled_linear", "squaredcos_cap_v2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_sample": False},
        {"clip_sample_range": 0.5},
        {"thresholding": True, "sample_max_value": 3, "dynamic_thresholding_ratio": 0.8},
        {"prediction_type": "v_prediction"},
    ],
    ids=str,
)
@torch.no_grad()
def test_ddim_on_white_noise_is_that_of_diffusers(betas, options):
    scheduler = DDIMScheduler(beta_schedule=betas, **options)
    scheduler.set_timesteps(10)
    network = small_network().double()
    ours, theirs = ours_and_theirs(network, scheduler, torch.randn(2, 3, 8, 8, dtype=torch.float64))
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


@torch.no_grad()
def test_a_published_model_gives_the_images_of_diffusers_ddim():
    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    scheduler = DDIMScheduler.from_pretrained("google/ddpm-cifar10-32")
    scheduler.set_timesteps(5)
    white = torch.randn(1, 3, 32, 32, generator=torch.manual_seed(0))
    ours, theirs = ours_and_theirs(lambda x, t: unet(x, t).sample, scheduler, white)
    assert theirs.std() > 0.05
    assert (ours - theirs).abs().max() < 0.1 / 255


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_the_loss_is_that_of_a_diffusers_loop(prediction):
    scheduler, network = build_scheduler({"prediction_type": prediction}), small_network()
    images, noise, t = torch.randn(3, 3, 4, 4), torch.randn(3, 3, 4, 4), torch.tensor([0, 400, 999])
    target = noise if prediction == "epsilon" else scheduler.get_velocity(images, noise, t)
    theirs = (network(scheduler.add_noise(images, noise, t), t) - target).square().mean()
    process = Process(White(), Spectrum.measure(images), schedule_of(scheduler), DDPM(prediction))
    torch.testing.assert_close(process.on("cpu").loss(network, images, noise, t), theirs)


def process_of(scheduler, images):
    return Process(White(), Spectrum.measure(images), schedule_of(scheduler), recipe_of(scheduler))


@pytest.mark.parametrize("config", [{}, {"shift": 3.0, "num_train_timesteps": 500}], ids=str)
def test_the_flow_loss_is_that_of_a_diffusers_loop(config):
    scheduler, network = build_scheduler(config, "flow"), small_network().double()
    (images, noise), t = torch.randn(2, 3, 3, 4, 4).double(), torch.tensor([0, 200, 490])
    timesteps = scheduler.timesteps.flip(0)[t]
    theirs = (network(scheduler.scale_noise(images, timesteps, noise), timesteps) - (noise - images)).square()
    ours = process_of(scheduler, images).on("cpu", torch.float64).loss(network, images, noise, t)
    torch.testing.assert_close(ours, theirs.mean(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("config", [{}, {"sigma_data": 1.0, "prediction_type": "v_prediction"}], ids=str)
def test_the_edm_loss_is_the_weighted_error_of_diffusers_denoiser(config):
    scheduler, network = build_scheduler(config, "edm"), small_network().double()
    (images, noise), t = torch.randn(2, 3, 3, 4, 4).double(), torch.tensor([0, 400, 999])
    process, data = process_of(scheduler, images), scheduler.config.sigma_data
    x = images + (sigma := process.schedule.sigma[t].view(-1, 1, 1, 1)) * noise
    answer = network(scheduler.precondition_inputs(x, sigma), scheduler.precondition_noise(sigma.flatten()))
    weight = (sigma**2 + data**2) / (sigma * data) ** 2
    theirs = (weight * (scheduler.precondition_outputs(x, answer, sigma) - images) ** 2).mean()
    torch.testing.assert_close(process.on("cpu", torch.float64).loss(network, images, noise, t), theirs)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_without_a_scheduler_has_the_defaults_of_diffusers(name):
    recipe, scheduler = RECIPES[name](), build_scheduler({}, name)
    assert recipe_of(scheduler, name) == recipe
    torch.testing.assert_close(schedule_of(scheduler).sigma, recipe.schedule().sigma, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("recipe", "config", "message"),
    [
        ("flow", {"_class_name": "DDIMScheduler"}, "use --recipe ddpm"),
        ("flow", {"_class_name": "EDMEulerScheduler"}, "use --recipe edm"),
        ("spectral", {"_class_name": "FlowMatchEulerDiscreteScheduler"}, "use --recipe flow"),
        ("flow", {"beta_schedule": "linear"}, "unknown key of --scheduler"),
        ("flow", {"use_dynamic_shifting": True}, "set shift"),
        ("flow", {"invert_sigmas": True}, "invert_sigmas"),
        ("flow", {"shift": 0}, "a shift above 0"),
        ("edm", {"sigma_min": 90}, "sigma_min < sigma_max"),
        ("edm", {"sigma_data": "half"}, "sigma_data above 0"),
    ],
)
def test_a_scheduler_that_does_not_fit_the_recipe_is_refused(recipe, config, message):
    with pytest.raises(InputError, match=message):
        build_scheduler(config, recipe)


@pytest.mark.parametrize(
    ("name", "highest_sigma"),
    [("DDPMScheduler", 157.4), ("LCMScheduler", 14.6), ("CogVideoXDDIMScheduler", 25.3)],
)
def test_a_scheduler_has_the_defaults_and_the_shift_of_its_class(name, highest_sigma):
    assert schedule_of(build_scheduler({"_class_name": name})).sigma[-1] == pytest.approx(
        highest_sigma, abs=0.05
    )


def test_sampling_skips_the_top_of_a_cosine_schedule():
    schedule = schedule_of(build_scheduler({"beta_schedule": "squaredcos_cap_v2"}))
    assert schedule.sigma[-1] > 10_000
    assert 100 < schedule.sigma[schedule.between(0, torch.inf)[-1]] <= 160


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"beta_shedule": "linear"}, "did you mean 'beta_schedule'"),
        ({"schedule": "cosine"}, "unknown key of --scheduler"),
        ({"beta_schedule": "cosine"}, "squaredcos_cap_v2"),
        ({"beta_schedule": "cubic"}, "cannot build --scheduler"),
        ({"prediction_type": "sample"}, "unknown prediction_type"),
        ({"rescale_betas_zero_snr": True}, "predict v instead"),
        ({"_class_name": "ScoreSdeVeScheduler"}, "no β schedule"),
        ({"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True}, "no β schedule"),
        ({"_class_name": "EulerDiscreteScheduler", "timestep_type": "continuous"}, "shows the network log σ"),
        ({"_class_name": "DDPMScheduler", "snr_shift_scale": 3}, "ignores snr_shift_scale"),
    ],
)
def test_an_unfit_scheduler_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        build_scheduler(config)


@given(count=st.integers(2, 1000), ends=st.lists(st.floats(1e-4, 1e4), min_size=2, max_size=2))
def test_timesteps_are_distinct_and_span_their_range(count, ends):
    among = Schedule.linear().between(*sorted(ends))
    timesteps = Schedule.linear().timesteps(count, among)
    assert (len(timesteps), timesteps[0], timesteps[-1]) == (min(count, len(among)), among[-1], among[0])
    assert len(among) >= 2
    assert (timesteps.diff() < 0).all()


@pytest.mark.parametrize("size", [(28, 28), (7, 13), (1, 1)])
@pytest.mark.parametrize("unshuffle", [1, 2])
def test_the_network_takes_any_size(size, unshuffle):
    x = torch.randn(2, 3, *size)
    assert small_network(unshuffle)(x, torch.tensor([1, 2])).shape == x.shape


def test_the_standard_network_is_the_follow_up_papers():
    with torch.device("meta"):
        network = new_network(preset_settings("standard"), (3, 32, 32), torch.device("meta"))
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == 15.9


@pytest.mark.parametrize("preset", PRESETS)
def test_every_block_learns_from_the_timestep(preset):
    settings = preset_settings(preset)
    assert min(settings.network.widths) >= 4 * settings.network.groups
    network, generator = new_network(settings, (3, 32, 32), torch.device("cpu")), torch.manual_seed(0)
    for name, weight in network.named_parameters():
        if "conv2." in name or "conv_out." in name:  # which start at zero, and would block every gradient
            torch.nn.init.normal_(weight, std=0.02, generator=generator)
    x = torch.randn(2, 3, 16, 16, generator=generator)
    (network(x, torch.tensor([10, 900])) - x).square().mean().backward()
    gradients = [w.grad.norm() for name, w in network.named_parameters() if "time_emb_proj.weight" in name]
    assert len(gradients) > 10
    assert min(gradients) > 1e-4 * max(gradients)


def test_one_channel_a_group_is_refused():
    with pytest.raises(InputError, match=r"removes the timestep: set network.groups=8"):
        from_preset("standard", {"network.groups": 32})


def test_an_overflow_is_not_hidden_by_the_clamp():
    process = Process(White(), Spectrum(torch.zeros(1, 4, 4), torch.eye(1), torch.ones(1, 4, 4)))
    images = process.on("cpu").reverse(
        lambda x, t: x * torch.inf, torch.randn(2, 1, 4, 4), torch.tensor([999, 0]), "ddim"
    )
    assert not images.isfinite().any()
