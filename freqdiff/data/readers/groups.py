"""Sorting files into groups that are stored alike, and giving each file a reader."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, islice
from typing import NamedTuple

from freqdiff.data.readers import arrays, tiff
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import (
    ARRAY_KINDS,
    READ_ERRORS,
    Entry,
    File,
    Kind,
    NotImages,
    Reader,
    Stored,
    Unreadable,
    Unsupported,
    check_image_bytes,
    list_members,
    opening,
)
from freqdiff.data.readers.containers import OpenFile
from freqdiff.data.readers.masks import roles_in
from freqdiff.data.readers.patterns import matches
from freqdiff.data.splits import FEWEST_IN_A_SPLIT, check_one_set
from freqdiff.errors import InputError
from freqdiff.terminal import counted, some_of

SMALLEST_SET = 5 * FEWEST_IN_A_SPLIT

_DEEPEST_ARCHIVE = 2
_MEMBERS_COMPARED = 1000


class Group(NamedTuple):
    """Images that are stored alike."""

    files: list[tuple[str, Reader, range]]
    """Each file's name, with a reader and the rows of it that the file holds."""

    readers: list[Reader]
    is_pictures: bool = False
    depth: int = 0
    """How many archives lie around the files."""

    @property
    def images(self) -> int:
        return sum(len(reader.names) for reader in self.readers)

    @property
    def file_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _, _ in self.files))


class Survey:
    """What some files, and the archives among them, hold. `stack` keeps them open."""

    def __init__(self, files: Sequence[Entry], hints: Hints, stack: ExitStack) -> None:
        self._hints, self._stack, self._opened = hints, stack, OpenFile(stack)
        self.groups: list[Group] = []
        self.entries: list[Entry] = []
        """Every file that is not excluded. Labels are found among these, whatever `data.include` is."""

        self.medical: list[Entry] = []
        self.problems: list[NotImages] = []
        self.notes: list[str] = []
        for depth in range(_DEEPEST_ARCHIVE + 1):
            files = [file for file in files if not matches(file.name, hints.exclude)]
            self._add([file for file in files if file.kind != "archive"], depth)
            archives = [file for file in files if file.kind == "archive"]
            if archives and depth == _DEEPEST_ARCHIVE:
                raise InputError(f"{archives[0].name} lies too deep among archives: unpack or exclude it.")
            files = self._members(archives)

    def _add(self, entries: Sequence[Entry], depth: int) -> None:
        self.entries += entries
        by_kind: dict[Kind, list[Entry]] = defaultdict(list)
        for entry in _without_twins(entries):
            if not self._hints.include or matches(entry.name, self._hints.include):
                by_kind["image" if entry.kind == "foreign" else entry.kind].append(entry)
        self.medical += by_kind["medical"]
        groups = _picture_groups(by_kind["image"], self._hints)
        for kind, files in by_kind.items():
            if kind in ARRAY_KINDS:
                groups.append(self._arrays(self._without_cache(files, by_kind["image"])))
            elif kind in _OPENERS:
                groups.append(_tables(self._each(files, lambda file: _OPENERS[file.kind](file, self._hints))))
        self.groups += [group._replace(depth=depth) for group in groups if group.images]

    def _each(self, files: Sequence[Entry], find: Callable[[Entry], list]) -> list[tuple]:
        found = []
        for file in files:
            try:
                with opening(file):
                    found += [(file.name, each) for each in find(file)]
            except NotImages as problem:
                self.problems.append(problem)
                if isinstance(problem, Unsupported):
                    self.notes.append(f"Left out: {problem}")
        return found

    def _arrays(self, files: Sequence[Entry]) -> Group:
        found = self._each(files, lambda file: arrays.find_images(file, self._hints, self._opened))
        # A file of one array is chosen by its name, as an array of an .npz is.
        named = [(name, array) for name, array in found if self._hints.column in column_names(name)]
        found = named if named and all(name == array.name for name, array in found) else found
        readers = arrays.readers_of([array for _, array in found], self._hints)
        return _tables([(name, reader) for (name, _), reader in zip(found, readers, strict=True)])

    def _without_cache(self, files: list[Entry], pictures: Sequence[Entry]) -> list[Entry]:
        """Drop the arrays that a trainer derived from the pictures, one from each and named after it."""
        stems = {_stem(picture.name) for picture in pictures}
        derived = {file.name for file in files if not stems.isdisjoint(_beginnings(file.name))}
        first, few = (
            next((file for file in files if file.name in derived), None),
            len(pictures) < SMALLEST_SET,
        )
        # It may be the other way round: the pictures may be the arrays' previews or masks.
        if not first or roles_in(pictures[0].name) - roles_in(first.name) or self._is_stack(first, few):
            return files
        # If only a few are left over, their pictures have been deleted.
        is_mostly_cache = 2 * len(derived) > len(files)
        cache = [
            file.name
            for file in files
            if file.name in derived or (is_mostly_cache and not self._is_stack(file, few))
        ]
        self.notes.append(
            f"Left out {counted(len(cache), 'array file')} made from the pictures: {some_of(cache)}."
        )
        dropped = set(cache)
        return [file for file in files if file.name not in dropped]

    def _is_stack(self, file: Entry, if_ambiguous: bool) -> bool:
        found = []
        try:
            with opening(file):
                found = arrays.find_images(file, self._hints, self._opened)
            return sum(len(reader.names) for reader in arrays.readers_of(found, self._hints)) > 1
        except InputError:
            return if_ambiguous and any(max(array.shape) >= SMALLEST_SET for array in found)

    def _members(self, archives: Sequence[Entry]) -> list[Entry]:
        """List the archives, apart from those that the files already seen were unpacked from."""
        seen = {(posixpath.basename(entry.name), entry.size) for entry in self.entries} if archives else set()
        has_enough = any(group.images >= SMALLEST_SET for group in self.groups)
        members: list[Entry] = []
        unopened = []
        for archive in archives:
            listing = list_members(archive, self._stack)
            try:
                first = list(islice(listing, _MEMBERS_COMPARED))
                unpacked = sum((posixpath.basename(file.name), file.size) in seen for file in first)
                if 2 * unpacked > len(first):
                    unopened.append(archive.name)
                else:
                    members += [*first, *listing]
            except InputError as error:
                if not has_enough:
                    raise
                self.notes.append(f"Left out: {error}")
        if unopened:
            self.notes.append(f"Left unopened beside the images: {some_of(unopened)}.")
        return members


