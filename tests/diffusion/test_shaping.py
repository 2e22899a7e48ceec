from types import SimpleNamespace

import pytest
import torch
from diffusers import (
    ConsistencyModelPipeline,
    DDIMPipeline,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    EDMDPMSolverMultistepScheduler,
    EulerAncestralDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    UNet2DModel,
)

from freqdiff import InputError, PowerLaw, with_noise
from tests.support import off_centre

SIDE = 8
OPERATOR = PowerLaw(-1, dc_gain=2)
WEIGHTS = OPERATOR.weights(SIDE, SIDE).float()


def small_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(SIDE, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


def filtered(images, weights):
    return torch.fft.ifft2(torch.fft.fft2(images) * weights).real


def drawn(pipeline, count=2, generator=None, **options):
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 4, "generator": generator or torch.Generator().manual_seed(0)} | options
    return 2 * torch.from_numpy(pipeline(count, output_type="np", **options).images).movedim(-1, 1) - 1


def seen_by_the_network(pipeline, **options):
    """Return the inputs of a network that halves them. Being linear, it commutes with any filter."""
    inputs = []

    def forward(x, t, return_dict=True, **_):
        inputs.append(x)
        return SimpleNamespace(sample=x / 2) if return_dict else (x / 2,)

    pipeline.unet.forward = forward
    drawn(pipeline, **options)
    return torch.stack(inputs)


def assert_shaped(shaped, white):
    torch.testing.assert_close(shaped, filtered(white, WEIGHTS), rtol=0, atol=1e-4 * float(white.abs().max()))


@pytest.mark.parametrize(
    ("kind", "scheduler", "options"),
    [
        (DDPMPipeline, DDPMScheduler(clip_sample=False), {}),
        (DDIMPipeline, DDIMScheduler(clip_sample=False), {"eta": 1.0}),
        (DDPMPipeline, DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"), {}),
        (DDPMPipeline, FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), {}),
        (ConsistencyModelPipeline, EulerAncestralDiscreteScheduler(), {}),
        (ConsistencyModelPipeline, EDMDPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"), {}),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_the_start_and_every_step_are_shaped_and_the_original_is_not(kind, scheduler, options):
    def seen(pipeline):
        generators = [torch.manual_seed(0), torch.Generator().manual_seed(1)]
        return seen_by_the_network(pipeline, generator=generators, **options)

    white = seen(pipeline := kind(small_unet(), scheduler))
    shaped = with_noise(with_noise(pipeline, PowerLaw(1)), OPERATOR)
    assert_shaped(seen(shaped), white)
    assert torch.equal(seen(pipeline), white)
    assert torch.equal(seen(kind(**shaped.components)), white)


def test_gaussian_images_get_their_spectrum_back():
    operator, scheduler = PowerLaw(-1, gain=0.1), DDPMScheduler(timestep_spacing="trailing")
    power, noise = (
        (0.1 * PowerLaw(-0.5).weights(SIDE, SIDE).float()) ** 2,
        operator.weights(SIDE, SIDE).float() ** 2,
    )

    def wiener(x_t, t):
        signal = scheduler.alphas_cumprod[t]
        gain = (1 - signal).sqrt() * noise / (signal * power + (1 - signal) * noise)
        return SimpleNamespace(sample=filtered(x_t, gain))

    (pipeline := DDPMPipeline(small_unet(), scheduler)).unet.forward = wiener

    def ratios(pipeline):
        images = drawn(pipeline, 2000, num_inference_steps=200)
        return torch.fft.fft2(images, norm="ortho").abs().square().mean(0) / power

    assert (ratios(with_noise(pipeline, operator)) - 1).abs().max() < 0.15
    assert ratios(pipeline).min() > 2


@pytest.mark.parametrize("kind", [DDPMPipeline, ConsistencyModelPipeline])
@pytest.mark.parametrize("already_shaped", [False, True])
def test_a_scheduler_that_is_assigned_later_is_shaped_once(kind, already_shaped):
    scheduler, shaped = (
        DDPMScheduler(clip_sample=False),
        with_noise(kind(small_unet(), DDIMScheduler()), OPERATOR),
    )
    shaped.scheduler = with_noise(scheduler, PowerLaw(1)) if already_shaped else scheduler
    assert_shaped(seen_by_the_network(shaped), seen_by_the_network(kind(small_unet(), scheduler)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scheduler_alone_adds_shaped_noise(dtype):
    def added(scheduler):
        zero = torch.zeros(2, 1, SIDE, SIDE, dtype=dtype)
        return scheduler.step(zero, 500, zero, generator=torch.manual_seed(0)).prev_sample

    shaped = with_noise(stock := DDPMScheduler(), OPERATOR)
    assert added(shaped).dtype == dtype
    torch.testing.assert_close(
        added(shaped).float(), filtered(added(stock).float(), WEIGHTS), rtol=0, atol=3e-3
    )


def test_what_is_saved_is_the_stock_pipeline(tmp_path):
    pipeline = DDPMPipeline(small_unet(), DDPMScheduler())
    with_noise(pipeline, OPERATOR).save_pretrained(tmp_path)
    assert torch.equal(drawn(DiffusionPipeline.from_pretrained(tmp_path)), drawn(pipeline))


class FromAnImage(ConsistencyModelPipeline):
    def prepare_latents(self, image, generator):
        return image


class FromUniformNoise(ConsistencyModelPipeline):
    def prepare_latents(self, batch_size, **_):
        return torch.rand(batch_size, 1, SIDE, SIDE)


class DPMSolverSDEScheduler(DDPMScheduler):
    """diffusers' class of this name needs torchsde."""


@pytest.mark.parametrize(
    ("target", "operator", "message"),
    [
        (DDPMScheduler(), off_centre("time_varying"), "varies with time"),
        (DDPMScheduler(), "power_law:alpha=1", "load_operator"),
        (DDPMScheduler(variance_type="learned_range"), OPERATOR, "learned variance"),
        (DPMSolverSDEScheduler(), OPERATOR, "Brownian tree"),
        (FromAnImage(small_unet(), DDPMScheduler()), OPERATOR, "starts from an image"),
        (small_unet(), OPERATOR, "not a UNet2DModel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shaped_is_refused(target, operator, message):
    with pytest.raises(InputError, match=message):
        with_noise(target, operator)


def test_noise_that_is_no_gaussian_image_is_refused_when_it_is_drawn():
    tokens = torch.zeros(2, 16, 4)
    with pytest.raises(InputError, match=r"shape \(2, 16, 4\)"):
        with_noise(DDPMScheduler(), OPERATOR).step(tokens, 500, tokens)
    with pytest.raises(InputError, match=r"does not start from torch\.randn"):
        drawn(with_noise(FromUniformNoise(small_unet(), DDPMScheduler()), OPERATOR))
    assert torch.randn(3).shape == (3,)
