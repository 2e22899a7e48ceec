"""Resizing many images in parallel into a scratch file, where they wait until the whole set has been seen."""

import os
import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from freqdiff.data.preprocess.resize import (
    DEFAULT_SIDE,
    Depth,
    Levels,
    Shaped,
    Shaping,
    check_finite,
    depth_of,
    find_levels,
    shape,
    to_uint8,
)
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import (
    File,
    NotPictures,
    Refused,
    Stored,
    Unreadable,
    check_unpacked,
    pillow_limit_lifted,
)
from freqdiff.data.readers.contents import Contents
from freqdiff.data.settings import DataKind, Size
from freqdiff.errors import InputError
from freqdiff.system import usable_cores
from freqdiff.terminal import counted, progress_bar, some_of

# The workers are threads, because the decoders release the GIL and threads need no `__main__` guard.
_MOST_WORKERS = 16
_BATCH_IMAGES = 64
_BATCH_BYTES = 4 * 2**20
_BYTES_IN_FLIGHT = 256 * 2**20

_SKIPPABLE_SHARE = 0.05
_SKIPPABLE_COUNT = 5

Batch = list[tuple[int, Stored]]
Outcome = tuple[int, Shaped | Unreadable | Refused]


class _Row(NamedTuple):
    position: int
    offset: int
    channels: int
    depth: Depth


