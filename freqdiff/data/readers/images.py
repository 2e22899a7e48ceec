"""Decoding an image file or array to pixels, and checking whether those fit an 8-bit picture."""

import io
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import NotPictures, Refused, Unreadable, check_pixels, too_many_pixels
from freqdiff.data.readers.tiff import Stack, is_stack
from freqdiff.data.settings import DataKind, Size

# Only these decoders may see users' files, whatever their names: Pillow would pass EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "TGA")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_AT = 24

# libjpeg can decode at 1/2, 1/4 or 1/8 scale. Decoding at this multiple of the target size or more lets the
# later resize hide the artefacts.
_DRAFT_MARGIN = 2

_HUGE_PIXELS = 30_000_000
_ONE_HUGE_IMAGE = threading.Lock()

FLOAT_ROUNDING = 1e-3
_OFF_GRID = 1e-3  # as a fraction of one grey level
_OFF_GRID_IN_FLOAT16 = 0.13


for _library in ("imagecodecs", "tifffile", "PIL.TiffImagePlugin"):
    # The libraries' logs are silenced, because freqdiff reports each bad file itself.
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Picture:
    """Pixels as they are stored, before they are turned upright."""

    pixels: Image.Image | np.ndarray
    """An L or RGB image, or an (H, W, C) array that is not yet scaled. In a picture, C is 1 or 3."""

    size: Size
    """The full height and width, even if `pixels` were decoded at a smaller scale."""

    orientation: int = 1
    box: tuple[float, float, float, float] | None = None
    """The part of `pixels` that the picture covers, if they were decoded at a smaller scale."""

    opacity: np.ndarray | None = None
    """(H, W, 1) from 0 to 1. An array is composited over white later, once the set's white level is known."""


def turned(size: Size, orientation: int) -> Size:
    """Return `size` after the quarter turn, if any, that an EXIF orientation asks for."""
    return size[::-1] if orientation in (5, 6, 7, 8) else size


def decode(content: bytes, needed: Callable[[Size], Size], hints: Hints, stack: ExitStack) -> Picture:
    """Decode at `needed(upright size)` or larger. A huge image blocks other huge ones until `stack` ends."""
    try:
        if content.startswith(_TIFF_MAGIC) and (picture := _with_tifffile(content, hints, stack)):
            return picture
        return _with_pillow(content, needed, hints.kind, stack)
    except (Refused, Unreadable, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise Unreadable("not an image" if content else "empty") from None
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        raise Unreadable("truncated" if "truncated" in str(error).lower() else "damaged") from None


def from_array(samples: np.ndarray, kind: DataKind) -> Picture:
    """Wrap an (H, W, C) array as a `Picture`, treating no channel as alpha."""
    check_pixels(*samples.shape[:2])
    if kind != "values":
        if samples.shape[2] not in (1, 3):
            raise not_grey_or_colour(samples.shape[2])
        samples = samples * np.uint8(255) if samples.dtype == bool else samples
    return _from_samples(samples, 1, kind)


def _with_pillow(content: bytes, needed: Callable[[Size], Size], kind: DataKind, stack: ExitStack) -> Picture:
    image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
    _admit(image.height, image.width, stack)
    if image.format in ("JPEG", "MPO"):  # A camera's extra frames are only previews and gain maps.
        size, orientation = (image.height, image.width), _orientation(image)
        if kind == "values":
            return _from_samples(_every_channel(image), orientation, kind)
        height, width = turned(needed(turned(size, orientation)), orientation)
        image.decodermaxblock = len(content)  # Decoding in one call keeps libjpeg on its fast path.
        _, box = image.draft(None, (_DRAFT_MARGIN * width, _DRAFT_MARGIN * height))
        return Picture(_over_white(image), size, orientation, box)
    if image.format != "TIFF" and getattr(image, "is_animated", False):
        raise Refused(
            f"has {image.n_frames} frames, but one a file is read: save each as its own file, or remove it."
        )
    image.load()  # Loading turns a TIFF upright, and finds EXIF data at the end of a PNG.
    size, orientation = (image.height, image.width), _orientation(image)
    if image.format == "PNG" and _pillow_misreads_png(image, content[_PNG_BIT_DEPTH_AT]):
        import imagecodecs

        return _from_samples(imagecodecs.png_decode(content), orientation, kind)
    if image.mode.startswith(("I", "F")):
        return _from_samples(np.asarray(image), orientation, kind)
    if kind == "values":
        return _from_samples(_every_channel(image), orientation, kind)
    return Picture(_over_white(image), size, orientation)


def _pillow_misreads_png(image: Image.Image, bits: int) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, and finds a transparent grey only at 8 bits."""
    has_transparent_grey = "transparency" in image.info and image.mode != "P" and bits != 8
    return has_transparent_grey or (bits == 16 and image.mode != "I;16")


def _with_tifffile(content: bytes, hints: Hints, stack: ExitStack) -> Picture | None:
    """Inspect a TIFF, which Pillow cannot, and decode it. Return None to leave a picture to Pillow."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        if is_stack(tiff, hints):
            return _one_image(Stack(tiff, hints), hints.kind, stack)
        page = tiff.pages.first
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
        colours = 1 if is_grey else 4 if page.photometric == PHOTOMETRIC.SEPARATED else 3
        has_alpha = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        has_more = page.samplesperpixel > colours + has_alpha
        is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        is_signed = page.sampleformat == tifffile.SAMPLEFORMAT.INT
        if hints.kind == "values":
            if not (is_plain or has_more or is_signed or page.bitspersample > 8):
                return None
        elif has_more:
            raise not_grey_or_colour(page.samplesperpixel)
        elif page.bitspersample <= 8 or not is_plain:
            if hints.kind == "auto" and is_signed and page.asarray(maxworkers=1).min() < 0:
                raise NotPictures("holds negative values.")  # Pillow would wrap negative values around.
            return None
        _admit(page.imagelength, page.imagewidth, stack)
        samples = page.asarray(maxworkers=1)
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples
        if hints.kind == "auto" and has_alpha and tiff.is_shaped and not _looks_like_alpha(samples[..., -1]):
            raise not_grey_or_colour(page.samplesperpixel)
        orientation = int(page.tags.valueof("Orientation", 1))
        return _from_samples(samples, orientation, hints.kind, page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,))


