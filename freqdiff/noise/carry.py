"""Carrying weights from the size they were searched at to another."""

from typing import Literal

import torch
from torch import Tensor

from freqdiff.noise.grid import mirrored

Carry = Literal["pixel", "image", "formula"]


def carried(w: Tensor, height: int, width: int, carry: Carry) -> Tensor:
    """(H, W) `w` read off at the new size's frequencies, in cycles a `pixel` or cycles an `image`.

    A frequency that the old size did not have takes the weight of the nearest that it did.
    """
    old = torch.tensor(w.shape, dtype=w.dtype)
    cycles_over = old if carry == "pixel" else torch.tensor([height, width])
    fy, fx = (torch.fft.fftfreq(side, dtype=w.dtype, device="cpu") for side in (height, width))
    bins = (torch.cartesian_prod(fy, fx) * cycles_over).clamp(-old / 2, old / 2)
    # DC stands apart, as `dc_gain` does: the new low frequencies beside it follow the old lowest ones.
    smooth = w.clone()
    smooth[0, 0] = _bilinear(w, torch.eye(2, dtype=w.dtype, device="cpu")).mean()
    new = _bilinear(smooth, bins).view(height, width)
    new[0, 0] = w[0, 0]
    return ((new.square() + mirrored(new).square()) / 2).sqrt()  # a Nyquist row stands for both +f and −f


def _bilinear(w: Tensor, bins: Tensor) -> Tensor:
    """At (N, 2) fractional `bins`, wrapping round as frequencies do."""
    (y, x), (down, right) = bins.floor().long().T, (bins % 1).T

    def row(y: Tensor) -> Tensor:
        y = y % w.shape[0]
        return torch.lerp(w[y, x % w.shape[1]], w[y, (x + 1) % w.shape[1]], right)

    return torch.lerp(row(y), row(y + 1), down)
