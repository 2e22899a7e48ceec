"""Decoding small, plain PNGs with libpng alone, because Pillow takes longer to open one than to decode it."""

import struct
from collections.abc import Sequence

import imagecodecs
import numpy as np

MOST_BYTES = 2**16

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">16xII5s4x")
_CHUNK = struct.Struct(">I4s")
_FORMS = bytes([8, 0, 0, 0, 0]), bytes([8, 2, 0, 0, 0])  # 8-bit grey and colour, without interlacing
# These chunks hold no orientation, profile, transparency or further frames.
_PLAIN_CHUNKS = {b"IDAT", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"bKGD", b"tIME"}
_LONGEST_SIDE = 128


def decode_together(files: Sequence[bytes]) -> np.ndarray | None:
    """Return uint8 (N, H, W, C), or None unless all are whole, plain and small PNGs with one header."""
    header = files[0][: _HEADER.size]
    if len(header) < _HEADER.size or not header.startswith(_START):
        return None
    width, height, form = _HEADER.unpack(header)
    if form not in _FORMS or max(width, height) > _LONGEST_SIDE:
        return None
    if not all(file.startswith(header) and _has_only_pixels(file) for file in files):
        return None
    try:
        images = np.stack([imagecodecs.png_decode(file) for file in files])
    except imagecodecs.PngError:
        return None  # The damaged file is named when each is decoded alone.
    return images.reshape(len(files), height, width, -1)


def _has_only_pixels(file: bytes) -> bool:
    at = _HEADER.size
    while at + _CHUNK.size <= len(file):
        length, name = _CHUNK.unpack_from(file, at)
        if name not in _PLAIN_CHUNKS:
            return name == b"IEND"
        at += length + 12  # A chunk's length, name and checksum take four bytes each.
    return False
