"""The images that a model trains on, with their labels and spectrum."""

from collections.abc import Mapping

import numpy as np
import torch

from freqdiff.data.bands import BandSettings
from freqdiff.data.dataset import Dataset
from freqdiff.data.spectrum import Spectrum
from freqdiff.data.splits import SPLITS
from freqdiff.settings.sections import TrainSettings


def training_images(dataset: Dataset, settings: TrainSettings) -> np.ndarray:
    """Return the images as one plain array, which Ray shares between workers without copying."""
    return _trained_on({split: getattr(dataset, split) for split in SPLITS}, settings)


def training_labels(dataset: Dataset, settings: TrainSettings) -> np.ndarray | None:
    return _trained_on(dataset.labels, settings) if dataset.classes else None


def _trained_on(splits: Mapping[str, np.ndarray], settings: TrainSettings) -> np.ndarray:
    if settings.all_images:
        return np.concatenate([splits[split] for split in SPLITS])
    return np.asarray(splits["train"])


def training_spectrum(dataset: Dataset, settings: TrainSettings, band: BandSettings) -> Spectrum:
    """Return the spectrum that training sees. The training split is a fair sample of all the images too."""
    spectrum = Spectrum.of(dataset, band)
    return with_flips(spectrum) if settings.flip else spectrum


def with_flips(spectrum: Spectrum) -> Spectrum:
    """Return the spectrum of a set's images together with their mirror images, along the same axes."""
    mean = (spectrum.mean + spectrum.mean.flip(-1)) / 2
    # A flip swaps each horizontal frequency with its negative.
    within = (spectrum.power + spectrum.power.flip(-1).roll(1, -1)) / 2
    # Each half lies to one side of the common mean, which adds to the variance.
    offset = torch.einsum("ck,chw->khw", spectrum.axes, spectrum.mean - mean)
    between = torch.fft.fft2(offset, norm="ortho").abs().square()
    return Spectrum(mean, spectrum.axes, (within + between).contiguous())