def _one_image(planes: Stack, kind: DataKind, stack: ExitStack) -> Picture:
    layout = planes.layout
    if layout.images > 1:
        raise Refused(
            f"holds {layout.images} images, while the other files hold one: "
            "save each as its own file, or remove it."
        )
    height, width = layout.lengths("HW")
    _admit(height * layout.channels, width, stack)
    return from_array(next(planes.images([0])), kind)


def _looks_like_alpha(channel: np.ndarray) -> bool:
    """Whether a channel is constant or opaque somewhere, since tifffile labels any fourth channel alpha."""
    return channel.max() in (channel.min(), _opaque(channel.dtype))


def _opaque(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def _from_samples(
    samples: np.ndarray, orientation: int, kind: DataKind, premultiplied: bool = False
) -> Picture:
    if samples.dtype.kind not in "buif":
        raise Refused(f"holds values of type {samples.dtype}: save them as integers or floats.")
    samples = np.atleast_3d(samples)
    size = samples.shape[0], samples.shape[1]
    if kind == "auto":
        check_on_grid(samples)
    if kind == "values" or samples.shape[2] in (1, 3):
        return Picture(samples, size, orientation)
    if samples.dtype == np.uint8:
        return Picture(_over_white(Image.fromarray(samples)), size, orientation)
    colour, alpha = samples[..., :-1], samples[..., -1:]
    opacity = alpha.astype(np.float32) / _opaque(alpha.dtype)
    if not premultiplied:
        colour = (colour * opacity).astype(colour.dtype)
    return Picture(colour, size, orientation, opacity=opacity)


def _every_channel(image: Image.Image) -> np.ndarray:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _over_white(image: Image.Image) -> Image.Image:
    image.load()
    if image.has_transparency_data:
        image = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _admit(height: int, width: int, stack: ExitStack) -> None:
    check_pixels(height, width)
    if height * width > _HUGE_PIXELS:
        stack.enter_context(_ONE_HUGE_IMAGE)


def check_on_grid(samples: np.ndarray) -> None:
    """Refuse floats that were never bytes. Bytes leave whole numbers, or 255ths or 256ths up to 1."""
    if samples.dtype.kind != "f":
        return
    tolerance = _OFF_GRID_IN_FLOAT16 if samples.dtype.itemsize == 2 else _OFF_GRID
    samples = samples.astype(np.promote_types(samples.dtype, np.float32), copy=False)
    if (largest := np.abs(samples).max()) <= 255 + FLOAT_ROUNDING:
        for steps in (255, 256) if largest <= 1 + FLOAT_ROUNDING else (1,):
            scaled = samples * steps
            if np.abs(scaled - np.rint(scaled)).max() <= tolerance:
                return
    raise NotPictures("holds floats that 8 bits cannot.")


def not_grey_or_colour(channels: int) -> NotPictures:
    return NotPictures(
        f"has {channels} channels, but a picture is grey or colour: "
        "save the 1 or 3 channels you want, or set data.kind=values."
    )
