"""Which stored values are black and white. It is decided once for a whole set, never image by image."""

import math
from typing import Literal, NamedTuple

import numpy as np

from freqdiff.data.limits import NotPictures
from freqdiff.errors import InputError

Depth = Literal["8-bit", "integer", "float"]

_ROUNDING = 1e-3
_OFF_GRID = 1e-3  # of a step
_OFF_GRID_IN_FLOAT16 = 0.13
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Levels(NamedTuple):
    black: int
    white: int


def depth_of(dtype: np.dtype) -> Depth:
    return "8-bit" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"


def find_levels(where: str, depth: Depth, low: float, high: float) -> Levels:
    """The levels for a set whose values run from `low` to `high`."""
    if depth != "float":
        if low >= 0 and high < 2**16:
            # The fewest bits that hold the set: 12-bit values in 16-bit files get 4095, not 65535.
            return Levels(0, 2 ** max(8, round(high).bit_length()) - 1)
    elif low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return Levels(0, 1)
    # A set must use a good part of a wider range, or it may just as well be a narrower one that overshoots.
    elif -1 - _ROUNDING <= low <= -0.25 and high <= 1 + _ROUNDING:
        return Levels(-1, 1)
    elif low >= -_ROUNDING and 64 <= high <= 255 + _ROUNDING:
        return Levels(0, 255)
    known = "0 to 1, -1 to 1 or 0 to 255" if depth == "float" else "0 to 65535"
    raise NotPictures(
        f"{where} holds {depth} values from {low:g} to {high:g}, so black and white are ambiguous: "
        f"scale them to {known}, or set data.kind=values."
    )


def check_on_grid(samples: np.ndarray) -> None:
    """Floats are a picture only if they were bytes once: whole numbers, or 255ths or 256ths up to 1."""
    if samples.dtype.kind != "f":
        return
    tolerance = _OFF_GRID_IN_FLOAT16 if samples.dtype.itemsize == 2 else _OFF_GRID
    samples = samples.astype(np.promote_types(samples.dtype, np.float32), copy=False)
    if (largest := np.abs(samples).max()) <= 255 + _ROUNDING:
        for steps in (255, 256) if largest <= 1 + _ROUNDING else (1,):
            scaled = samples * steps
            if np.abs(scaled - np.rint(scaled)).max() <= tolerance:
                return
    raise NotPictures("holds floats that 8 bits cannot.")


def not_grey_or_colour(channels: int) -> NotPictures:
    return NotPictures(
        f"has {channels} channels, but a picture is grey or colour: "
        "save the 1 or 3 channels you want, or set data.kind=values."
    )


def check_finite(name: str, low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{name} holds NaN or infinite values: replace them, or remove the image.")


def to_uint8(pixels: np.ndarray, levels: Levels, channels: int) -> np.ndarray:
    """(H, W, C) stored values as (channels, H, W) bytes, laid over white if they have an opacity."""
    if pixels.dtype != np.uint8:
        share = (pixels - levels.black) / (levels.white - levels.black)
        if pixels.shape[2] in (2, 4):
            share = share[..., :-1] + (1 - pixels[..., -1:])
        pixels = np.rint(255 * share.clip(0, 1)).astype(np.uint8)
    if pixels.shape[2] < channels:
        pixels = pixels.repeat(channels, axis=2)
    elif pixels.shape[2] > channels:
        pixels = np.rint((pixels * _LUMA).sum(axis=2, keepdims=True)).astype(np.uint8)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))
