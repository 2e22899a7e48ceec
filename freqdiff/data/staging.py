"""Shaping many images in parallel into a scratch file, where they wait until the whole set has been seen."""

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

from freqdiff.data.contents import Contents
from freqdiff.data.entries import File
from freqdiff.data.levels import Depth, Levels, check_finite, find_levels, to_uint8
from freqdiff.data.limits import Refused, check_unpacked, pillow_limit_lifted
from freqdiff.data.settings import Size
from freqdiff.data.shaping import DEFAULT_SIDE, Shaped, Shaping, shape
from freqdiff.data.shelf import Stored, Unreadable
from freqdiff.data.wording import counted, some_of
from freqdiff.errors import InputError
from freqdiff.progress import progress_bar

# Threads, not processes: the decoders release the GIL, and a caller's script needs no `__main__` guard.
_WORKERS = min(os.cpu_count() or 1, 16)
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


class Staged:
    """Shaped images, one row for each image or patch."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._rows: list[_Row] = []
        self._ranges: dict[Depth, tuple[float, float]] = {}
        self._levels: dict[Depth, Levels] = {}
        self.size: Size = (0, 0)
        self.channels = 1
        self.notes: list[str] = []

    @property
    def positions(self) -> list[int]:
        """For each row, the position of its image in the contents."""
        return [row.position for row in self._rows]

    def add(self, position: int, shaped: Shaped) -> None:
        self.size = shaped.patches.shape[1:3]
        self.channels = max(self.channels, 1 if shaped.is_grey else 3)
        low, high = self._ranges.get(shaped.depth, (shaped.low, shaped.high))
        self._ranges[shaped.depth] = min(low, shaped.low), max(high, shaped.high)
        for patch in shaped.patches:
            self._rows.append(_Row(position, self._scratch.tell(), patch.shape[2], shaped.depth))
            self._scratch.write(patch.tobytes())

    def finish(self, where: str) -> None:
        self._scratch.flush()
        for depth, (low, high) in self._ranges.items():
            black, white = self._levels[depth] = find_levels(where, depth, low, high)
            if depth != "8-bit":
                what = "Float values" if depth == "float" else "Integers wider than 8 bits"
                self.notes.append(
                    f"{what} were scaled once for the set: {black} is black and {white} is white."
                )

    def pixels(self, row: int) -> np.ndarray:
        """One row as uint8 (C, H, W)."""
        _, offset, channels, depth = self._rows[row]
        stored = np.empty((*self.size, channels), np.uint8 if depth == "8-bit" else np.float32)
        os.preadv(self._scratch.fileno(), [stored.data], offset)
        return to_uint8(stored, self._levels[depth], self.channels)


@contextmanager
def stage(
    where: str, contents: Contents, positions: np.ndarray, shaping: Shaping, folder: Path | None = None
) -> Iterator[Staged]:
    """Shape the images at `positions`. The scratch file in `folder` has no name, so no crash leaves it."""
    if shaping.size:
        least_bytes = len(positions) * shaping.size[0] * shaping.size[1]
        check_unpacked(f"{where} at this data.size", least_bytes)
    with tempfile.TemporaryFile(dir=folder) as scratch, pillow_limit_lifted():
        staged = _fill(Staged(scratch), where, contents, positions, shaping)
        if staged is None:
            scratch.seek(0)
            one_size = replace(shaping, size=(DEFAULT_SIDE, DEFAULT_SIDE))
            staged = _fill(Staged(scratch), where, contents, positions, one_size)
        assert staged is not None
        yield staged


def _fill(
    staged: Staged, where: str, contents: Contents, positions: np.ndarray, shaping: Shaping
) -> Staged | None:
    """Stage the images, or return None as soon as two come out in different sizes."""
    skipped: list[str] = []
    skippable = min(max(_SKIPPABLE_COUNT, _SKIPPABLE_SHARE * len(positions)), len(positions) // 2)
    outcomes = _in_parallel(contents.read(positions), shaping)
    with closing(outcomes), progress_bar(f"Preparing {where}", len(positions)) as advance:
        for position, outcome in outcomes:
            name = contents.names[position]
            if isinstance(outcome, Refused):
                raise InputError(f"{name} {outcome}")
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
                staged.add(position, outcome)
            advance(1)
    if skipped:
        staged.notes.append(f"Skipped {counted(len(skipped), 'unreadable image')}: {some_of(skipped)}.")
    staged.finish(where)
    return staged


def _in_parallel(images: Iterable[tuple[int, Stored]], shaping: Shaping) -> Generator[Outcome, None, None]:
    """Shape images in order, reading only a little ahead of the workers."""
    pending: deque[tuple[Future[list[Outcome]], int]] = deque()
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        for batch, size in _batches(images, shaping):
            pending.append((pool.submit(_shape_all, batch, shaping), size))
            while len(pending) > 2 * _WORKERS or sum(size for _, size in pending) > _BYTES_IN_FLIGHT:
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(images: Iterable[tuple[int, Stored]], shaping: Shaping) -> Iterator[tuple[Batch, int]]:
    """Batches, each with about the bytes it takes before and after shaping."""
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


def _shape_all(batch: Batch, shaping: Shaping) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for position, stored in batch:
        try:
            outcomes.append((position, shape(stored, shaping)))
        except (Unreadable, Refused) as problem:
            # A copy, without the frames that hold its pixels.
            outcomes.append((position, type(problem)(str(problem))))
    return outcomes
