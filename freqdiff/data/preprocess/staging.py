"""Resizing many images into a scratch file, where they wait until the whole set has been seen."""

import math
import os
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from freqdiff.data.preprocess.contrast import PixelSample, is_fill_value, is_flattened
from freqdiff.data.preprocess.levels import Depth, Levels, depth_of, find_levels, is_grey, to_uint8
from freqdiff.data.preprocess.resize import Shaped, Shaping
from freqdiff.data.preprocess.sizes import (
    have_no_usual_size,
    odd_size_note,
    several_sizes,
    usual_size,
)
from freqdiff.data.preprocess.transparency import (
    WHITE,
    Alpha,
    background_notes,
    check_is_opacity,
    choose_background,
)
from freqdiff.data.preprocess.workers import Block, digest_of, in_parallel
from freqdiff.data.readers.base import NotPictures, Refused, Unreadable, check_unpacked, pillow_limit_lifted
from freqdiff.data.readers.contents import Contents
from freqdiff.data.readers.images import text_limit_lifted
from freqdiff.data.settings import DataKind, Size
from freqdiff.errors import InputError
from freqdiff.terminal import counted, progress_bar, some_of

_SKIPPABLE_SHARE = 0.05
_SKIPPABLE_COUNT = 5
_BUFFER_BYTES = 2**20
_VALUES_AT_ONCE = 2**16


class _Row(NamedTuple):
    position: int
    offset: int
    shape: tuple[int, ...]
    """(C, H, W)"""

    depth: Depth
    digest: bytes | None = None
    """The hash of the stored pixels, if a worker took it."""


