"""Which images a set of files holds."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from freqdiff.data import arrays, tiff
from freqdiff.data.entries import READ_ERRORS, Entry, File, Kind, list_members, reading
from freqdiff.data.layout import Hints
from freqdiff.data.limits import check_image_bytes
from freqdiff.data.shelf import NotImages, Shelf, Stored, Unreadable
from freqdiff.data.splits import check_one_set
from freqdiff.data.wording import counted, some_of
from freqdiff.errors import InputError


@dataclass(frozen=True)
class Contents:
    shelves: list[Shelf]
    notes: list[str]
    hints: Hints
    """For the images that are still encoded when they are read."""

    @cached_property
    def names(self) -> list[str]:
        return list(chain.from_iterable(shelf.names for shelf in self.shelves))

    def in_name_order(self) -> np.ndarray:
        return np.array(sorted(range(len(self.names)), key=self.names.__getitem__), dtype=np.int64)

    def read(self, positions: np.ndarray) -> Iterator[tuple[int, Stored]]:
        """The images at `positions`, each with its position, in the order they are stored."""
        positions, start = np.sort(positions), 0
        for shelf in self.shelves:
            first, last = np.searchsorted(positions, [start, start + len(shelf.names)])
            if first < last:
                here = positions[first:last]
                yield from zip(here.tolist(), shelf.read((here - start).tolist()), strict=True)
            start += len(shelf.names)


@contextmanager
def open_contents(where: str, files: Sequence[File], hints: Hints) -> Iterator[Contents]:
    """The images in `files`. Of several kinds of file, the kind that holds the most is the data set."""
    archives = [file for file in files if file.kind == "archive"]
    with ExitStack() as stack:
        found, problems = _shelves_by_kind([file for file in files if file.kind != "archive"], hints)
        # An archive beside images is mostly the download they came from, so it is a last resort.
        if not found:
            members = [member for archive in archives for member in list_members(archive, stack)]
            found, problems_inside = _shelves_by_kind(members, hints)
            problems, archives = problems + problems_inside, []
        if not found:
            kinds = "JPEG, PNG, WebP or TIFF files, or Parquet, .npy, .npz or IDX"
            raise problems[0] if problems else InputError(f"{where} holds no images: give {kinds}.")
        main, *others = sorted(found, key=lambda shelves: -sum(len(shelf.names) for shelf in shelves))
        notes = []
        if left_out := [name for shelves in others for shelf in shelves for name in shelf.names]:
            notes.append(
                f"Left out {counted(len(left_out), 'image')} stored unlike the rest: {some_of(left_out)}."
            )
        if archives:
            notes.append(f"Left unopened beside the images: {some_of([file.name for file in archives])}.")
        yield Contents(main, notes, replace(hints, files=sum(len(shelf.names) for shelf in main)))


def _parquet_shelves(entry: Entry, hints: Hints) -> list[Shelf]:
    from freqdiff.data.parquet import parquet_shelves  # pyarrow is slow to import

    return parquet_shelves(entry, hints)


_TABLE_READERS: dict[Kind, Callable[[Entry, Hints], list[Shelf]]] = {
    "parquet": _parquet_shelves,
    "array": arrays.numpy_shelves,
    "idx": arrays.idx_shelves,
    "cifar": arrays.cifar_shelves,
    "digits": arrays.digit_shelves,
}


def _shelves_by_kind(entries: Sequence[Entry], hints: Hints) -> tuple[list[list[Shelf]], list[NotImages]]:
    entries = _without_companions(entries)
    pictures = [entry for entry in entries if entry.kind in ("image", "foreign")]
    found = _picture_shelves(pictures, hints)
    files = Counter(entry.kind for entry in entries)
    problems = []
    tables: dict[Kind, dict[str, list[Shelf]]] = defaultdict(dict)
    for entry in entries:
        if entry.kind in _TABLE_READERS:
            try:
                with reading(entry.name):
                    shelves = _TABLE_READERS[entry.kind](entry, replace(hints, files=files[entry.kind]))
                tables[entry.kind][entry.name] = shelves
            except NotImages as problem:
                problems.append(problem)
    for by_name in tables.values():
        check_one_set(name for name, shelves in by_name.items() if shelves[0].names != [name])
        found.append(list(chain.from_iterable(by_name.values())))
    return [shelves for shelves in found if any(shelf.names for shelf in shelves)], problems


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


def _picture_shelves(pictures: Sequence[Entry], hints: Hints) -> list[list[Shelf]]:
    """Image files as one set, or as two if they are stacks beside a few previews."""
    tiffs = [entry for entry in pictures if entry.name.lower().endswith((".tif", ".tiff"))]
    hints = replace(hints, files=len(tiffs))
    if 2 * len(tiffs) < len(pictures) or not tiff.hold_several_images(tiffs, hints):
        return [[_picture_shelf(pictures)]]
    stacks = {entry.name: tiff.stack_shelf(entry, hints) for entry in tiffs}
    return [
        list(stacks.values()),
        [_picture_shelf([entry for entry in pictures if entry.name not in stacks])],
    ]


def _picture_shelf(pictures: Sequence[Entry]) -> Shelf:
    for entry in pictures:
        check_image_bytes(entry.name, entry.size)
    return Shelf([entry.name for entry in pictures], lambda rows: (_stored(pictures[row]) for row in rows))


def _stored(entry: Entry) -> Stored:
    if entry.kind == "foreign":
        return Unreadable("a format that is not read; convert it to PNG")
    if isinstance(entry, File):
        return entry  # the workers read it, which hides the latency of a network disk
    try:
        with entry.open() as stream:
            return stream.read()
    except (*READ_ERRORS, KeyError) as error:
        return Unreadable("encrypted" if "encrypted" in str(error) else "damaged in its archive")
