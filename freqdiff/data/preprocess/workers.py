"""Shaping images on every core, in order and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from freqdiff.data.preprocess.resize import DEFAULT_SIDE, Shaped, Shaping, shape
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import File, Refused, Stored, Unreadable
from freqdiff.system import usable_cores

# The workers are threads, because the decoders release the GIL and threads need no `__main__` guard.
_MOST_WORKERS = 16
_BATCH_IMAGES = 256
_BATCH_BYTES = 4 * 2**20
_BYTES_IN_FLIGHT = 256 * 2**20

Batch = list[tuple[int, Stored]]
Outcome = tuple[int, Shaped | Unreadable | Refused]


def in_parallel(
    images: Iterable[tuple[int, Stored]], shaping: Shaping, hints: Hints
) -> Generator[list[Outcome], None, None]:
    """Shape images a batch at a time, reading only a little ahead of the workers."""
    pending: deque[tuple[Future[list[Outcome]], int]] = deque()
    pool = ThreadPoolExecutor(workers := min(usable_cores(physical=False), _MOST_WORKERS))
    try:
        for batch, size in _batches(images, shaping):
            pending.append((pool.submit(_shape_all, batch, shaping, hints), size))
            while len(pending) > 2 * workers or sum(size for _, size in pending) > _BYTES_IN_FLIGHT:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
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
            outcomes.append((position, shape(stored, shaping, hints, position)))
        except (Unreadable, Refused) as problem:
            # The exception is copied to drop its traceback, whose frames keep the pixels in memory.
            outcomes.append((position, type(problem)(str(problem))))
    return outcomes
