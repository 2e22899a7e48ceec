"""The largest inputs we take. Each is checked against a header, before the work it would cause."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image
from rich.filesize import decimal

from freqdiff.errors import InputError

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 500 * 10**6
MAX_UNPACKED_BYTES = 100 * 10**9  # WikiArt is 34 GB
MAX_ROWS = 10_000_000


class Refused(Exception):
    """An image that could only be used by cutting it down or passing a limit. It stops the preparation."""

    def about(self, name: str) -> InputError:
        return InputError(f"{name} {self}")


class NotPictures(Refused, InputError):
    """Data that 8-bit grey or colour cannot hold. With `data.kind=auto` it is read again, as values."""

    def about(self, name: str) -> InputError:
        return NotPictures(f"{name} {self}")


@contextmanager
def pillow_limit_lifted() -> Iterator[None]:
    """Pillow's own limit is a global that warns about large scans and refuses a 200 MP photograph."""
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


def too_many_pixels() -> Refused:
    return Refused(f"has more than {MAX_PIXELS:,} pixels, the limit for one image: shrink or remove it.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_many_pixels()


def check_image_bytes(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(
            f"{name} takes {decimal(size)}, past the limit of {decimal(MAX_IMAGE_BYTES)} for one image: "
            "shrink or remove it."
        )


def check_unpacked(name: str, size: int, rows: int = 0) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to more than the limit of {decimal(MAX_UNPACKED_BYTES)}: give a part of it."
        )
    if rows > MAX_ROWS:
        raise InputError(
            f"{name} holds more than the limit of {MAX_ROWS:,} images a file: give a part of it."
        )
