"""Converting a picture from its embedded colour profile to sRGB."""

import io
from functools import lru_cache

import imagecodecs
import numpy as np
from PIL import Image, ImageCms

# The many versions of the sRGB profile differ from one another by less than this many levels on average.
_SAME_COLOURS = 1
_SRGB = imagecodecs.cms_profile("srgb")


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an L, RGB or CMYK image, or return it as it is if the profile makes no difference."""
    if not profile or not (transform := _transform(profile, image.mode)):
        return image
    if image.mode == "L":
        return image.point(np.rint(_grey_curve(profile)[::257] / 257).astype(int).tolist())
    return transform.apply(image)


def deep_in_srgb(samples: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert (H, W, 1 or 3) samples of 16 bits, which Pillow would first cut to 8."""
    is_grey = samples.shape[2] == 1
    if not profile or samples.dtype.name != "uint16" or not _transform(profile, "L" if is_grey else "RGB"):
        return samples
    if is_grey:
        return _grey_curve(profile)[samples]
    return imagecodecs.cms_transform(
        np.ascontiguousarray(samples, np.uint16), profile, _SRGB, colorspace="rgb"
    )


@lru_cache(maxsize=16)
def _grey_curve(profile: bytes) -> np.ndarray:
    """Return the sRGB level of each 16-bit grey. Little CMS's fast path is several levels off near black."""
    greys, exact = np.arange(2**16, dtype=np.uint16)[None], int(ImageCms.Flags.NOOPTIMIZE)
    colours = imagecodecs.cms_transform(
        greys, profile, _SRGB, colorspace="gray", outcolorspace="rgb", flags=exact
    )
    return colours[0, :, 1]


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB, and for a profile that is damaged or of another mode, which viewers ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (32, 32), np.random.RandomState(0).bytes(32 * 32 * len(mode)))
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).mean() >= _SAME_COLOURS else None
