"""Deciding which axes of an array count images and which hold channels. Ambiguous shapes are refused."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from freqdiff.data.readers.base import Refused
from freqdiff.data.settings import DataKind, DataSettings
from freqdiff.terminal import counted

_COLOURS = 4
_FEW_CHANNELS = 16
_MOST_CHANNELS = 256  # A hyperspectral camera can have this many.
_TALLEST = 1.8  # This is just over 16:9.
_ONE_FILE_A_SPLIT = 3

_READINGS = {3: ("NHW", "HWN", "CHW", "HWC"), 4: ("NCHW", "NHWC", "NNHW", "HWCN", "HWNC")}

# Planes of bytes may be the frames of a clip, and the pages of a TIFF are known to have the image's sides.
Planes = Literal["bytes", "pages", None]


@dataclass(frozen=True)
class Hints:
    """What is known of a set's files before they are opened. Most fields are `data.*` settings."""

    kind: DataKind = "auto"
    axes: str | None = None
    column: str | None = None
    shape: tuple[int, ...] | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    channels: int | None = None
    """The channel count of a data set to match. If given, `axes` is that set's too, and may not apply."""

    files: int = 1
    """How many files or arrays like this one the set has."""

    @classmethod
    def of(cls, given: DataSettings) -> "Hints":
        return cls(given.kind, given.axes, given.column, given.shape, given.include, given.exclude)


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

    def __str__(self) -> str:
        images, (height, width) = counted(self.images, "image"), self.lengths("HW")
        return (
            f"data.axes={self.axes} for {images} of {height}x{width} with {counted(self.channels, 'channel')}"
        )


def find_layout(
    shape: tuple[int, ...], hints: Hints, declared: str | None = None, planes: Planes = None
) -> Layout:
    """Take the layout from the settings, else from what the file `declared`, else from the shape."""
    readings = _READINGS.get(len(shape)) or ["N" * (len(shape) - 3) + axes for axes in ("CHW", "HWC")]
    if hints.channels:
        for orders in ((declared,), (hints.axes,), readings[:2] if len(shape) > 3 else ("NHW", "CHW", "HWC")):
            layouts = [Layout(shape, axes) for axes in orders if axes and len(axes) == len(shape)]
            if len(fitting := [layout for layout in layouts if layout.channels == hints.channels]) == 1:
                return fitting[0]
    elif hints.axes:
        if len(hints.axes) != len(shape):
            raise Refused(f"has shape {shape}, but data.axes is {hints.axes}: give one letter for each axis.")
        return Layout(shape, hints.axes)
    if axes := declared or _certain(shape, hints.files, planes):
        return Layout(shape, axes)
    choices = "; ".join(str(Layout(shape, axes)) for axes in readings)
    raise Refused(f"is ambiguous: its shape is {shape}. Set {choices}; or name its axes in another order.")


def _certain(shape: tuple[int, ...], files: int, planes: Planes) -> str | None:
    if len(shape) == 4:
        count, *image = shape
        colours = [axes for axes, length in (("CHW", image[0]), ("HWC", image[2])) if length in (1, 3)]
        axes = colours[0] if len(colours) == 1 else _one_image(*image)
        # A volume may start with its two sides, and a clip with its colours.
        is_volume = axes == "HWC" and count == image[0] != image[1]
        is_clip = axes == "CHW" and files > _ONE_FILE_A_SPLIT and 1 < count <= _COLOURS < image[0]
        return f"N{axes}" if axes and not (is_volume or is_clip) else None
    if len(shape) != 3:
        return "HW" if len(shape) == 2 else None
    count, height, width = shape
    ends_in_sides = height == width != count or count / height > max(_TALLEST, height / width, width / height)
    is_stack = width > _COLOURS and (ends_in_sides or planes == "pages")
    axes = _one_image(*shape) if files > 1 or count == 1 else None
    if axes and not (count > _COLOURS and (is_stack if axes == "HWC" else planes == "bytes")):
        return axes
    # Where there are many files, each may be one image, and its first axis the channels.
    is_shard = files <= _ONE_FILE_A_SPLIT or (planes and count > _MOST_CHANNELS)
    is_long = count > (_COLOURS if planes == "bytes" else _FEW_CHANNELS)
    return "NHW" if is_stack and is_shard and is_long else None


def _one_image(first: int, middle: int, last: int) -> str | None:
    if first <= _FEW_CHANNELS and first < min(middle, last):
        return "CHW"
    return "HWC" if last <= _FEW_CHANNELS and last < min(first, middle) else None
