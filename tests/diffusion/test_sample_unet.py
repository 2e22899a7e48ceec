from types import SimpleNamespace

import pytest
import torch
from diffusers import DDPMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler

from freqdiff import InputError, PowerLaw, sample_unet
from freqdiff.diffusion import batches, diffusers_compat
from freqdiff.diffusion.process import white_noise

IMAGES = torch.randn(16, 1, 4, 4, generator=torch.Generator().manual_seed(0))


class Network(torch.nn.Module):
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x, t):
        self.sizes.append(len(x))
        return SimpleNamespace(sample=x * t.view(-1, 1, 1, 1) / 1000)


def sample(network, n, **options):
    options |= {"sampler": "ddpm", "steps": 2, "generator": torch.Generator().manual_seed(0)}
    return sample_unet(network, DDPMScheduler(), PowerLaw(-1), IMAGES, n, **options)


def test_batches_bound_the_networks_input_and_leave_the_samples_alone(monkeypatch):
    whole = sample(Network(), 7)
    monkeypatch.setitem(batches.PIXELS_A_BATCH, "cpu", 4 * 16)
    for options, sizes in ({}, [4, 3]), ({"batch_size": 3}, [3, 3, 1]):
        torch.testing.assert_close(sample(network := Network(), 7, **options), whole)
        assert network.sizes == 2 * sizes


def test_very_many_samples_do_not_go_through_the_sampler_at_once(monkeypatch):
    monkeypatch.setattr(diffusers_compat, "PIXELS_IN_A_SAMPLER", 3 * 16)
    samples = sample(network := Network(), 7)
    assert (len(samples.unique(dim=0)), network.sizes) == (7, [3, 3, 3, 3, 1, 1])


@pytest.mark.parametrize(
    ("scheduler", "towards_zero"),
    [
        (FlowMatchEulerDiscreteScheduler(shift=2.0), lambda x, t: x / (t / 1000)),
        (EDMEulerScheduler(), lambda x, t: -0.5 * x / (4 * t).exp()),
    ],
)
def test_the_scheduler_says_how_to_read_the_network(scheduler, towards_zero):
    """Each network is the exact one for data that is always 0."""
    network = Network()
    network.forward = lambda x, t: SimpleNamespace(sample=towards_zero(x, t.view(-1, 1, 1, 1)))
    assert sample_unet(network, scheduler, PowerLaw(-1), IMAGES, 2, steps=2).abs().max() < 1e-4


def test_noise_for_another_device_is_drawn_on_the_generators():
    generator, twin = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    assert white_noise((2, 3), generator, torch.device("meta")).is_meta
    torch.randn(2, 3, generator=twin)
    assert torch.equal(generator.get_state(), twin.get_state())


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 1, "batch_size": 0}])
def test_an_empty_count_is_refused(options):
    with pytest.raises(InputError, match="should be at least 1, not 0"):
        sample(Network(), **options)
