"""Turning a stored image upright, and resizing it or cutting patches from it."""

import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from freqdiff.data.preprocess.transparency import WHITE, Alpha, flattened, judge_alpha
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import Unreadable
from freqdiff.data.readers.images import Picture, decode, from_array, turned
from freqdiff.data.settings import Size
from freqdiff.data.splits import spread

DEFAULT_SIDE = 64
DIGIT_SIZE = (28, 28)

_DIGIT_BORDER = 2
_VALUES_PER_HOT_PIXEL = 50_000
_MOST_CROPPED_AWAY = 256  # the largest allowed ratio of the resized area to the cropped area
_SAMPLED_PIXELS = 1024
_LARGE_PRIME = 2_654_435_761
_BYTES = np.dtype(np.uint8)


@dataclass(frozen=True)
class Shaping:
    size: Size | None
    """None keeps the size of images up to DEFAULT_SIDE, and resizes larger ones to that."""

    patches: int = 0
    """The most patches to cut at native resolution. 0 resizes the whole image."""

    pad_digits: bool = False
    """Give 28 px images a black border that makes them 32 px."""

    background: int | None = None
    """The grey level under transparent pixels. None is white, unless that would hide the set's shapes."""

    enlarges: bool = True
    """Whether a narrow image is enlarged to DEFAULT_SIDE if there is no `size`. Values never are."""

    def size_for(self, native: Size) -> Size:
        if self.size or max(native) <= DEFAULT_SIDE:
            return self.size or native
        if self.enlarges:
            return DEFAULT_SIDE, DEFAULT_SIDE
        return min(native[0], DEFAULT_SIDE), min(native[1], DEFAULT_SIDE)

    def leaves_alone(self, native: Size) -> bool:
        is_padded = self.pad_digits and native == DIGIT_SIZE
        return self.size_for(native) == native and not self.patches and not is_padded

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

    native: Size
    low: float | np.ndarray = 0
    """The lowest value before resizing. Values have one for each channel."""

    high: float | np.ndarray = 255
    sample: np.ndarray | None = None
    """Some pixels, channels last, from before resizing blurred them. An 8-bit picture needs none."""

    alpha: Alpha | None = None


def shape(stored: bytes | np.ndarray, shaping: Shaping, hints: Hints, position: int) -> Shaped:
    with ExitStack() as stack:
        if isinstance(stored, np.ndarray):
            picture = from_array(stored, hints.kind)
        else:
            picture = decode(stored, shaping.scaled, hints, stack)
        as_values, alpha = hints.kind == "values", None
        if not as_values:
            alpha = judge_alpha(picture)
            picture = flattened(picture, WHITE if shaping.background is None else shaping.background)
        if shaping.pad_digits and picture.size == DIGIT_SIZE:
            picture = _padded(picture)
        native = turned(picture.size, picture.orientation)
        size, scaled = shaping.size_for(native), shaping.scaled(native)
        if not shaping.patches and scaled[0] * scaled[1] > _MOST_CROPPED_AWAY * size[0] * size[1]:
            raise Unreadable(f"a sliver of {native[0]}x{native[1]} pixels")
        resize = _resized_values if as_values else _resized
        pixels = _upright(resize(picture, turned(scaled, picture.orientation)), picture.orientation)
        if shaping.patches:
            patches = _patches(pixels, size, shaping.patches, as_values)
        else:
            patches = pixels[None] if scaled == size else np.array(_centre(pixels, size)[None])
        if as_values:
            return _measured_values(patches, picture, native, position)
        return _measured(patches, picture, native, position, alpha)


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
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize(Image.fromarray(pixels))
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
    if orientation == 1:
        return pixels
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


def _measured(
    patches: np.ndarray, picture: Picture, native: Size, position: int, alpha: Alpha | None
) -> Shaped:
    pixels = picture.pixels
    if isinstance(pixels, Image.Image) or pixels.dtype == _BYTES:
        return Shaped(patches, _BYTES, native, 0, 255, None, alpha)
    if pixels.dtype.kind == "f":
        high, sample = pixels.max(), None
    else:
        colour = patches if picture.opacity is None else patches[..., :-1]
        high, sample = max(_peak(pixels), colour.max()), _sample(pixels, position).reshape(-1, 1)
    return Shaped(
        patches.astype(np.float32), pixels.dtype, native, float(pixels.min()), float(high), sample, alpha
    )


def _measured_values(patches: np.ndarray, picture: Picture, native: Size, position: int) -> Shaped:
    values = np.asarray(picture.pixels)
    planes = np.ascontiguousarray(values.transpose(2, 0, 1))  # NumPy reduces whole planes far faster.
    low, high = planes.min(axis=(1, 2)), planes.max(axis=(1, 2))
    return Shaped(_canonical(patches), values.dtype, native, low, high, _sample(values, position))


def _sample(pixels: np.ndarray, position: int) -> np.ndarray:
    """Return scattered pixels, from other places in each image, so that a set's samples cover every place."""
    height, width, _ = pixels.shape
    if height * width <= _SAMPLED_PIXELS:
        return pixels
    places = (position * _SAMPLED_PIXELS + np.arange(_SAMPLED_PIXELS)) * (_LARGE_PRIME % (height * width))
    return pixels[np.divmod(places % (height * width), width)]


def _canonical(values: np.ndarray) -> np.ndarray:
    """Convert to float64 so that equal values have equal bytes. Adding 0 turns -0 into 0."""
    return np.add(values, 0.0, dtype=np.float64)


def _peak(pixels: np.ndarray) -> float:
    """Return the brightest value, ignoring a sensor's hot pixels, which would darken the whole set."""
    rank = pixels.size - 1 - pixels.size // _VALUES_PER_HOT_PIXEL
    return float(np.partition(pixels, rank, axis=None)[rank])
