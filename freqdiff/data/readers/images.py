"""Decoding an image file or array to pixels, and checking whether those fit an 8-bit picture."""

import io
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import NotPictures, Refused, Unreadable, check_pixels, too_many_pixels
from freqdiff.data.readers.jpeg import without_filler
from freqdiff.data.readers.profiles import deep_in_srgb, in_srgb
from freqdiff.data.readers.tiff import Stack, as_declared, is_stack
from freqdiff.data.settings import DataKind, Size

# Only these decoders may see users' files, whatever their names: Pillow would pass EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "TGA")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# These are none, the fax codes, LZW, JPEG, Deflate and PackBits. Pillow lacks most others, such as WebP.
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)

_PNG_BIT_DEPTH_AT = 24
_MOST_TEXT_BYTES = 256 * 10**6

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


class Picture(NamedTuple):
    """Pixels as they are stored, before they are turned upright."""

    pixels: Image.Image | np.ndarray
    """An L, RGB or RGBA image, or an unscaled (H, W, C) array. In a picture, an even C includes alpha."""

    size: Size
    """The full height and width, even if `pixels` were decoded at a smaller scale."""

    orientation: int = 1
    box: tuple[float, float, float, float] | None = None
    """The part of `pixels` that the picture covers, if they were decoded at a smaller scale."""

    premultiplied: bool = False
    may_be_bands: bool = False
    """Whether alpha may be a measurement. TIFF writers call any fourth band alpha unless told otherwise."""

    opacity: np.ndarray | None = None
    """(H, W, 1) from 0 to 1, once it has been taken out of an array's channels."""


@contextmanager
def text_limit_lifted() -> Iterator[None]:
    """Raise Pillow's global limits on a PNG's text and profile, which an editing history can exceed."""
    theirs = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MOST_TEXT_BYTES
    try:
        yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = theirs


def turned(size: Size, orientation: int) -> Size:
    """Return `size` after the quarter turn, if any, that an EXIF orientation asks for."""
    return size[::-1] if orientation in (5, 6, 7, 8) else size


def decode(content: bytes, needed: Callable[[Size], Size], hints: Hints, stack: ExitStack) -> Picture:
    """Decode at `needed(upright size)` or larger. A huge image blocks other huge ones until `stack` ends."""
    try:
        if content.startswith(_TIFF_MAGIC):
            return _from_tiff(content, needed, hints, stack)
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
    profile = image.info.get("icc_profile")
    if image.format in ("JPEG", "MPO"):  # A camera's extra frames are only previews and gain maps.
        image.fp = io.BytesIO(without_filler(image, content))
        size, orientation = (image.height, image.width), _orientation(image)
        if kind == "values":
            return _from_samples(_every_channel(image), orientation, kind)
        height, width = turned(needed(turned(size, orientation)), orientation)
        image.decodermaxblock = 2 * len(content)  # Decoding in one call keeps libjpeg on its fast path.
        _, box = image.draft(None, (_DRAFT_MARGIN * width, _DRAFT_MARGIN * height))
        return Picture(_as_shown(image, profile), size, orientation, box)
    if image.format != "TIFF" and getattr(image, "is_animated", False):
        raise Refused(
            f"has {image.n_frames} frames, but one a file is read: save each as its own file, or remove it."
        )
    if image.format == "PNG" and content.endswith(bytes(16)) and b"IEND" not in content:
        raise Unreadable("truncated")  # Pillow skips the checksum that would show a zeroed tail.
    image.load()  # Loading turns a TIFF upright, and finds EXIF data at the end of a PNG.
    size, orientation = (image.height, image.width), _orientation(image)
    if image.format == "PNG" and _pillow_misreads_png(image, content[_PNG_BIT_DEPTH_AT]):
        return _from_samples(imagecodecs.png_decode(content), orientation, kind, profile)
    if image.mode.startswith(("I", "F")):
        return _from_samples(np.asarray(image), orientation, kind, profile)
    if kind == "values":
        return _from_samples(_every_channel(image), orientation, kind)
    return Picture(_as_shown(image, profile), size, orientation)