class _Scratch:
    """A scratch file with one row for each image or patch."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rows: list[_Row] = []
        self.size: Size = (0, 0)
        self.channels = 1
        self.notes: list[str] = []

    @property
    def positions(self) -> list[int]:
        """For each row, the position of its image in the contents."""
        return [row.position for row in self._rows]

    def _write(self, position: int, shaped: Shaped) -> None:
        self.size, depth = shaped.patches.shape[1:3], depth_of(shaped.dtype)
        for patch in shaped.patches:
            self._rows.append(_Row(position, self._file.tell(), patch.shape[2], depth))
            self._file.write(patch.tobytes())

    def _read(self, row: int, dtype: type) -> np.ndarray:
        stored: np.ndarray = np.empty((*self.size, self._rows[row].channels), dtype)
        os.preadv(self._file.fileno(), [stored.data], self._rows[row].offset)
        return stored


class StagedPictures(_Scratch):
    dtype = np.dtype(np.uint8)

    def __init__(self, file: IO[bytes], kind: DataKind) -> None:
        super().__init__(file)
        self._kind = kind
        self._ranges: dict[Depth, tuple[float, float]] = {}
        self._levels: dict[Depth, Levels] = {}

    def add(self, position: int, name: str, shaped: Shaped) -> None:
        self.channels, depth = max(self.channels, 1 if shaped.is_grey else 3), depth_of(shaped.dtype)
        low, high = self._ranges.get(depth, (shaped.low, shaped.high))
        self._ranges[depth] = min(low, shaped.low), max(high, shaped.high)
        self._write(position, shaped)

    def finish(self, where: str) -> None:
        self._file.flush()
        for depth, (low, high) in self._ranges.items():
            black, white = self._levels[depth] = find_levels(where, depth, low, high)
            if depth == "8-bit":
                continue
            if self._kind == "auto" and 0 < high - low < (white - black) / 512 and depth == "float":
                raise NotPictures(f"{where} is on an 8-bit grid only because it varies by less than a step.")
            what = "Float values" if depth == "float" else "Integers wider than 8 bits"
            note = f"{what} were scaled once for the set: {black} is black and {white} is white."
            if self._kind == "auto" and white > 255:
                note += " That leaves 8 bits; data.kind=values keeps all 16."
            self.notes.append(note)

    def pixels(self, row: int) -> np.ndarray:
        """Return one row as uint8 (C, H, W)."""
        depth = self._rows[row].depth
        stored = self._read(row, np.uint8 if depth == "8-bit" else np.float32)
        return to_uint8(stored, self._levels[depth], self.channels)


class StagedValues(_Scratch):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._first = ""
        self.stored_as = np.dtype(np.uint8)

    @property
    def dtype(self) -> np.dtype:
        """The narrowest float that holds the stored values."""
        return np.dtype(np.float32 if np.can_cast(self.stored_as, np.float32) else np.float64)

    def add(self, position: int, name: str, shaped: Shaped) -> None:
        channels = shaped.patches.shape[3]
        if not self._rows:
            self._first, self.channels, self.stored_as = name, channels, shaped.dtype
        if channels != self.channels:
            raise InputError(
                f"{name} has {counted(channels, 'channel')}, but {self._first} has {self.channels}: "
                "remove the images that are unlike the rest."
            )
        if depth_of(shaped.dtype) != depth_of(self.stored_as):
            raise InputError(
                f"{name} holds {shaped.dtype.name} and {self._first} holds {self.stored_as.name}, so their "
                "units may differ: save them as one type, or set data.kind=pictures to scale each to 8 bits."
            )
        self.stored_as = np.promote_types(self.stored_as, shaped.dtype)
        self._write(position, shaped)

    def finish(self, where: str) -> None:
        self._file.flush()

    def pixels(self, row: int) -> np.ndarray:
        """Return one row as float64 (C, H, W), in the original units."""
        return np.ascontiguousarray(self._read(row, np.float64).transpose(2, 0, 1))


Staged = StagedPictures | StagedValues


@contextmanager
def stage(
    where: str, contents: Contents, positions: np.ndarray, shaping: Shaping, folder: Path | None = None
) -> Iterator[Staged]:
    """Shape the images at `positions` into an unnamed scratch file, which a crash cannot leave behind."""
    if shaping.size:
        least_bytes = len(positions) * shaping.size[0] * shaping.size[1]
        check_unpacked(f"{where} at this data.size", least_bytes)
    with tempfile.TemporaryFile(dir=folder) as scratch, pillow_limit_lifted():
        staged = _fill(scratch, where, contents, positions, shaping)
        if staged is None:
            scratch.seek(0)
            one_size = replace(shaping, size=(DEFAULT_SIDE, DEFAULT_SIDE))
            staged = _fill(scratch, where, contents, positions, one_size)
        assert staged is not None
        yield staged


def _fill(
    scratch: IO[bytes], where: str, contents: Contents, positions: np.ndarray, shaping: Shaping
) -> Staged | None:
    """Stage the images, or return None as soon as two come out in different sizes."""
    kind = contents.hints.kind
    staged = StagedValues(scratch) if kind == "values" else StagedPictures(scratch, kind)
    skipped: list[str] = []
    skippable = min(max(_SKIPPABLE_COUNT, _SKIPPABLE_SHARE * len(positions)), len(positions) // 2)
    outcomes = _in_parallel(contents.read(positions), shaping, contents.hints)
    with closing(outcomes), progress_bar(f"Preparing {where}", len(positions)) as advance:
        for position, outcome in outcomes:
            name = contents.names[position]
            if isinstance(outcome, Refused):
                raise outcome.about(name)
            if isinstance(outcome, Unreadable):
                skipped.append(f"{name} ({outcome})")
                if len(skipped) > skippable:
                    raise InputError(
                        f"too many unreadable images in {where}, at least {len(skipped):,} of "
                        f"{len(positions):,}: {some_of(skipped)}. Repair or remove them."
                    )
            elif staged.size not in ((0, 0), outcome.patches.shape[1:3]):
                return None
            else:
                check_finite(name, outcome.low, outcome.high)
                staged.add(position, name, outcome)
            advance(1)
    if skipped:
        staged.notes.append(f"Skipped {counted(len(skipped), 'unreadable image')}: {some_of(skipped)}.")
    staged.finish(where)
    return staged


def _in_parallel(
    images: Iterable[tuple[int, Stored]], shaping: Shaping, hints: Hints
) -> Generator[Outcome, None, None]:
    """Shape images in order, reading only a little ahead of the workers."""
    pending: deque[tuple[Future[list[Outcome]], int]] = deque()
    pool = ThreadPoolExecutor(workers := min(usable_cores(physical=False), _MOST_WORKERS))
    try:
        for batch, size in _batches(images, shaping):
            pending.append((pool.submit(_shape_all, batch, shaping, hints), size))
            while len(pending) > 2 * workers or sum(size for _, size in pending) > _BYTES_IN_FLIGHT:
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(images: Iterable[tuple[int, Stored]], shaping: Shaping) -> Iterator[tuple[Batch, int]]:
    """Yield batches, each with a rough count of its bytes before and after shaping combined."""
    height, width = shaping.size or (DEFAULT_SIDE, DEFAULT_SIDE)
    shaped_bytes = 3 * height * width * max(shaping.patches, 1)
    batch: Batch = []
    size = 0
    for position, stored in images:
        batch.append((position, stored))
        size += _stored_bytes(stored) + shaped_bytes
        if len(batch) == _BATCH_IMAGES or size >= _BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def _stored_bytes(stored: Stored) -> int:
    if isinstance(stored, File):
        return stored.size
    return (
        stored.nbytes if isinstance(stored, np.ndarray) else len(stored) if isinstance(stored, bytes) else 0
    )


def _shape_all(batch: Batch, shaping: Shaping, hints: Hints) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for position, stored in batch:
        try:
            outcomes.append((position, shape(stored, shaping, hints)))
        except (Unreadable, Refused) as problem:
            # The exception is copied to drop its traceback, whose frames keep the pixels in memory.
            outcomes.append((position, type(problem)(str(problem))))
    return outcomes
