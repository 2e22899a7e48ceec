"""What happens to stored images on their way to a model: Eq. 13's corruption, and the omission of bands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from freqdiff.data.bands import Band, BandSettings
from freqdiff.errors import InputError
from freqdiff.noise.families import BandPass
from freqdiff.noise.grid import band, filtered, half_plane

VALUES_A_CHUNK = 2**22
# Where each split's images are numbered from, so that no two share a corruption.
FIRST_NUMBER = {"train": 0, "validation": 2**32, "test": 2**33}


def to_signal(images: Tensor) -> Tensor:
    """uint8 pixels as floats on [−1, 1]. Other data is stored as a signal already."""
    return images.float() / 127.5 - 1 if images.dtype == torch.uint8 else images


def to_pixels(signal: Tensor) -> Tensor:
    return ((signal + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def kept_frequencies(omitted: Sequence[Band], height: int, width: int) -> Tensor | None:
    """(H, W), true outside the bands; None if there are none."""
    if not omitted:
        return None
    kept = torch.stack([band(*edges, height, width) for edges in omitted]).sum(0) == 0
    if not kept.any():
        raise InputError(f"omitting {','.join(map(str, omitted))} leaves nothing to learn: narrow it.")
    return kept


@dataclass(frozen=True)
class Treatment:
    corruption: Tensor | None = None  # half-plane amplitudes
    kept: Tensor | None = None  # half-plane ones and zeros

    @classmethod
    def of(cls, bands: BandSettings, size: Sequence[int], device: torch.device | str = "cpu") -> Self:
        corruption, kept = None, kept_frequencies(bands.omitted, *size)
        if bands.corruption:
            edges, strength = bands.corruption
            corruption = BandPass(*edges, gain=strength).weights(*size)
        return cls(
            *(None if w is None else half_plane(w).to(device, torch.float32) for w in (corruption, kept))
        )

    def __call__(self, images: Tensor, numbers: Tensor) -> Tensor:
        """The signal of stored `images`. An image's corruption depends on its number alone.

        So it is one fixed float draw, with no copy of the data set: clipping or rounding it would spread it
        to other bands, and a fresh draw each epoch would average it away.
        """
        signal = to_signal(images)
        if self.corruption is not None:
            signal = signal + filtered(_fixed_noise(numbers, images.shape[1:]), self.corruption)
        return signal if self.kept is None else filtered(signal, self.kept)

    @property
    def leaves_corruption(self) -> bool:
        """Whether a model learns some of the corruption, which takes images out of the pixel range."""
        if self.corruption is None:
            return False
        return self.kept is None or bool((self.corruption * self.kept).any())

    def chunks(self, images: np.ndarray | Tensor, split: str = "train") -> Iterator[Tensor]:
        size = max(1, VALUES_A_CHUNK // int(np.prod(images.shape[1:])))
        for start in range(0, len(images), size):
            chunk = torch.asarray(images[start : start + size], copy=True, device="cpu")
            yield self(chunk, FIRST_NUMBER[split] + start + torch.arange(len(chunk)))


def _fixed_noise(numbers: Tensor, shape: torch.Size) -> Tensor:
    """White noise that is the same on every device: SplitMix64 of each value's place in the data set."""
    z = numbers[:, None] * shape.numel() + torch.arange(1, shape.numel() + 1, device=numbers.device)
    z = z * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = (z ^ (z >> shift & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    uniform = ((z >> 41 & 2**23 - 1) + 0.5) / 2**23
    return torch.special.ndtri(uniform).view(-1, *shape)
