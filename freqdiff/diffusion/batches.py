"""Sampling within a device's memory: how many images go through a network at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freqdiff.diffusion.recipes import Predictor

PIXELS_A_BATCH = {"cpu": 100 * 32 * 32, "cuda": 1000 * 32 * 32}


def images_a_batch(size: Sequence[int], device_type: str) -> int:
    height, width = size
    return max(1, PIXELS_A_BATCH.get(device_type, PIXELS_A_BATCH["cpu"]) // (height * width))


def in_parts(predict: Predictor, most: int) -> Predictor:
    """Return a predictor that gives `predict` at most `most` images at a time."""

    def predict_in_parts(x: Tensor, t: Tensor) -> Tensor:
        if len(x) <= most:
            return predict(x, t)
        return torch.cat([predict(*part) for part in zip(x.split(most), t.split(most), strict=True)])

    return predict_in_parts
