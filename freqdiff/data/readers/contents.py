"""Choosing which of the images in some files are the data set, or refusing where that is not obvious."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import (
    ARRAY_KINDS,
    FORMATS,
    Entry,
    File,
    Reader,
    Stored,
    kind_of,
    medical_images,
)
from freqdiff.data.readers.groups import SMALLEST_SET, Group, Survey, column_names
from freqdiff.data.readers.masks import find_masks
from freqdiff.data.readers.patterns import choosing, matches
from freqdiff.errors import InputError
from freqdiff.terminal import counted, some_of


@dataclass(frozen=True)
class Contents:
    readers: list[Reader]
    notes: list[str]
    hints: Hints
    """Hints for decoding the images that readers yield still encoded."""

    entries: Sequence[Entry]
    """Every file that was looked at, whether or not it holds images."""

    @cached_property
    def names(self) -> list[str]:
        return list(chain.from_iterable(reader.names for reader in self.readers))

    def file_of_each(self) -> list[str]:
        """Return the name of the file that holds each image. A row's name extends that of its table."""
        files = {entry.name for entry in self.entries}

        def holder(name: str) -> str:
            return name if name in files else holder(name.rpartition("/")[0])

        return list(map(holder, self.names))

    def in_name_order(self) -> np.ndarray:
        return np.array(sorted(range(len(self.names)), key=self.names.__getitem__), dtype=np.int64)

    def read(self, positions: np.ndarray) -> Iterator[tuple[int, Stored]]:
        """Yield the images at `positions`, each with its position, in the order they are stored."""
        positions, start = np.sort(positions), 0
        for reader in self.readers:
            first, last = np.searchsorted(positions, [start, start + len(reader.names)])
            if first < last:
                here = positions[first:last]
                yield from zip(here.tolist(), reader.read((here - start).tolist()), strict=True)
            start += len(reader.names)


@contextmanager
def open_contents(where: str, files: Sequence[File], hints: Hints) -> Iterator[Contents]:
    """Open the one set of images in `files`."""
    with ExitStack() as stack:
        survey = Survey(files, hints, stack)
        groups = sorted(survey.groups, key=lambda group: -group.images)
        scans = [entry.name for entry in survey.medical]
        if scans and (not groups or groups[0].images < max(SMALLEST_SET, len(scans))):
            raise medical_images(scans[0])
        if not groups:
            raise survey.problems[0] if survey.problems else _no_images(where, hints)
        main, *others = groups
        if hints.shape and kind_of(main.files[0][0]) not in ARRAY_KINDS:
            raise InputError(f"data.shape fits the rows of no array in {where}: correct or unset it.")
        if rivals := [group for group in others if _is_rival(group, main)]:
            raise _several_sets(where, [main, *rivals])
        if "*" not in hints.include and (masks := find_masks(main.files)):
            raise _masks_among(where, main, masks)
        notes = survey.notes
        if (
            left_out := [name for group in others for reader in group.readers for name in reader.names]
            + scans
        ):
            notes.insert(
                0, f"Left out {counted(len(left_out), 'image')} stored unlike the rest: {some_of(left_out)}."
            )
        yield Contents(main.readers, notes, replace(hints, files=main.images), survey.entries)


def _is_rival(group: Group, main: Group) -> bool:
    """Whether a smaller group could be the data set."""
    if main.images < SMALLEST_SET:
        return group.images == main.images
    # Arrays and archives may be made from the pictures beside them, and yet outnumber them.
    is_original = main.is_pictures and main.depth <= group.depth
    return 2 * group.images >= main.images or (group.images >= SMALLEST_SET and not is_original)


def _no_images(where: str, hints: Hints) -> InputError:
    if hints.include or hints.exclude:
        return InputError(
            f"data.include and data.exclude leave no images in {where}: "
            "give a folder's name, as in images, or a pattern, as in *.jpg."
        )
    return InputError(f"{where} holds no images: give {FORMATS}.")


def _several_sets(where: str, groups: Sequence[Group]) -> InputError:
    def described(group: Group) -> str:
        own = group.file_names
        others = [name for other in groups if other is not group for name in other.file_names]
        text = f"{counted(group.images, 'image')} in {own[0]}" + (
            f" and {len(own) - 1:,} more" if own[1:] else ""
        )
        if pattern := choosing(own, others):
            return f"{text} ({_setting('include', pattern)})"
        return f"{text} ({_setting('exclude', pattern)})" if (pattern := choosing(others, own)) else text

    return InputError(
        f"{where} holds several sets of images: {'; '.join(map(described, groups))}. "
        "Choose one with data.include or data.exclude."
    )


def _masks_among(where: str, group: Group, pattern: str) -> InputError:
    names = group.file_names
    masks = [name for name in names if matches(name, [pattern])]
    columns = sorted({column_names(name)[0] for name in names if name.endswith((".npy", ".pt"))})
    by_column = f", or data.column to one of {', '.join(columns)}," if 1 < len(columns) < 10 else ""
    return InputError(
        f"{where} holds what look like masks, labels or copies of its other images: {some_of(masks)}. "
        f"Set {_setting('exclude', pattern)} to leave them out{by_column} or {_setting('include', '*')} "
        "if all are samples."
    )


def _setting(key: str, pattern: str) -> str:
    return f"data.{key}={shlex.quote(pattern)}"
