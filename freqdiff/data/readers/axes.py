"""Deciding which axes of an array count images and which hold channels. Ambiguous shapes are refused."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freqdiff.data.readers.base import Refused
from freqdiff.data.settings import DataKind

_FEW_CHANNELS = 16
_MOST_CHANNELS = 256  # A hyperspectral camera can have this many.
_NARROWEST_IMAGE = 5
_ONE_FILE_A_SPLIT = 3

_READINGS = {3: ("CHW", "HWC", "NHW"), 4: ("NCHW", "NHWC")}


@dataclass(frozen=True)
class Hints:
    """What is known of a set's files before they are opened."""

    kind: DataKind = "auto"
    axes: str | None = None
    column: str | None = None
    channels: int | None = None
    """The channel count of a data set to match. If given, `axes` is that set's too, and may not apply."""

    files: int = 1
    """How many files of this format the set has."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    axes: str
    """One letter per axis: N, C, H or W. N and C may repeat."""

    def lengths(self, letters: str) -> tuple[int, ...]:
        return tuple(length for length, axis in zip(self.shape, self.axes, strict=True) if axis in letters)

    @property
    def images(self) -> int:
        return math.prod(self.lengths("N"))

    @property
    def channels(self) -> int:
        return math.prod(self.lengths("C"))

    def image(self, values: np.ndarray) -> np.ndarray:
        """Rearrange one image's values from stored order to (H, W, C)."""
        axes = self.axes.replace("N", "")
        image = np.moveaxis(values.reshape(self.lengths("CHW")), (axes.index("H"), axes.index("W")), (0, 1))
        return image.reshape(*image.shape[:2], -1)


def find_layout(shape: tuple[int, ...], hints: Hints, declared: str | None = None) -> Layout:
    """Take the layout from the settings, else from what the file `declared`, else from the shape."""
    if hints.channels:
        for orders in ((declared,), (hints.axes,), _plausible(shape)):
            layouts = [Layout(shape, axes) for axes in orders if axes and len(axes) == len(shape)]
            if len(fitting := [layout for layout in layouts if layout.channels == hints.channels]) == 1:
                return fitting[0]
    elif hints.axes:
        if len(hints.axes) != len(shape):
            raise Refused(f"has shape {shape}, but data.axes is {hints.axes}: give one letter for each axis.")
        return Layout(shape, hints.axes)
    if axes := declared or _evident(shape, hints.files):
        return Layout(shape, axes)
    if len(shape) == 3:
        doubt = "could be one image with channels or many grey ones: set data.axes to CHW, HWC or NHW"
    elif len(shape) == 4:
        doubt = "could have its channels first or last: set data.axes to NCHW or NHWC"
    else:
        doubt = f"has {len(shape)} axes: name them in data.axes, as in {'N' * (len(shape) - 3)}CHW"
    raise Refused(f"is ambiguous: shape {shape} {doubt}.")


def could_be_grey_pictures(shape: tuple[int, ...]) -> bool:
    """Whether the shape has three axes, and neither the first nor the last could be a picture's colours."""
    return len(shape) == 3 and shape[0] != 3 and shape[2] >= _NARROWEST_IMAGE


def is_one_image(shape: tuple[int, ...], files: int) -> bool:
    return _evident(shape, files) in ("CHW", "HWC") and shape[0] > 1


def _plausible(shape: tuple[int, ...]) -> list[str]:
    return [axes for axes in _READINGS.get(len(shape), ()) if axes != "NHW" or shape[2] >= _NARROWEST_IMAGE]


def _evident(shape: tuple[int, ...], files: int) -> str | None:
    if len(shape) == 2:
        return "HW"
    if len(shape) == 3:
        return _evident_of_three(*shape, files=files)
    return _evident_of_four(*shape[1:]) if len(shape) == 4 else None


def _evident_of_three(first: int, middle: int, last: int, *, files: int) -> str | None:
    if files > 1 or first == 1:
        if first <= _FEW_CHANNELS and first < min(middle, last):
            return "CHW"
        if last <= _FEW_CHANNELS and last < min(first, middle):
            return "HWC"
    too_many_for_channels = first > (_FEW_CHANNELS if files <= _ONE_FILE_A_SPLIT else _MOST_CHANNELS)
    could_be_one_image = last < _NARROWEST_IMAGE or last < first == middle
    return "NHW" if too_many_for_channels and not could_be_one_image else None


def _evident_of_four(first: int, middle: int, last: int) -> str | None:
    ends = {"NCHW": (first, last), "NHWC": (last, first)}
    found = [axes for axes, (channels, _) in ends.items() if channels in (1, 3)] or [
        axes
        for axes, (channels, side) in ends.items()
        if channels < min(middle, side) and (channels <= _FEW_CHANNELS or middle == side)
    ]
    return found[0] if len(found) == 1 else None