def _pillow_misreads_png(image: Image.Image, bits: int) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, and finds a transparent grey only at 8 bits."""
    has_transparent_grey = "transparency" in image.info and image.mode != "P" and bits != 8
    return has_transparent_grey or (bits == 16 and image.mode != "I;16")


def _from_tiff(content: bytes, needed: Callable[[Size], Size], hints: Hints, stack: ExitStack) -> Picture:
    """Inspect a TIFF with tifffile. Pillow decodes those whose palette, inks or few bits need converting."""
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
        is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or (
            page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample >= 8
        )
        is_signed = page.sampleformat == tifffile.SAMPLEFORMAT.INT
        is_deep = page.bitspersample > 8
        if hints.kind == "values":
            needs_tifffile = is_plain or has_more or is_signed or is_deep
        elif has_more:
            raise not_grey_or_colour(page.samplesperpixel)
        else:  # Pillow would wrap negative values around, and cannot read grey with alpha in every layout.
            is_exotic = page.bitspersample == 8 and page.compression not in _PILLOW_COMPRESSIONS
            needs_tifffile = is_plain and (is_deep or is_signed or is_exotic or page.samplesperpixel == 2)
        if needs_tifffile:
            _admit(page.imagelength * math.ceil(page.samplesperpixel / 4), page.imagewidth, stack)
            samples = page.asarray(maxworkers=1)
            samples = np.atleast_3d(np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples)
            orientation = _valid_orientation(page.tags.valueof("Orientation", 1))
            premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
            samples = as_declared(samples, page, hints.kind)
            picture = _from_samples(samples, orientation, hints.kind, page.iccprofile, premultiplied)
        else:
            picture = _with_pillow(content, needed, hints.kind, stack)
        return picture._replace(may_be_bands=page.extrasamples == (EXTRASAMPLE.UNASSALPHA,))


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


def full_scale(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def _from_samples(
    samples: np.ndarray,
    orientation: int,
    kind: DataKind,
    profile: bytes | None = None,
    premultiplied: bool = False,
) -> Picture:
    if samples.dtype.kind not in "buif":
        raise Refused(f"holds values of type {samples.dtype}: save them as integers or floats.")
    if not samples.size or samples.ndim not in (2, 3):
        raise Unreadable("damaged")
    samples = samples[..., None] if samples.ndim == 2 else samples
    height, width, channels = samples.shape
    if kind == "auto":
        check_on_grid(samples)
    if kind == "values" or (channels in (1, 3) and not profile):
        return Picture(samples, (height, width), orientation)
    if samples.dtype == np.uint8:
        mode = ("L", "La", "RGB", "RGBa") if premultiplied else ("L", "LA", "RGB", "RGBA")
        image = Image.frombytes(mode[channels - 1], (width, height), samples.tobytes())
        image = image.convert(image.mode.upper()) if premultiplied else image
        return Picture(_as_shown(image, profile), (height, width), orientation)
    if profile:
        colours = 1 if channels < 3 else 3
        samples = np.dstack([deep_in_srgb(samples[..., :colours], profile), samples[..., colours:]])
    return Picture(samples, (height, width), orientation, premultiplied=premultiplied)


def _every_channel(image: Image.Image) -> np.ndarray:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _as_shown(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return an image as L, RGB or RGBA, in sRGB."""
    image.load()
    if image.has_transparency_data:
        shown = image.convert("RGBA")
        if profile:
            colours = in_srgb(shown.convert("L" if image.mode in ("L", "LA") else "RGB"), profile)
            shown = Image.merge("RGBA", (*colours.convert("RGB").split(), shown.getchannel("A")))
        return shown
    image = in_srgb(image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB"), profile)
    return image.convert("RGB") if image.mode == "CMYK" else image


def _orientation(image: Image.Image) -> int:
    try:
        return _valid_orientation(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data raises errors of every type, and viewers show the picture anyway.
        return 1


def _valid_orientation(orientation: Any) -> int:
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
