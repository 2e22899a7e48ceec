"""From an image file's bytes to its pixels."""

import io
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from freqdiff.data.limits import Refused, check_pixels, too_many_pixels
from freqdiff.data.settings import Size
from freqdiff.data.shelf import Unreadable

# Only these decoders see users' bytes, whatever a file is called: Pillow would hand an EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "TGA")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_AT = 24

# libjpeg can decode at 1/2, 1/4 or 1/8 scale. Leaving this factor to our own filter hides the shortcut.
_DRAFT_MARGIN = 2

_HUGE_PIXELS = 30_000_000
_ONE_HUGE_IMAGE = threading.Lock()

for _library in ("imagecodecs", "tifffile", "PIL.TiffImagePlugin"):
    logging.getLogger(_library).addHandler(logging.NullHandler())  # a bad file is reported once, by us


@dataclass(frozen=True)
class Picture:
    """Pixels as they are stored, before they are turned upright."""

    pixels: Image.Image | np.ndarray
    """An L or RGB image, or an (H, W, 1 or 3) array whose values are not yet scaled."""

    size: Size
    """The full height and width, even if `pixels` were decoded at a smaller scale."""

    orientation: int = 1
    box: tuple[float, float, float, float] | None = None
    """The part of `pixels` that the picture covers, if they were decoded at a smaller scale."""

    opacity: np.ndarray | None = None
    """(H, W, 1) from 0 to 1. Arrays cannot be laid over white until the whole set has said what white is."""


def turned(size: Size, orientation: int) -> Size:
    """`size` after the quarter turn, if any, that an EXIF orientation asks for."""
    return size[::-1] if orientation in (5, 6, 7, 8) else size


def decode(content: bytes, needed: Callable[[Size], Size], stack: ExitStack) -> Picture:
    """Decode at `needed(upright size)` or more. A huge image holds off other huge ones until `stack` ends."""
    try:
        if content.startswith(_TIFF_MAGIC) and (picture := _deep_tiff(content, stack)):
            return picture
        return _with_pillow(content, needed, stack)
    except (Refused, Unreadable, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise Unreadable("not an image" if content else "empty") from None
    except Exception as error:  # decoders raise errors of every type on damaged files
        raise Unreadable("truncated" if "truncated" in str(error).lower() else "damaged") from None


def _with_pillow(content: bytes, needed: Callable[[Size], Size], stack: ExitStack) -> Picture:
    image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
    _admit(image.height, image.width, stack)
    if image.format in ("JPEG", "MPO"):  # a camera's further frames are previews and gain maps
        size, orientation = (image.height, image.width), _orientation(image)
        height, width = turned(needed(turned(size, orientation)), orientation)
        image.decodermaxblock = len(content)  # in one call, which keeps libjpeg on its fast path
        _, box = image.draft(None, (_DRAFT_MARGIN * width, _DRAFT_MARGIN * height))
        return Picture(_over_white(image), size, orientation, box)
    if image.format != "TIFF" and getattr(image, "is_animated", False):
        raise _too_many(image.n_frames, "frames")
    image.load()  # turns a TIFF upright, and finds EXIF at the end of a PNG
    size, orientation = (image.height, image.width), _orientation(image)
    if image.format == "PNG" and _pillow_misreads_png(image, content[_PNG_BIT_DEPTH_AT]):
        import imagecodecs

        return _from_samples(imagecodecs.png_decode(content), orientation)
    if image.mode.startswith(("I", "F")):
        return _from_samples(np.asarray(image), orientation)
    return Picture(_over_white(image), size, orientation)


def _pillow_misreads_png(image: Image.Image, bits: int) -> bool:
    """It keeps only the high byte of 16-bit colour, and finds a transparent grey only at 8 bits."""
    has_transparent_grey = "transparency" in image.info and image.mode != "P" and bits != 8
    return has_transparent_grey or (bits == 16 and image.mode != "I;16")


def _deep_tiff(content: bytes, stack: ExitStack) -> Picture | None:
    """Check what a TIFF holds, which Pillow does not tell, and decode it if it has more than 8 bits."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        planes = page.imagedepth * sum(not getattr(each, "is_reduced", False) for each in tiff.pages)
        planes = max(planes, (tiff.imagej_metadata or {}).get("images", 1))
        if planes > 1:
            raise _too_many(planes, "planes")
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
        colours = 1 if is_grey else 4 if page.photometric == PHOTOMETRIC.SEPARATED else 3
        has_alpha = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        if page.samplesperpixel > colours + has_alpha:
            raise Refused(
                f"has {page.samplesperpixel} channels, but only grey or colour, and alpha, are read: "
                "save the 1 or 3 channels you want."
            )
        if page.bitspersample <= 8 or page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            return None
        _admit(page.imagelength, page.imagewidth, stack)
        samples = page.asarray(maxworkers=1)
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples
        orientation = int(page.tags.valueof("Orientation", 1))
        return _from_samples(samples, orientation, page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,))


def _from_samples(samples: np.ndarray, orientation: int, premultiplied: bool = False) -> Picture:
    samples = np.atleast_3d(samples)
    size = samples.shape[0], samples.shape[1]
    if samples.shape[2] in (1, 3):
        return Picture(samples, size, orientation)
    if samples.dtype == np.uint8:
        return Picture(_over_white(Image.fromarray(samples)), size, orientation)
    colour, alpha = samples[..., :-1], samples[..., -1:]
    opacity = alpha.astype(np.float32) / (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
    if not premultiplied:
        colour = (colour * opacity).astype(colour.dtype)
    return Picture(colour, size, orientation, opacity=opacity)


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


def _too_many(count: int, what: str) -> Refused:
    return Refused(f"has {count} {what}, but one a file is read: save each as its own file, or remove it.")
