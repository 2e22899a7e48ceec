"""What every file format is turned into: images that can be counted and named before any is read."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from freqdiff.data.entries import File
from freqdiff.errors import InputError


class Unreadable(Exception):
    """An image that is skipped, counted and named."""


class NotImages(InputError):
    """A table or array of something else, such as labels. It is an error only if no images are found."""


# An image as it is stored: a file, encoded bytes, an (H, W, C) array, or the reason it could not be had.
Stored = File | bytes | np.ndarray | Unreadable


class Shelf(NamedTuple):
    names: list[str]
    read: Callable[[Sequence[int]], Iterator[Stored]]
    """Yields the images at the given positions, which ascend."""


def row_names(table: str, rows: int) -> list[str]:
    """A table stands as the folder of its rows, so `train.npy` names a split just as `train/` does."""
    width = len(str(rows))
    return [f"{table}/{row:0{width}}" for row in range(rows)]


def choose_column(table: str, candidates: Sequence[str], wanted: str | None) -> str:
    """The one column or array that holds the images."""
    if wanted is not None and wanted in candidates:
        return wanted
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    problem = "holds several sets of images" if wanted is None else f"has no images named {wanted!r}"
    raise InputError(f"{table} {problem}: set data.column to one of {', '.join(candidates)}.")
