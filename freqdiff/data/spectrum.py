"""The mean and power spectrum of a set of images: the Gaussian that samplers start from."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from freqdiff.data.bands import BandSettings
from freqdiff.data.dataset import Dataset
from freqdiff.data.treatment import Treatment
from freqdiff.errors import InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.noise.grid import filtered, half_plane

SMALLEST_POWER = 1e-6
IMAGES_MEASURED = 10_000  # each bin's power is then known to about 1 %
UNTREATED = BandSettings()


@dataclass(frozen=True)
class Spectrum:
    mean: Tensor  # (C, H, W): the mean image μ
    axes: Tensor  # (C, C): the principal colour axes, one a column, the strongest first
    power: Tensor  # (C, H, W): S around μ along each axis, in fft2 order; unit white noise has S = 1

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Signals from the Gaussian itself."""
        white = torch.randn(count, *self.mean.shape, generator=generator)
        return self.shaped(white, half_plane(self.power))

    def shaped(self, white: Tensor, variance: Tensor) -> Tensor:
        """White noise turned into μ plus noise with this half-plane variance along each colour axis."""
        return self.mean + torch.einsum("ck,nkhw->nchw", self.axes, filtered(white, variance.sqrt()))

    @classmethod
    def measure(cls, images: np.ndarray | Tensor, bands: BandSettings = UNTREATED) -> Self:
        """Of stored (N, C, H, W) images as a model sees them, read a chunk at a time."""
        count, channels, height, width = images.shape
        treatment = Treatment.of(bands, (height, width))
        sums = (chunk.sum(0, dtype=torch.float64) for chunk in treatment.chunks(images))
        mean = sum(sums) / torch.tensor(count)
        cross = torch.zeros(height, width, channels, channels, dtype=torch.float64)
        for chunk in treatment.chunks(images):
            waves = torch.fft.fft2(chunk - mean, norm="ortho")
            # The real part of a product with a conjugate, at a fraction of the complex product's cost.
            parts = torch.view_as_real(waves).permute(2, 3, 1, 0, 4).flatten(3)
            cross += parts @ parts.mT / count
        axes = torch.linalg.eigh(cross.mean((0, 1))).eigenvectors.flip(1)
        power = torch.einsum("ak,hwab,bk->khw", axes, cross, axes).clamp(min=SMALLEST_POWER)
        return cls(mean.float(), axes.float().contiguous(), power.float().contiguous())

    @classmethod
    def of_users(cls, images: np.ndarray | Tensor) -> Self:
        """Of uint8 pixels or any floats, spread over the set since it may be sorted by class."""
        spread = torch.asarray(images[:: -(-len(images) // IMAGES_MEASURED)], copy=True, device="cpu")
        if spread.ndim != 4 or not (spread.dtype == torch.uint8 or spread.is_floating_point()):
            raise InputError(
                f"images should be uint8 or float (N, C, H, W), not {images.dtype} {tuple(images.shape)}."
            )
        return cls.measure(spread.float() if spread.is_floating_point() else spread)

    @classmethod
    def of(cls, dataset: Dataset, bands: BandSettings = UNTREATED) -> Self:
        """Of the training images only, measured once."""
        path = (
            cache_dir() / "spectra" / f"{digest(dataset.fingerprint, bands.corrupt, bands.omit)}.safetensors"
        )
        with suppress(OSError, SafetensorError):  # it is missing or damaged
            return cls(**load_file(path))
        spectrum = cls.measure(dataset.train[:IMAGES_MEASURED], bands)
        with atomically(path) as scratch:
            save_file(vars(spectrum), scratch)
        return spectrum
