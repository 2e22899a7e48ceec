"""Turning a stored image upright, resizing it or cutting patches, and scaling pictures to 8 bits."""

import math
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import File, NotPictures, Stored, Unreadable
from freqdiff.data.readers.images import FLOAT_ROUNDING, Picture, decode, from_array, turned
from freqdiff.data.settings import Size
from freqdiff.data.splits import spread
from freqdiff.errors import InputError

DEFAULT_SIDE = 64
DIGIT_SIZE = (28, 28)

_DIGIT_BORDER = 2
_VALUES_PER_HOT_PIXEL = 50_000
_MOST_CROPPED_AWAY = 256  # the largest allowed ratio of the resized area to the cropped area

Depth = Literal["8-bit", "integer", "float"]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Shaping:
    size: Size | None
    """None keeps the size of images up to DEFAULT_SIDE, and resizes larger ones to that."""

    patches: int = 0
    """The most patches to cut at native resolution. 0 resizes the whole image."""

    pad_digits: bool = False
    """Give 28 px images a black border that makes them 32 px."""

    def size_for(self, native: Size) -> Size:
        return self.size or (native if max(native) <= DEFAULT_SIDE else (DEFAULT_SIDE, DEFAULT_SIDE))

    def scaled(self, native: Size) -> Size:
        """Return the smallest size of this aspect ratio that covers the target, rounded as in torchvision."""
        if self.patches:
            return native
        (height, width), (rows, columns) = self.size_for(native), native
        return max(height, width * rows // columns), max(width, height * columns // rows)


class Shaped(NamedTuple):
    patches: np.ndarray
    """(K, H, W, C). Values are float64. In a picture, a second or fourth channel is opacity."""

    dtype: np.dtype
    """The type that the image was stored as."""

    low: float
    high: float
    is_grey: bool = False


def shape(stored: Stored, shaping: Shaping, hints: Hints) -> Shaped:
    with ExitStack() as stack:
        picture = _picture(stored, shaping, hints, stack)
        if shaping.pad_digits and picture.size == DIGIT_SIZE:
            picture = _padded(picture)
        native = turned(picture.size, picture.orientation)
        size, scaled = shaping.size_for(native), shaping.scaled(native)
        if not shaping.patches and scaled[0] * scaled[1] > _MOST_CROPPED_AWAY * size[0] * size[1]:
            raise Unreadable(f"a sliver of {native[0]}x{native[1]} pixels")
        as_values = hints.kind == "values"
        resize = _resized_values if as_values else _resized
        pixels = _upright(resize(picture, turned(scaled, picture.orientation)), picture.orientation)
        if shaping.patches:
            patches = _patches(pixels, size, shaping.patches, as_values)
        else:
            patches = np.array(_centre(pixels, size)[None])
        return _measured_values(patches, picture) if as_values else _measured(patches, picture)


def _picture(stored: Stored, shaping: Shaping, hints: Hints, stack: ExitStack) -> Picture:
    if isinstance(stored, Unreadable):
        raise stored
    if isinstance(stored, np.ndarray):
        return from_array(stored, hints.kind)
    if isinstance(stored, File):
        try:
            with stored.open() as file:
                stored = file.read()
        except OSError as error:
            raise Unreadable(str(error.strerror).lower()) from None
    return decode(stored, shaping.scaled, hints, stack)


def _padded(picture: Picture) -> Picture:
    border = ((_DIGIT_BORDER,), (_DIGIT_BORDER,), (0,))
    pixels = np.atleast_3d(np.asarray(picture.pixels))
    # The border must be black, which is −1 rather than 0 for floats on [−1, 1].
    pixels = np.pad(pixels, border, constant_values=-1 if pixels.min() < -0.5 else 0)
    opacity = None if picture.opacity is None else np.pad(picture.opacity, border, constant_values=1)
    return Picture(pixels, pixels.shape[:2], picture.orientation, opacity=opacity)


def _resized(picture: Picture, size: Size) -> np.ndarray:
    def resize(image: Image.Image) -> np.ndarray:
        # Pillow widens the filter as it shrinks, so this is antialiased, and bilinear never overshoots.
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, picture.box))

    pixels = picture.pixels
    if isinstance(pixels, Image.Image):
        return np.atleast_3d(np.asarray(pixels) if size == picture.size else resize(pixels))
    if picture.opacity is not None:
        pixels = np.concatenate([pixels, picture.opacity], axis=2, dtype=np.float32)
    if size == picture.size:
        return pixels
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    return np.dstack([resize(Image.fromarray(plane.astype(dtype))) for plane in np.moveaxis(pixels, 2, 0)])


