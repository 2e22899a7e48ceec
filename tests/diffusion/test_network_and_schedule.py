import pytest
import torch
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import White
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.ddpm import diffuse
from freqdiff.diffusion.network import Denoiser
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.schedule import Schedule
from freqdiff.settings.presets import preset_settings


def small_network(unshuffle=1):
    torch.manual_seed(0)
    network = Denoiser(3, [8, 8], layers=1, attention=1, groups=2, unshuffle=unshuffle)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return network.eval()


@pytest.mark.parametrize("clamp", [True, False])
@torch.no_grad()
def test_ddim_on_white_noise_is_that_of_diffusers(clamp):
    network, theirs = small_network().double(), DDIMScheduler(clip_sample=clamp)
    theirs.set_timesteps(20)
    spectrum = Spectrum(torch.zeros(3, 8, 8), torch.eye(3), torch.ones(3, 8, 8))  # starts from white itself
    white = x = torch.randn(4, 3, 8, 8, dtype=torch.float64)
    for t in theirs.timesteps:
        x = theirs.step(network(x, t), t, x, use_clipped_model_output=True).prev_sample
    ours = Process(White(), spectrum).reverse(network, white, theirs.timesteps, "ddim", clamp=clamp)
    assert (ours - x).abs().max() < 1e-4 * x.abs().max()


def test_the_forward_process_is_that_of_diffusers():
    images, noise, t = torch.randn(3, 1, 4, 4), torch.randn(3, 1, 4, 4), torch.tensor([0, 400, 999])
    ours = diffuse(images, noise, Schedule.linear().alpha_bar[t].float())
    assert torch.allclose(ours, DDIMScheduler().add_noise(images, noise, t), atol=1e-5)


@given(count=st.integers(2, 1000))
def test_timesteps_are_distinct_and_span_the_schedule(count):
    timesteps = Schedule.linear().timesteps(count)
    assert (len(timesteps), timesteps[0], timesteps[-1]) == (count, 999, 0)
    assert (timesteps.diff() < 0).all()


@pytest.mark.parametrize("size", [(28, 28), (7, 13), (1, 1)])
@pytest.mark.parametrize("unshuffle", [1, 2])
def test_the_network_takes_any_size(size, unshuffle):
    x = torch.randn(2, 3, *size)
    assert small_network(unshuffle)(x, torch.tensor([1, 2])).shape == x.shape


def test_the_standard_network_is_the_follow_up_papers():
    with torch.device("meta"):
        network = Denoiser(3, **preset_settings("standard").network.model_dump())
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == 15.9


def test_an_overflow_is_not_hidden_by_the_clamp():
    process = Process(White(), Spectrum(torch.zeros(1, 4, 4), torch.eye(1), torch.ones(1, 4, 4)))
    images = process.reverse(
        lambda x, t: x * torch.inf, torch.randn(2, 1, 4, 4), torch.tensor([999, 0]), "ddim"
    )
    assert not images.isfinite().any()
