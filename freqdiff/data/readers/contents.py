"""Finding the images in a set of files, and choosing a reader for each file."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from freqdiff.data.readers import arrays, tiff
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import (
    READ_ERRORS,
    Entry,
    File,
    Kind,
    NotImages,
    Reader,
    Stored,
    Unreadable,
    check_image_bytes,
    list_members,
    reading,
)
from freqdiff.data.splits import check_one_set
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
    """Open the images in `files`. Among several kinds of file, the kind with the most images is used."""
    archives = [file for file in files if file.kind == "archive"]
    with ExitStack() as stack:
        entries: list[Entry] = [file for file in files if file.kind != "archive"]
        found, problems = _readers_by_kind(entries, hints)
        # An archive beside images is usually the download they came from, so archives are a last resort.
        if not found:
            entries = [member for archive in archives for member in list_members(archive, stack)]
            found, problems_inside = _readers_by_kind(entries, hints)
            problems, archives = problems + problems_inside, []
        if not found:
            kinds = "JPEG, PNG, WebP or TIFF files, or Parquet, .npy, .npz or IDX"
            raise problems[0] if problems else InputError(f"{where} holds no images: give {kinds}.")
        main, *others = sorted(found, key=lambda readers: -sum(len(reader.names) for reader in readers))
        notes = []
        if left_out := [name for readers in others for reader in readers for name in reader.names]:
            notes.append(
                f"Left out {counted(len(left_out), 'image')} stored unlike the rest: {some_of(left_out)}."
            )
        if archives:
            notes.append(f"Left unopened beside the images: {some_of([file.name for file in archives])}.")
        yield Contents(main, notes, replace(hints, files=sum(len(reader.names) for reader in main)), entries)


def _parquet_readers(entry: Entry, hints: Hints) -> list[Reader]:
    from freqdiff.data.readers.parquet import parquet_readers

    return parquet_readers(entry, hints)


_OPENERS: dict[Kind, Callable[[Entry, Hints], list[Reader]]] = {
    "parquet": _parquet_readers,
    "array": arrays.numpy_readers,
    "idx": arrays.idx_readers,
    "cifar": arrays.cifar_readers,
    "digits": arrays.digit_readers,
}


def _readers_by_kind(entries: Sequence[Entry], hints: Hints) -> tuple[list[list[Reader]], list[NotImages]]:
    entries = _without_companions(entries)
    pictures = [entry for entry in entries if entry.kind in ("image", "foreign")]
    found = _picture_readers(pictures, hints)
    files = Counter(entry.kind for entry in entries)
    problems = []
    tables: dict[Kind, dict[str, list[Reader]]] = defaultdict(dict)
    for entry in entries:
        if entry.kind in _OPENERS:
            try:
                with reading(entry.name):
                    readers = _OPENERS[entry.kind](entry, replace(hints, files=files[entry.kind]))
                tables[entry.kind][entry.name] = readers
            except NotImages as problem:
                problems.append(problem)
    for by_name in tables.values():
        check_one_set(name for name, readers in by_name.items() if readers[0].names != [name])
        found.append(list(chain.from_iterable(by_name.values())))
    return [readers for readers in found if any(reader.names for reader in readers)], problems


def _without_companions(entries: Sequence[Entry]) -> list[Entry]:
    """Drop a raw file or array named after an image, and the `.gz` that torchvision keeps beside an IDX."""
    stems = {posixpath.splitext(entry.name)[0] for entry in entries if entry.kind == "image"}
    packed_twins = {f"{entry.name}.gz" for entry in entries if entry.kind == "idx"}
    return [
        entry
        for entry in entries
        if entry.kind == "image"
        or (posixpath.splitext(entry.name)[0] not in stems and entry.name not in packed_twins)
    ]


def _picture_readers(pictures: Sequence[Entry], hints: Hints) -> list[list[Reader]]:
    """Return the image files as one set, or as two if they are TIFF stacks beside a few previews."""
    tiffs = [entry for entry in pictures if entry.name.lower().endswith((".tif", ".tiff"))]
    hints = replace(hints, files=len(tiffs))
    if 2 * len(tiffs) < len(pictures) or not tiff.hold_several_images(tiffs, hints):
        return [[_picture_reader(pictures)]]
    stacks = {entry.name: tiff.stack_reader(entry, hints) for entry in tiffs}
    return [
        list(stacks.values()),
        [_picture_reader([entry for entry in pictures if entry.name not in stacks])],
    ]


def _picture_reader(pictures: Sequence[Entry]) -> Reader:
    for entry in pictures:
        check_image_bytes(entry.name, entry.size)
    return Reader([entry.name for entry in pictures], lambda rows: (_stored(pictures[row]) for row in rows))


def _stored(entry: Entry) -> Stored:
    if entry.kind == "foreign":
        return Unreadable("a format that is not read; convert it to PNG")
    if isinstance(entry, File):
        return entry  # The worker threads read the file, which hides the latency of a network disk.
    try:
        with entry.open() as stream:
            return stream.read()
    except (*READ_ERRORS, KeyError) as error:
        return Unreadable("encrypted" if "encrypted" in str(error) else "damaged in its archive")