def column_names(file: str) -> tuple[str, str]:
    """Return the values of `data.column` that choose a file: `x` and `x_train` for `x_train.npy`."""
    return arrays.set_name(_stem(file), numbered=True), _stem(file)


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _beginnings(name: str) -> Iterator[str]:
    return accumulate(re.split(r"(?=[-_. ])", posixpath.basename(name)))


def _parquet_readers(entry: Entry, hints: Hints) -> list[Reader]:
    from freqdiff.data.readers.parquet import parquet_readers

    return parquet_readers(entry, hints)


_OPENERS: dict[Kind, Callable[[Entry, Hints], list[Reader]]] = {
    "parquet": _parquet_readers,
    "cifar": arrays.cifar_readers,
    "digits": arrays.digit_readers,
}


def _tables(readers: Sequence[tuple[str, Reader]]) -> Group:
    check_one_set(name for name, reader in readers if len(reader.names) > 1)
    files = [(name, reader, range(len(reader.names))) for name, reader in readers]
    return Group(files, [reader for _, reader in readers])


def _without_twins(entries: Sequence[Entry]) -> list[Entry]:
    """Drop a camera's raw file beside its JPEG, and the `.gz` that torchvision keeps beside an IDX file."""
    stems = {entry.name.rpartition(".")[0] for entry in entries if entry.kind == "image"}
    packed = {f"{entry.name}.gz" for entry in entries if entry.kind == "idx"}
    return [
        entry
        for entry in entries
        if entry.name not in packed
        and not (entry.kind in ("foreign", "medical") and entry.name.rpartition(".")[0] in stems)
    ]


def _picture_groups(pictures: Sequence[Entry], hints: Hints) -> list[Group]:
    """Return the image files as one group, or as two if they are TIFF stacks beside previews."""
    tiffs = [entry for entry in pictures if entry.name.lower().endswith((".tif", ".tiff"))]
    hints = replace(hints, files=len(tiffs))
    if len(pictures) - len(tiffs) >= max(SMALLEST_SET, len(tiffs) + 1) or not tiff.hold_several_images(
        tiffs, hints
    ):
        return [_pictures(pictures)]
    stacks = {entry.name: tiff.stack_reader(entry, hints) for entry in tiffs}
    files = [(name, reader, range(len(reader.names))) for name, reader in stacks.items()]
    return [Group(files, list(stacks.values())), _pictures([e for e in pictures if e.name not in stacks])]


def _pictures(pictures: Sequence[Entry]) -> Group:
    for entry in pictures:
        check_image_bytes(entry.name, entry.size)
    reader = Reader([entry.name for entry in pictures], lambda rows: (_stored(pictures[row]) for row in rows))
    return Group(
        [(name, reader, range(row, row + 1)) for row, name in enumerate(reader.names)], [reader], True
    )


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
