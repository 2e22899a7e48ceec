"""Shaping images on every core, in order and in bounded memory."""

import hashlib
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from freqdiff.data.preprocess.resize import DEFAULT_SIDE, Shaped, Shaping, shape
from freqdiff.data.readers import png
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


class Block(NamedTuple):
    """8-bit pictures of one size that needed no shaping. They are handled at once, which is faster."""

    positions: list[int]
    pixels: np.ndarray
    """(N, C, H, W)"""

    digests: list[bytes]


def digest_of(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.data).digest()


def in_parallel(
    images: Iterable[tuple[int, Stored]], shaping: Shaping, hints: Hints
) -> Generator[list[Outcome] | Block, None, None]:
    """Shape images a batch at a time, reading only a little ahead of the workers."""
    pending: deque[tuple[Future[list[Outcome] | Block], int]] = deque()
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


def _shape_all(batch: Batch, shaping: Shaping, hints: Hints) -> list[Outcome] | Block:
    with suppress(Unreadable):  # Such a file is named below.
        if batch and all(_is_small_file(stored) for _, stored in batch):
            positions, files = [position for position, _ in batch], [_loaded(stored) for _, stored in batch]
            images = png.decode_together(files)  # type: ignore[arg-type]
            if images is not None and hints.kind != "values" and shaping.leaves_alone(images.shape[1:3]):
                pixels = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
                return Block(positions, pixels, list(map(digest_of, pixels)))
            batch = list(zip(positions, files if images is None else images, strict=True))
    outcomes: list[Outcome] = []
    for position, stored in batch:
        try:
            outcomes.append((position, shape(_loaded(stored), shaping, hints, position)))
        except (Unreadable, Refused) as problem:
            # The exception is copied to drop its traceback, whose frames keep the pixels in memory.
            outcomes.append((position, type(problem)(str(problem))))
    return outcomes


def _is_small_file(stored: Stored) -> bool:
    return isinstance(stored, File | bytes) and _stored_bytes(stored) <= png.MOST_BYTES


def _loaded(stored: Stored) -> bytes | np.ndarray:
    if isinstance(stored, Unreadable):
        raise stored
    if not isinstance(stored, File):
        return stored
    try:  # This makes three system calls. `open` makes seven, which take as long as decoding a small PNG.
        descriptor = os.open(stored.path, os.O_RDONLY)
        try:
            content = b""
            while len(content) < stored.size and (more := os.read(descriptor, stored.size - len(content))):
                content += more
            return content
        finally:
            os.close(descriptor)
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from None
