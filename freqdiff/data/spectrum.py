"""The mean and power spectrum of a set of images: the Gaussian that samplers start from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from freqdiff.data.dataset import Dataset
from freqdiff.files import atomically, cache_dir

SMALLEST_POWER = 1e-6
IMAGES_MEASURED = 10_000  # each bin's power is then known to about 1 %
VALUES_A_CHUNK = 2**22


def to_signal(pixels: Tensor) -> Tensor:
    """uint8 pixels as floats on [−1, 1]."""
    return pixels.float() / 127.5 - 1


def to_pixels(signal: Tensor) -> Tensor:
    return ((signal + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


@dataclass(frozen=True)
class Spectrum:
    mean: Tensor  # (C, H, W): the mean image μ
    axes: Tensor  # (C, C): the principal colour axes, one a column, the strongest first
    power: Tensor  # (C, H, W): S around μ along each axis, in fft2 order; unit white noise has S = 1

    @classmethod
    def measure(cls, images: np.ndarray | Tensor) -> Self:
        """Of uint8 (N, C, H, W) images, read a chunk at a time."""
        count, channels, height, width = images.shape
        size = max(1, VALUES_A_CHUNK // (channels * height * width))

        def chunk(start: int) -> Tensor:
            return to_signal(torch.asarray(images[start : start + size], copy=True, device="cpu"))

        starts = range(0, count, size)
        mean = sum(chunk(start).sum(0, dtype=torch.float64) for start in starts) / torch.tensor(count)
        cross = torch.zeros(height, width, channels, channels, dtype=torch.float64)
        for start in starts:
            waves = torch.fft.fft2(chunk(start) - mean, norm="ortho")
            cross += torch.einsum("nahw,nbhw->hwab", waves, waves.conj()).real / count
        axes = torch.linalg.eigh(cross.mean((0, 1))).eigenvectors.flip(1)
        power = torch.einsum("ak,hwab,bk->khw", axes, cross, axes).clamp(min=SMALLEST_POWER)
        return cls(mean.float(), axes.float().contiguous(), power.float().contiguous())

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """Of the training images only, measured once."""
        path = cache_dir() / "spectra" / f"{dataset.fingerprint}.safetensors"
        if not path.exists():
            with atomically(path) as scratch:
                save_file(vars(cls.measure(dataset.train[:IMAGES_MEASURED])), scratch)
        return cls(**load_file(path))
