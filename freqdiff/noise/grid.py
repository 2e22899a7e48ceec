"""An image's frequency grid (`torch.fft.fft2` order, float64): bands, filtering, tables and resizing."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from freqdiff.errors import InputError

Carry = Literal["pixel", "image", "formula"]


def cycles_per_pixel(height: int, width: int) -> Tensor:
    """Return ‖f‖ of every frequency bin, in cycles per pixel."""
    fy = torch.fft.fftfreq(height, dtype=torch.float64, device="cpu")
    fx = torch.fft.fftfreq(width, dtype=torch.float64, device="cpu")
    return torch.hypot(fy[:, None], fx[None, :])


def radius(height: int, width: int) -> Tensor:
    """Return ‖f‖ scaled as band edges are: 0 at DC and 1 at the corner, where Eq. 11's radius is 0.707."""
    # Rounding makes a bin that lies on a band edge fall on the same side at every image size.
    return (cycles_per_pixel(height, width) / math.sqrt(0.5)).round(decimals=12)


def in_band(r: Any, low: float, high: float) -> Any:
    """Return a mask of the radii in [low, high). A band that ends at 1 includes the corner too."""
    return (r >= low) & ((r < high) | (high == 1))


def band(low: float, high: float, height: int, width: int) -> Tensor:
    """Return Eq. 11's mask, which is 1 inside the band and 0 outside."""
    inside = in_band(radius(height, width), low, high)
    if not inside.any():
        raise InputError(
            f"the band [{low:g}, {high:g}) holds no frequency of a {height}×{width} image: widen it."
        )
    return inside.double()


def radial_profile(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each frequency ring's mean radius and its mean of (..., H, W) `values`. DC is ring 0."""
    height, width = values.shape[-2:]
    cycles_per_image = cycles_per_pixel(height, width) * max(height, width)
    _, ring, counts = cycles_per_image.flatten().round().unique(return_inverse=True, return_counts=True)

    def ring_means(field: Tensor) -> Tensor:
        sums = field.new_zeros(*field.shape[:-2], len(counts))
        return sums.index_add_(-1, ring.to(field.device), field.flatten(-2)) / counts.to(field.device)

    return ring_means(radius(height, width)), ring_means(values)


def half_plane(values: Tensor) -> Tensor:
    """Return the bins of (..., H, W) `values` that `torch.fft.rfft2` keeps."""
    return values[..., : values.shape[-1] // 2 + 1]


def mirrored(values: Tensor) -> Tensor:
    """Return (..., H, W) `values` with each frequency f swapped with −f."""
    return values.flip(-2, -1).roll((1, 1), (-2, -1))


def filtered(images: Tensor, amplitudes: Tensor) -> Tensor:
    """Eq. 6 and 7: scale each frequency of each channel by half-plane `amplitudes`."""
    return torch.fft.irfft2(torch.fft.rfft2(images) * amplitudes, s=images.shape[-2:])


@dataclass(frozen=True)
class Table:
    """One value per frequency, stored as bytes so that an operator that holds the table is hashable."""

    size: tuple[int, int]
    float64: bytes = field(repr=False)

    @classmethod
    def of(cls, values: Any, what: str, frequencies: Sequence[np.ndarray] = ()) -> Self:
        """Build a table of (H, W) `values` in fft2 order, refusing amplitudes that no real noise has."""
        try:
            table = np.asarray(values).astype("<f8", casting="same_kind")
        except (TypeError, ValueError):
            raise InputError(f"{what} should be an (H, W) array of real numbers.") from None
        if table.ndim != 2 or not table.size:
            raise InputError(f"{what} should have the shape (H, W), not {table.shape}.")
        fy, fx = frequencies or np.meshgrid(*map(np.fft.fftfreq, table.shape), indexing="ij")

        def refuse(wrong: np.ndarray, problem: str) -> None:
            if wrong.any():
                first = f"{table[wrong][0]:g} at fy={fy[wrong][0]:g}, fx={fx[wrong][0]:g}"
                raise InputError(f"{what} are {problem}. The first such is {first}.")

        refuse(~np.isfinite(table), "not finite")
        refuse(table < 0, "negative")
        mirrored = np.roll(table[::-1, ::-1], 1, (0, 1))
        uneven = ~np.isclose(table, mirrored, rtol=1e-4, atol=1e-6 * table.max())
        refuse(uneven, "asymmetric, and real noise needs w(fy, fx) = w(−fy, −fx)")
        return cls((table.shape[0], table.shape[1]), ((table + mirrored) / 2).tobytes())

    @property
    def values(self) -> Tensor:
        return torch.frombuffer(bytearray(self.float64), dtype=torch.float64).view(self.size)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.float64).hexdigest()[:8]


def carried(w: Tensor, height: int, width: int, carry: Carry) -> Tensor:
    """Resample (H, W) `w` to a new size, matching frequencies in cycles per `pixel` or per `image`.

    A frequency beyond the old grid takes the weight of the nearest frequency on that grid.
    """
    old = torch.tensor(w.shape, dtype=w.dtype)
    cycles_over = old if carry == "pixel" else torch.tensor([height, width])
    fy, fx = (torch.fft.fftfreq(side, dtype=w.dtype, device="cpu") for side in (height, width))
    bins = (torch.cartesian_prod(fy, fx) * cycles_over).clamp(-old / 2, old / 2)
    # DC has its own gain, so it is left out of the interpolation: new frequencies near DC follow the
    # lowest non-zero frequencies of the old grid.
    smooth = w.clone()
    smooth[0, 0] = _bilinear(w, torch.eye(2, dtype=w.dtype, device="cpu")).mean()
    new = _bilinear(smooth, bins).view(height, width)
    new[0, 0] = w[0, 0]
    # A Nyquist row stands for both +f and −f, so their variances are averaged.
    return ((new.square() + mirrored(new).square()) / 2).sqrt()


def _bilinear(w: Tensor, bins: Tensor) -> Tensor:
    """Interpolate `w` at (N, 2) fractional `bins`, wrapping around because frequencies are periodic."""
    (y, x), (down, right) = bins.floor().long().T, (bins % 1).T

    def row(y: Tensor) -> Tensor:
        y = y % w.shape[0]
        return torch.lerp(w[y, x % w.shape[1]], w[y, (x + 1) % w.shape[1]], right)

    return torch.lerp(row(y), row(y + 1), down)
