"""Inception v3 as a feature extractor, on torchvision's blocks."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.inception import BasicConv2d, Inception3

NATIVE_PX = 299
# Rounding in the first layers shifts whole flat regions alike, which the spatial mean cannot average away.
FLOAT32_BLOCKS = 2


class Inception(nn.Module):
    """The ImageNet network of torchvision and timm. Its 768 features are the spatial mean of Mixed_6e."""

    def __init__(self, weights: Mapping[str, Tensor], input_px: int) -> None:
        super().__init__()
        self.input_px = input_px
        self.blocks = _blocks_through("Mixed_6e", weights)

    def forward(self, pixels: Tensor) -> Tensor:
        # These weights came from TensorFlow, so they expect inputs in [−1, 1], not ImageNet normalisation.
        x = F.interpolate(pixels / 127.5 - 1, self.input_px, mode="bilinear", antialias=True)
        x = self.blocks[:FLOAT32_BLOCKS](x.contiguous(memory_format=torch.channels_last))
        # bf16 halves the time. A smaller input leaves too few positions to average its rounding over.
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16() and self.input_px >= NATIVE_PX):
            x = self.blocks[FLOAT32_BLOCKS:](x)
        return x.mean(dim=(2, 3), dtype=torch.float32)


class FidInception(nn.Module):
    """TensorFlow's 2015 graph, which published FIDs use. Its 2048 features come from pool3."""

    last_block = "Mixed_7c"

    def __init__(self, weights: Mapping[str, Tensor], input_px: int) -> None:
        super().__init__()
        self.input_px = input_px
        self.blocks = _blocks_through(self.last_block, weights)
        # The 2015 graph leaves padding out of its average pools, and its last block uses a max pool.
        for name, block in list(self.blocks.named_children()):
            if hasattr(block, "branch_pool"):
                pool = F.max_pool2d if name == "Mixed_7c" else _average_without_padding
                setattr(self.blocks, name, _with_pool(block, pool))

    def forward(self, pixels: Tensor) -> Tensor:
        x = _resize_like_tensorflow_1((pixels - 128) / 128, self.input_px)
        return self.blocks(x.contiguous(memory_format=torch.channels_last)).mean(dim=(2, 3))


class FidInception768(FidInception):
    """The same graph as far as Mixed_6e, whose spatial mean torch-fidelity calls the `768` features."""

    last_block = "Mixed_6e"


def cpu_has_bf16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def _blocks_through(last: str, weights: Mapping[str, Tensor]) -> nn.Sequential:
    """Return the network's blocks up to `last`, with each batch norm folded into its convolution."""
    with torch.device("meta"):
        layers = list(Inception3(aux_logits=False, init_weights=False).named_children())
    blocks = nn.Sequential(OrderedDict(layers[: [name for name, _ in layers].index(last) + 1]))
    blocks.load_state_dict(weights, assign=True)
    for unit in list(blocks.eval().modules()):
        if isinstance(unit, BasicConv2d):
            unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()
    return blocks.to(memory_format=torch.channels_last)


def _average_without_padding(x: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    return F.avg_pool2d(x, kernel_size, stride, padding, count_include_pad=False)


def _with_pool(block: nn.Module, pool: Callable[..., Tensor]) -> nn.Module:
    traced = fx.symbolic_trace(block)
    (node,) = traced.graph.find_nodes(op="call_function", target=F.avg_pool2d)
    node.target = pool
    traced.recompile()
    return traced


def _resize_like_tensorflow_1(x: Tensor, size: int) -> Tensor:
    """Resize bilinearly, without antialiasing, measuring from pixel corners rather than centres."""
    for _ in ("width", "height"):
        length = x.shape[-1]
        position = torch.arange(size, device=x.device) * (length / size)
        before = position.long()
        after = (before + 1).clamp(max=length - 1)
        x = torch.lerp(x[..., before], x[..., after], position - before).mT
    return x
