"""Sampling within a device's memory: how many images go through a network at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

PIXELS_A_BATCH = {"cpu": 100 * 32 * 32, "cuda": 1000 * 32 * 32}


def images_a_batch(size: Sequence[int], device_type: str) -> int:
    height, width = size
    return max(1, PIXELS_A_BATCH.get(device_type, PIXELS_A_BATCH["cpu"]) // (height * width))


def in_parts(predict: Callable[..., Tensor], most: int) -> Callable[..., Tensor]:
    """Return a predictor that gives `predict` at most `most` images at a time."""

    def predict_in_parts(*inputs: Tensor) -> Tensor:
        if len(inputs[0]) <= most:
            return predict(*inputs)
        return torch.cat([predict(*part) for part in zip(*(v.split(most) for v in inputs), strict=True)])

    return predict_in_parts
