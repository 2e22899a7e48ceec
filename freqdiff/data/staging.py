"""Shaping many images in parallel into a scratch file."""

import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from freqdiff.allowance import usable_cores
from freqdiff.data.contents import Contents
from freqdiff.data.entries import File
from freqdiff.data.layout import Hints
from freqdiff.data.levels import check_finite
from freqdiff.data.limits import Refused, check_unpacked, pillow_limit_lifted
from freqdiff.data.shaping import DEFAULT_SIDE, Shaped, Shaping, shape
from freqdiff.data.shelf import Stored, Unreadable
from freqdiff.data.staged import Staged, StagedPictures, StagedValues
from freqdiff.data.wording import counted, some_of
from freqdiff.errors import InputError
from freqdiff.progress import progress_bar

# Threads, not processes: the decoders release the GIL, and a caller's script needs no `__main__` guard.
_MOST_WORKERS = 16
_BATCH_IMAGES = 64
_BATCH_BYTES = 4 * 2**20
_BYTES_IN_FLIGHT = 256 * 2**20

_SKIPPABLE_SHARE = 0.05
_SKIPPABLE_COUNT = 5

Batch = list[tuple[int, Stored]]
Outcome = tuple[int, Shaped | Unreadable | Refused]


@contextmanager
def stage(
    where: str, contents: Contents, positions: np.ndarray, shaping: Shaping, folder: Path | None = None
) -> Iterator[Staged]:
    """Shape the images at `positions`. The scratch file in `folder` has no name, so no crash leaves it."""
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


def _shape_all(batch: Batch, shaping: Shaping, hints: Hints) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for position, stored in batch:
        try:
            outcomes.append((position, shape(stored, shaping, hints)))
        except (Unreadable, Refused) as problem:
            # A copy, without the frames that hold its pixels.
            outcomes.append((position, type(problem)(str(problem))))
    return outcomes
