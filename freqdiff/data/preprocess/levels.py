"""Scaling pictures to 8 bits, by black and white levels that are chosen once for a set."""

from typing import Literal, NamedTuple

import numpy as np

from freqdiff.data.readers.base import NotPictures
from freqdiff.data.readers.images import FLOAT_ROUNDING

Depth = Literal["8-bit", "integer", "float"]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Levels(NamedTuple):
    black: int
    white: int


def depth_of(dtype: np.dtype) -> Depth:
    return "8-bit" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"


def find_levels(where: str, depth: Depth, low: float, high: float) -> Levels:
    """Return the black and white levels of a set whose values run from `low` to `high`."""
    if depth != "float":
        if low >= 0 and high < 2**16:
            # White is set by the fewest bits that hold the set, so 12-bit data in 16-bit files gets 4095.
            return Levels(0, 2 ** max(8, round(high).bit_length()) - 1)
    elif low >= -FLOAT_ROUNDING and high <= 1 + FLOAT_ROUNDING:
        return Levels(0, 1)
    # A wider range is accepted only if the set uses much of it, or the set could be [0, 1] with overshoot.
    elif -1 - FLOAT_ROUNDING <= low <= -0.25 and high <= 1 + FLOAT_ROUNDING:
        return Levels(-1, 1)
    elif low >= -FLOAT_ROUNDING and 64 <= high <= 255 + FLOAT_ROUNDING:
        return Levels(0, 255)
    known = "0 to 1, -1 to 1 or 0 to 255" if depth == "float" else "0 to 65535"
    raise NotPictures(
        f"{where} holds {depth} values from {low:g} to {high:g}, so black and white are ambiguous: "
        f"scale them to {known}, or set data.kind=values."
    )


def is_grey(images: np.ndarray) -> bool:
    """Whether (N, C, H, W) pictures have no colour."""
    if images.shape[1] < 3:
        return True
    # Lossy formats can leave the channels of a grey image one level apart.
    slack = 1 if images.dtype == np.uint8 else 0
    red, green, blue = images.swapaxes(0, 1)[:3].astype(np.float32)
    return bool(np.abs(red - green).max() <= slack and np.abs(blue - green).max() <= slack)


def to_uint8(pixels: np.ndarray, levels: Levels, channels: int, background: int) -> np.ndarray:
    """Convert (H, W, C) stored values to uint8 (channels, H, W), laying any opacity over `background`."""
    if pixels.dtype != np.uint8:
        share = (pixels - levels.black) / (levels.white - levels.black)
        if pixels.shape[2] in (2, 4):
            share = share[..., :-1] + (1 - pixels[..., -1:]) * (background / 255)
        pixels = np.rint(255 * share.clip(0, 1)).astype(np.uint8)
    if pixels.shape[2] < channels:
        pixels = pixels.repeat(channels, axis=2)
    elif pixels.shape[2] > channels:
        pixels = np.rint((pixels * _LUMA).sum(axis=2, keepdims=True)).astype(np.uint8)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))
