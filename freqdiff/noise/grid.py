"""The frequencies of an image, in `torch.fft.fft2` order and float64."""

import math
from typing import Any

import torch
from torch import Tensor

from freqdiff.errors import InputError


def cycles_per_pixel(height: int, width: int) -> Tensor:
    """‖f‖ of every bin."""
    fy = torch.fft.fftfreq(height, dtype=torch.float64, device="cpu")
    fx = torch.fft.fftfreq(width, dtype=torch.float64, device="cpu")
    return torch.hypot(fy[:, None], fx[None, :])


def radius(height: int, width: int) -> Tensor:
    """‖f‖ on the scale of band edges: 0 at DC, 1 at the corner. Eq. 11's radius stops at 0.707."""
    # Rounded, so that a bin which lies on an edge falls on the same side at every size.
    return (cycles_per_pixel(height, width) / math.sqrt(0.5)).round(decimals=12)


def in_band(r: Any, low: float, high: float) -> Any:
    """Which of a tensor or array of radii lie in [low, high). A band that ends at 1 holds the corner too."""
    return (r >= low) & ((r < high) | (high == 1))


def band(low: float, high: float, height: int, width: int) -> Tensor:
    """Eq. 11: 1 in the band, else 0."""
    inside = in_band(radius(height, width), low, high)
    if not inside.any():
        raise InputError(
            f"the band [{low:g}, {high:g}) holds no frequency of a {height}×{width} image: widen it."
        )
    return inside.double()


def radial_profile(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean radius of each ring of bins, and the mean of (..., H, W) `values` over it. DC is ring 0."""
    height, width = values.shape[-2:]
    cycles_per_image = cycles_per_pixel(height, width) * max(height, width)
    _, ring, counts = cycles_per_image.flatten().round().unique(return_inverse=True, return_counts=True)

    def ring_means(field: Tensor) -> Tensor:
        sums = field.new_zeros(*field.shape[:-2], len(counts))
        return sums.index_add_(-1, ring.to(field.device), field.flatten(-2)) / counts.to(field.device)

    return ring_means(radius(height, width)), ring_means(values)


def half_plane(values: Tensor) -> Tensor:
    """The bins of (..., H, W) `values` that `torch.fft.rfft2` keeps."""
    return values[..., : values.shape[-1] // 2 + 1]


def mirrored(values: Tensor) -> Tensor:
    """(..., H, W) `values` at −f."""
    return values.flip(-2, -1).roll((1, 1), (-2, -1))


def filtered(images: Tensor, amplitudes: Tensor) -> Tensor:
    """Eq. 6 and 7: scale each frequency of each channel by half-plane `amplitudes`."""
    return torch.fft.irfft2(torch.fft.rfft2(images) * amplitudes, s=images.shape[-2:])
