"""Shaped images in a scratch file, where they wait until the whole set has been seen."""

import os
from typing import IO, NamedTuple

import numpy as np

from freqdiff.data.levels import Depth, Levels, depth_of, find_levels, to_uint8
from freqdiff.data.limits import NotPictures
from freqdiff.data.settings import DataKind, Size
from freqdiff.data.shaping import Shaped
from freqdiff.data.wording import counted
from freqdiff.errors import InputError


class _Row(NamedTuple):
    position: int
    offset: int
    channels: int
    depth: Depth


class _Scratch:
    """One row for each image or patch."""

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
        """One row as uint8 (C, H, W)."""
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
        """One row as float64 (C, H, W), in the original units."""
        return np.ascontiguousarray(self._read(row, np.float64).transpose(2, 0, 1))


Staged = StagedPictures | StagedValues