class _Scratch(ABC):
    """A scratch file with one row for each image or patch."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self._file = file
        self._end = 0
        self._rows: list[_Row] = []
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._sample = PixelSample()
        self.sizes: Counter[Size] = Counter()
        """How many images came out in each size."""

        self.channels = 1
        self.background: int | None = None
        self.notes: list[str] = []

    @property
    def positions(self) -> list[int]:
        """For each row, the position of its image in the contents."""
        return [row.position for row in self._rows]

    @property
    def size(self) -> Size:
        return next(iter(self.sizes))

    def keep_only(self, size: Size) -> None:
        self._rows = [row for row in self._rows if row.shape[1:] == size]
        self.sizes = Counter({size: self.sizes[size]})

    def _write(self, position: int, shaped: Shaped, depth: Depth) -> None:
        patches = shaped.patches.transpose(0, 3, 1, 2)
        shape = self._shapes.setdefault(patches.shape, patches.shape[1:])  # Rows share one tuple.
        self.sizes[shape[1], shape[2]] += 1
        for offset in self._append(patches):
            self._rows.append(_Row(position, offset, shape, depth))
        if shaped.sample is not None:
            self._sample.add(shaped.sample)

    def _append(self, images: np.ndarray) -> range:
        """Write (N, C, H, W) images, and return the offset of each."""
        start, self._end = self._end, self._end + self._file.write(np.ascontiguousarray(images).data)
        return range(start, self._end, images.nbytes // len(images))

    def digests(self) -> list[bytes]:
        """Return the hash of each row's final pixels."""
        return [
            row.digest if row.digest and row.shape[0] == self.channels else digest_of(self.pixels(number))
            for number, row in enumerate(self._rows)
        ]

    def in_runs(self, order: Sequence[int]) -> Iterator[Sequence[int]]:
        """Cut `order` into runs of rows that are small enough to stay in the processor's cache."""
        step = max(1, _VALUES_AT_ONCE // (self.channels * math.prod(self.size)))
        return (order[start : start + step] for start in range(0, len(order), step))

    @abstractmethod
    def pixels(self, number: int) -> np.ndarray: ...

    def _close(self) -> None:
        self._file.flush()
        self._rows.sort()  # Images of an odd size were written last.

    def _read(self, row: _Row, dtype: type) -> np.ndarray:
        stored: np.ndarray = np.empty(row.shape, dtype)
        os.preadv(self._file.fileno(), [stored], row.offset)
        return stored


class StagedPictures(_Scratch):
    dtype = np.dtype(np.uint8)

    def __init__(self, file: IO[bytes], kind: DataKind, background: int | None) -> None:
        super().__init__(file)
        self.background: int = WHITE if background is None else background
        self._kind = kind
        self._ranges: dict[Depth, tuple[float, float]] = {}
        self._levels: dict[Depth, Levels] = {}
        self._alphas: dict[str, Alpha] = {}

    def add(self, position: int, name: str, shaped: Shaped) -> None:
        if self.channels == 1 and not is_grey(shaped.patches.transpose(0, 3, 1, 2)):
            self.channels = 3
        if (depth := depth_of(shaped.dtype)) != "8-bit":
            low, high = float(shaped.low), float(shaped.high)
            if not (math.isfinite(low) and math.isfinite(high)):
                raise _not_finite(name)
            lowest, highest = self._ranges.get(depth, (low, high))
            self._ranges[depth] = min(lowest, low), max(highest, high)
        if shaped.alpha:
            self._alphas[name] = shaped.alpha
        self._write(position, shaped, depth)

    def add_block(self, block: Block) -> None:
        if self.channels == 1 and not is_grey(block.pixels):
            self.channels = 3
        shape = block.pixels.shape[1:]
        self.sizes[shape[1], shape[2]] += len(block.pixels)
        self._rows += [
            _Row(position, offset, shape, "8-bit", digest)
            for position, offset, digest in zip(
                block.positions, self._append(block.pixels), block.digests, strict=True
            )
        ]

    def best_background(self, where: str) -> int:
        if self._kind == "auto":
            check_is_opacity(where, list(self._alphas.values()), self.sizes.total())
        return choose_background(where, self._alphas, self.sizes.total(), self._kind == "auto")

    def finish(self, where: str) -> None:
        self._close()
        self.notes += background_notes(self._alphas, self.background)
        for depth, (low, high) in self._ranges.items():
            black, white = self._levels[depth] = find_levels(where, depth, low, high)
            if self._kind == "auto" and depth == "float" and 0 < high - low < (white - black) / 512:
                raise NotPictures(f"{where} is on an 8-bit grid only because it varies by less than a step.")
            if self._kind == "auto" and depth == "integer" and is_flattened(self._sample.channels(), white):
                raise NotPictures(f"{where} would lose its contrast in 8 bits.")
            what = "Float values" if depth == "float" else "Integers wider than 8 bits"
            note = f"{what} were scaled once for the set: {black} is black and {white} is white."
            if self._kind == "auto" and white > 255:
                note += " That leaves 8 bits; data.kind=values keeps all 16."
            self.notes.append(note)

    def in_blocks(self, order: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the rows in `order` as uint8 (N, C, H, W), a few at a time."""
        shape, descriptor = (self.channels, *self.size), self._file.fileno()
        size = math.prod(shape)
        for numbers in self.in_runs(order):
            parts = [
                os.pread(descriptor, size, row.offset)
                if (row := self._rows[number]).depth == "8-bit" and row.shape == shape
                else self.pixels(number).data
                for number in numbers
            ]
            yield np.frombuffer(b"".join(parts), np.uint8).reshape(-1, *shape)

    def pixels(self, number: int) -> np.ndarray:
        """Return one row as uint8 (C, H, W)."""
        row = self._rows[number]
        stored = self._read(row, np.uint8 if row.depth == "8-bit" else np.float32)
        if row.depth == "8-bit" and len(stored) == self.channels:
            return stored
        levels = self._levels.get(row.depth, Levels(0, 255))
        return to_uint8(stored.transpose(1, 2, 0), levels, self.channels, self.background)


class StagedValues(_Scratch):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._first, self._first_size = "", (0, 0)
        self._extremes = np.empty((2, 0))
        """Each channel's lowest value, and minus its highest."""

        self._holders = np.empty((2, 0), object)
        self.stored_as = np.dtype(np.uint8)

    @property
    def dtype(self) -> np.dtype:
        """The narrowest float that holds the stored values."""
        return np.dtype(np.float32 if np.can_cast(self.stored_as, np.float32) else np.float64)

    def add(self, position: int, name: str, shaped: Shaped) -> None:
        channels, depth = shaped.patches.shape[3], depth_of(shaped.dtype)
        if not self._rows:
            self._first, self._first_size = name, shaped.native
            self.channels, self.stored_as = channels, shaped.dtype
            self._extremes, self._holders = np.full((2, channels), np.inf), np.empty((2, channels), object)
        elif shaped.patches.shape[1:3] != self.size:
            raise several_sizes(self._first, self._first_size, name, shaped.native)
        if channels != self.channels:
            raise InputError(
                f"{name} has {counted(channels, 'channel')}, but {self._first} has {self.channels}: "
                "remove the images that are unlike the rest."
            )
        if depth != depth_of(self.stored_as):
            raise InputError(
                f"{name} holds {shaped.dtype.name} and {self._first} holds {self.stored_as.name}, so their "
                "units may differ: save them as one type, or set data.kind=pictures to scale each to 8 bits."
            )
        extremes = np.array((shaped.low, shaped.high), np.float64)
        extremes[1] *= -1
        if not (extremes >= self._extremes).all():
            if not np.isfinite(extremes).all():
                raise _not_finite(name)
            self._holders[extremes < self._extremes] = name
            self._extremes = np.minimum(self._extremes, extremes)
        self.stored_as = np.promote_types(self.stored_as, shaped.dtype)
        self._write(position, shaped, depth)

    def finish(self, where: str) -> None:
        self._close()

    def check_no_fill_value(self) -> None:
        """Refuse a value such as −9999, which would set the scale that the rest are normalised by."""
        for channel, values in enumerate(self._sample.channels()):
            extremes = float(self._extremes[0, channel]), -float(self._extremes[1, channel])
            for extreme, name in zip(extremes, self._holders[:, channel], strict=True):
                if is_fill_value(extreme, values, extremes):
                    raise InputError(
                        f"{name} holds {extreme:g}, so far from all other values that it would flatten them: "
                        "if it stands for no data, replace it or remove such images; "
                        "if it is a measurement, set data.kind=values."
                    )

    def pixels(self, number: int) -> np.ndarray:
        """Return one row as float64 (C, H, W), in the original units."""
        return self._read(self._rows[number], np.float64)


Staged = StagedPictures | StagedValues


def _not_finite(name: str) -> InputError:
    return InputError(f"{name} holds NaN or infinite values: replace them, or remove the image.")


@contextmanager
def stage(
    where: str, contents: Contents, positions: np.ndarray, shaping: Shaping, folder: Path | None = None
) -> Iterator[Staged]:
    """Shape the images at `positions` into an unnamed scratch file, which a crash cannot leave behind."""
    if shaping.size:
        least_bytes = len(positions) * shaping.size[0] * shaping.size[1]
        check_unpacked(f"{where} at this data.size", least_bytes)
    shaping = replace(shaping, enlarges=contents.hints.kind != "values")
    with (
        tempfile.TemporaryFile(dir=folder, buffering=_BUFFER_BYTES) as scratch,
        pillow_limit_lifted(),
        text_limit_lifted(),
    ):
        staged = _in_one_size(scratch, where, contents, positions, shaping)
        if isinstance(staged, StagedPictures) and shaping.background is None:
            shaping = replace(shaping, background=staged.best_background(where))
            if shaping.background != staged.background:
                staged = _in_one_size(scratch, where, contents, positions, shaping)
        staged.finish(where)
        yield staged


def _in_one_size(
    scratch: IO[bytes], where: str, contents: Contents, positions: np.ndarray, shaping: Shaping
) -> Staged:
    """Stage each image in its own size, and then stage again those that differ from the set's."""
    kind, images = contents.hints.kind, len(positions)
    staged = StagedValues(scratch) if kind == "values" else StagedPictures(scratch, kind, shaping.background)
    skipped: dict[int, str] = {}
    skippable = min(max(_SKIPPABLE_COUNT, _SKIPPABLE_SHARE * images), images // 2)

    def fill(positions: np.ndarray, shaping: Shaping) -> None:
        batches = in_parallel(contents.read(positions), shaping, contents.hints)
        with closing(batches), progress_bar(f"Preparing {where}", len(positions)) as advance:
            for batch in batches:
                if isinstance(batch, Block):
                    assert isinstance(staged, StagedPictures)
                    staged.add_block(batch)
                    advance(len(batch.positions))
                else:
                    for position, outcome in batch:
                        take(position, outcome)
                    advance(len(batch))
                if have_no_usual_size(staged.sizes, images):
                    return

    def take(position: int, outcome: Shaped | Unreadable | Refused) -> None:
        name = contents.names[position]
        if isinstance(outcome, Shaped):
            staged.add(position, name, outcome)
            return
        if isinstance(outcome, Refused):
            raise outcome.about(name)
        skipped[position] = f"{name} ({outcome})"
        if len(skipped) > skippable:
            raise InputError(
                f"too many unreadable images in {where}, at least {len(skipped):,} of "
                f"{images:,}: {some_of(list(skipped.values()))}. Repair or remove them."
            )

    fill(positions, shaping)
    if len(staged.sizes) > 1:
        has_usual_size = not have_no_usual_size(staged.sizes, images)
        staged.keep_only(size := usual_size(staged.sizes, images))
        odd = np.setdiff1d(positions, [*staged.positions, *skipped])
        fill(odd, replace(shaping, size=size))
        resized = [contents.names[position] for position in odd.tolist() if position not in skipped]
        if resized and has_usual_size and not shaping.patches:
            staged.notes.append(odd_size_note(resized, size))
    if skipped:
        causes = some_of(list(skipped.values()))
        staged.notes.insert(0, f"Skipped {counted(len(skipped), 'unreadable image')}: {causes}.")
    return staged
