"""Decoding many small PNGs as one tall one, because starting a decoder takes longer than running it."""

import struct
import zlib
from collections.abc import Sequence

import imagecodecs
import numpy as np

MOST_BYTES = 2**16

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">16xII5s4x")
_CHUNK = struct.Struct(">I4s")
# These are 8-bit grey and 8-bit colour, without interlacing.
_CHANNELS = {bytes([8, 0, 0, 0, 0]): 1, bytes([8, 2, 0, 0, 0]): 3}
# These chunks hold no orientation, profile, transparency or further frames.
_IGNORED = {b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"bKGD", b"tIME"}
_LONGEST_SIDE = 128


def decode_together(files: Sequence[bytes]) -> np.ndarray | None:
    """Return uint8 (N, H, W, C), or None unless all are whole, plain and small PNGs with one header."""
    header = files[0][: _HEADER.size]
    if len(header) < _HEADER.size or not header.startswith(_START):
        return None
    width, height, form = _HEADER.unpack(header)
    if form not in _CHANNELS or not (0 < width <= _LONGEST_SIDE and 0 < height <= _LONGEST_SIDE):
        return None
    row_bytes = 1 + width * _CHANNELS[form]
    # A row is coded against the row above it, which PNG takes to be zeros at the top. So zeros part them.
    rows = np.zeros((len(files), height + 1, row_bytes), np.uint8)
    try:
        for file, own in zip(files, rows[:, :height].reshape(len(files), -1), strict=True):
            packed = _packed_rows(file) if file.startswith(header) else None
            if not packed or len(imagecodecs.deflate_decode(packed, out=own.data)) != len(own):
                return None
        tall = _chunk(b"IHDR", struct.pack(">II5s", width, len(files) * (height + 1), form))
        stored = _chunk(b"IDAT", bytes(imagecodecs.deflate_encode(rows.tobytes(), 0)))
        pixels = imagecodecs.png_decode(b"".join((_START[:8], tall, stored, _chunk(b"IEND", b""))))
    except (imagecodecs.DeflateError, imagecodecs.PngError):
        return None  # The damaged file is named when each is decoded alone.
    return pixels.reshape(len(files), height + 1, width, -1)[:, :height]


def _packed_rows(file: bytes) -> bytes | None:
    """Return a file's compressed rows, or None if it ends early or has more to say than its pixels."""
    parts, at = [], _HEADER.size
    while at + _CHUNK.size <= len(file):
        length, name = _CHUNK.unpack_from(file, at)
        if name == b"IDAT":
            parts.append(file[at + 8 : at + 8 + length])
        elif name not in _IGNORED:
            return b"".join(parts) if name == b"IEND" else None
        at += length + 12  # A chunk's length, name and checksum take four bytes each.
    return None


def _chunk(name: bytes, content: bytes) -> bytes:
    checksum = imagecodecs.deflate_crc32(content, zlib.crc32(name))
    return b"".join((_CHUNK.pack(len(content), name), content, checksum.to_bytes(4)))
