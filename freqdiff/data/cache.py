"""Prepared images on disk. Pixels are filed by their own hash; a record leads there from the inputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from freqdiff.files import atomically, read_stamped, stamp, write_json

# Part of every key. Raise it whenever the same files and settings would give other pixels or splits.
VERSION = 2


class Record(NamedTuple):
    fingerprint: str
    counts: list[int]
    """The sizes of the splits, which lie one after another in the array."""

    notes: list[str]
    units: dict[str, Any] | None = None


def store_record(folder: Path, key: str, record: Record) -> None:
    write_json(folder / f"{key}.json", stamp("images", VERSION, record._asdict()))


def store_pixels(
    folder: Path, fingerprint: str, shape: tuple[int, ...], images: Iterable[np.ndarray], dtype: type
) -> None:
    if _mapped(folder, fingerprint) is not None:
        return  # replacing it would put a second copy in memory beside the one that running trials map
    with atomically(folder / f"{fingerprint}.npy") as scratch, scratch.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(image.data for image in images)


def load(folder: Path, key: str) -> tuple[Record, np.ndarray] | None:
    """A record and its pixels, or None if either is missing or damaged."""
    try:
        record = Record(**read_stamped(folder / f"{key}.json", "images", VERSION))
    except (ValueError, TypeError):
        return None
    pixels = _mapped(folder, record.fingerprint)
    return None if pixels is None else (record, pixels)


def _mapped(folder: Path, fingerprint: str) -> np.ndarray | None:
    try:
        # A plain array on the mapping: Ray shares those between workers, but copies NumPy's memmap subclass.
        return np.asarray(np.load(folder / f"{fingerprint}.npy", mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        return None