def _resized_values(picture: Picture, size: Size) -> np.ndarray:
    def resize(plane: np.ndarray) -> np.ndarray:
        # Pillow resizes in float32, so a large offset or an extreme scale is taken out and put back.
        low = float(plane.min())
        span = float(plane.max()) - low or 1.0
        shares = Image.fromarray(((plane.astype(np.float64) - low) / span).astype(np.float32))
        return low + span * np.asarray(shares.resize(size[::-1], Image.Resampling.BILINEAR), np.float64)

    values = np.asarray(picture.pixels)
    if size == picture.size:
        return values
    with np.errstate(invalid="ignore"):  # NaN and infinity are reported later, with the file's name.
        return np.dstack([resize(plane) for plane in np.moveaxis(values, 2, 0)])


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _centre(pixels: np.ndarray, size: Size) -> np.ndarray:
    top, left = (round((have - want) / 2) for have, want in zip(pixels.shape, size, strict=False))
    return pixels[top : top + size[0], left : left + size[1]]


def _patches(pixels: np.ndarray, size: Size, most: int, as_values: bool) -> np.ndarray:
    """Cut disjoint tiles spread over the image. The pixels seed the choice, so duplicate images agree."""
    height, width = size
    rows, columns = pixels.shape[0] // height, pixels.shape[1] // width
    if not rows * columns:
        raise Unreadable(f"smaller than a patch of {height}x{width}; lower data.size")
    grid = _centre(pixels, (rows * height, columns * width))
    seeds = grid[::height, ::width, 0]
    seed = zlib.crc32((_canonical(seeds) if as_values else seeds).tobytes())
    chosen = spread(rows * columns, most, seed)
    corners = zip(chosen // columns * height, chosen % columns * width, strict=True)
    return np.stack([grid[top : top + height, left : left + width] for top, left in corners])


def _measured(patches: np.ndarray, picture: Picture) -> Shaped:
    colour = patches if picture.opacity is None else patches[..., :-1]
    if isinstance(picture.pixels, Image.Image) or picture.pixels.dtype == np.uint8:
        # Lossy formats can leave the channels of a grey image one level apart.
        return Shaped(patches, np.dtype(np.uint8), 0, 255, _is_grey(colour, slack=1))
    dtype = picture.pixels.dtype
    low = picture.pixels.min()
    high = picture.pixels.max() if dtype.kind == "f" else max(_peak(picture.pixels), colour.max())
    return Shaped(patches.astype(np.float32), dtype, float(low), float(high), _is_grey(colour, slack=0))


def _measured_values(patches: np.ndarray, picture: Picture) -> Shaped:
    values = np.asarray(picture.pixels)
    return Shaped(_canonical(patches), values.dtype, float(values.min()), float(values.max()))


def _canonical(values: np.ndarray) -> np.ndarray:
    """Convert to float64 so that equal values have equal bytes. Adding 0 turns -0 into 0."""
    return values.astype(np.float64) + 0.0


def _peak(pixels: np.ndarray) -> float:
    """Return the brightest value, ignoring a sensor's hot pixels, which would darken the whole set."""
    rank = pixels.size - 1 - pixels.size // _VALUES_PER_HOT_PIXEL
    return float(np.partition(pixels, rank, axis=None)[rank])


def _is_grey(colour: np.ndarray, slack: int) -> bool:
    if colour.shape[-1] == 1:
        return True
    red, green, blue = np.moveaxis(colour, -1, 0).astype(np.float32)
    return bool(np.abs(red - green).max() <= slack and np.abs(blue - green).max() <= slack)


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


def check_finite(name: str, low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{name} holds NaN or infinite values: replace them, or remove the image.")


def to_uint8(pixels: np.ndarray, levels: Levels, channels: int) -> np.ndarray:
    """Convert (H, W, C) stored values to uint8 (channels, H, W), compositing any opacity over white."""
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
