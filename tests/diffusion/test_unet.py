import copy

import pytest
import torch
from diffusers import UNet2DModel

from freqdiff.diffusion.unet import FastResnet, FastUpsample, with_fast_blocks


def unet(**options):
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    config = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 2} | blocks
    return UNet2DModel(**config | options).double()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"act_fn": "mish"},
        {"dropout": 0.3},
        {"mid_block_scale_factor": 2},
        {"resnet_time_scale_shift": "scale_shift"},
        {"downsample_type": "resnet", "upsample_type": "resnet"},
        {"up_block_types": ["ResnetUpsampleBlock2D", "UpBlock2D"]},
    ],
    ids=str,
)
def test_lean_blocks_give_the_answers_and_gradients_of_diffusers_own(options, layout):
    stock = unet(**options)
    ours = with_fast_blocks(copy.deepcopy(stock)).to(memory_format=layout)
    x, t = (
        torch.randn(3, 3, 6, 10, dtype=torch.float64).contiguous(memory_format=layout),
        torch.tensor([0, 9, 999]),
    )
    results = []
    for network in stock, ours:
        torch.manual_seed(1)
        answer = network.train("dropout" not in options or layout == torch.contiguous_format)(x, t).sample
        results.append([answer, *torch.autograd.grad(answer.square().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results)
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_the_usual_blocks_are_all_made_lean():
    kinds = [type(block) for block in with_fast_blocks(unet()).modules()]
    assert (kinds.count(FastResnet), kinds.count(FastUpsample)) == (8, 1)


def test_lean_blocks_train_under_bf16():
    network, x = with_fast_blocks(unet().float()), torch.randn(2, 3, 4, 4)
    exact = network(x, 5).sample
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network(x, 5).sample
    rounded.float().square().sum().backward()
    torch.testing.assert_close(rounded.float(), exact, atol=0.05, rtol=0)
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
