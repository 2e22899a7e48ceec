"""CIFAR's pickled batches. They are read by listing their opcodes, which runs no code."""

import io
import math
import pickletools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from freqdiff.data.readers.base import Entry, LabelColumn, NotImages, check_image_bytes, reading

_SHAPE = (3, 32, 32)
_META_FILES = "batches.meta", "meta"


def pixels_of(entry: Entry) -> np.ndarray:
    """Return a batch's images as (N, H, W, C). They are its longest string."""
    pixels: str | bytes | bytearray = b""
    order: Any = "C"
    last_flag = None
    for opcode, value in _opcodes(entry):
        if opcode in ("NEWTRUE", "NEWFALSE"):
            # NumPy writes its column-major flag just before an array's bytes.
            last_flag = opcode
        elif isinstance(value, str | bytes | bytearray) and len(value) > len(pixels):
            pixels, order = value, "F" if last_flag == "NEWTRUE" else "C"
    values = np.frombuffer(pixels.encode("latin-1") if isinstance(pixels, str) else pixels, np.uint8)
    if not values.size or values.size % math.prod(_SHAPE):
        raise NotImages(f"{entry.name} is not a CIFAR batch: it holds no 32x32 colour images.")
    rows = values.reshape(-1, math.prod(_SHAPE), order=order)
    return rows.reshape(-1, *_SHAPE).transpose(0, 2, 3, 1)


def label_columns(entry: Entry, sidecars: Sequence[Entry]) -> list[LabelColumn]:
    """Return `labels`, or CIFAR-100's `fine_labels` and `coarse_labels`, with the meta file's names."""
    beside = [posixpath.join(posixpath.dirname(entry.name), name) for name in _META_FILES]
    meta = next((_lists(file) for file in sidecars if file.name in beside), {})
    return [
        LabelColumn(key, entry.name, values.copy, tuple(map(str, meta.get(f"{key[:-1]}_names", ()))))
        for key, values in _lists(entry).items()
        if key.endswith("labels")
    ]


def _lists(entry: Entry) -> dict[str, list[int | str]]:
    """Return the lists of whole numbers or strings in a pickled dict, by key."""
    lists: dict[str, list[int | str]] = {}
    current: list[int | str] = []
    pushed: list[int | str] = []
    with reading(entry.name):
        for opcode, value in _opcodes(entry):
            if opcode == "EMPTY_LIST" and pushed:
                current = lists[str(pushed[-1])] = []
                pushed = []
            elif opcode in ("APPEND", "APPENDS"):
                current += pushed
                pushed = []
            elif isinstance(value, bytes):
                pushed.append(value.decode("latin-1"))
            # Under protocol 2, Python 3 writes bytes as a string followed by the name of their codec.
            elif opcode.startswith("BININT") or (isinstance(value, str) and value != "latin1"):
                pushed.append(value)
    return lists


def _opcodes(entry: Entry) -> Iterator[tuple[str, Any]]:
    with entry.open() as file:
        if (start := file.read(1)) != b"\x80":  # A file named `train` that is not a pickle is not a batch.
            return
        check_image_bytes(entry.name, entry.size)
        # In memory, a damaged length cannot make a read allocate more than the file holds.
        content = io.BytesIO(start + file.read())
    yield from ((opcode.name, value) for opcode, value, _ in pickletools.genops(content))
