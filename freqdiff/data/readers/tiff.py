"""TIFF files of several planes, which are the channels of one image or a stack of images."""

import math
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from freqdiff.data.readers.axes import Hints, Layout, find_layout
from freqdiff.data.readers.base import (
    MAX_IMAGE_BYTES,
    Entry,
    NotPictures,
    Reader,
    Refused,
    Unreadable,
    check_image_bytes,
    check_unpacked,
    row_names,
)
from freqdiff.data.settings import DataKind
from freqdiff.errors import InputError

if TYPE_CHECKING:
    from tifffile import TiffFile


# This maps tifffile's axis letters to H, W and C. Every other axis, such as time or depth, counts images.
_AXES = {"Y": "H", "X": "W", "C": "C", "S": "C", "E": "C"}
_UNNAMED = "QI"
_WHITE_IS_ZERO = 0
_LOOP = "its pages form a loop"


class _Damaged(InputError):
    """A file that tifffile cannot read."""


class Stack:
    """The planes of an open TIFF file, read an image at a time."""

    def __init__(self, tiff: "TiffFile", hints: Hints) -> None:
        planes = count_planes(tiff)  # This comes first, because it refuses pages that loop.
        self._tiff, self._kind = tiff, hints.kind
        self._series: list[Any] = [series for series in tiff.series if not series.keyframe.is_reduced]
        self._decoded: tuple[Any, np.ndarray] = (None, np.empty(0))
        first = self._series[0]
        if any((series.shape, series.dtype) != (first.shape, first.dtype) for series in self._series):
            raise Refused("has planes of several sizes or types: save those you want in a file of their own.")
        promised = planes * first.keyframe.imagelength * first.keyframe.imagewidth
        if len(self._series) * first.size < promised or _last_link(tiff) != 0:
            raise Unreadable("truncated")
        shape, axes = first.shape, first.axes
        if len(self._series) > 1:  # The file was written with one call per plane or image.
            shape, axes = (len(self._series), *shape), f"Q{axes}"
        self.dtype: np.dtype = first.dtype
        is_dumped_array = tiff.is_shaped and len(self._series) == 1  # Its pages may be cut along any axis.
        self.layout = find_layout(shape, hints, _declared(axes), None if is_dumped_array else "pages")
        if hints.kind == "auto" and self.dtype != np.uint8:
            raise NotPictures(f"is a stack of {self.dtype}.")

    def images(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the images at `rows`, each as (H, W, C)."""
        outer = self.layout.axes.rfind("N") + 1
        is_strewn = any(side in self.layout.axes[:outer] for side in "HW")
        for values in self._strewn(rows) if is_strewn else self._in_runs(rows, outer):
            yield as_declared(self.layout.image(values), self._series[0].keyframe, self._kind)

    def _strewn(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield images that have values in every page, from a decoded copy of the file."""
        size, page = math.prod(self.layout.shape), self._series[0].keyframe.size
        with tempfile.TemporaryFile() as scratch:
            for start in range(0, size, page):
                scratch.writelines(part.tobytes() for part in self._read(start, page))
            scratch.flush()
            whole = np.memmap(scratch, self.dtype, "r", shape=self.layout.shape)
            counting = [number for number, axis in enumerate(self.layout.axes) if axis == "N"]
            images = np.moveaxis(whole, counting, range(len(counting)))
            yield from (np.array(images[np.unravel_index(row, self.layout.lengths("N"))]) for row in rows)

    def _in_runs(self, rows: Sequence[int], outer: int) -> Iterator[np.ndarray]:
        """Yield images that are one run of values each, or several if channels come before depth or time."""
        runs = Layout(self.layout.shape[:outer], self.layout.axes[:outer])
        length = math.prod(self.layout.shape[outer:])
        counting = [number for number, axis in enumerate(runs.axes) if axis == "N"]
        numbers = np.arange(math.prod(runs.shape)).reshape(runs.shape)
        by_image = np.moveaxis(numbers, counting, range(len(counting))).reshape(runs.images, -1)
        for row in rows:
            parts = [part for run in by_image[row].tolist() for part in self._read(run * length, length)]
            yield np.concatenate(parts)

    def _read(self, start: int, length: int) -> Iterator[np.ndarray]:
        """Yield, in parts, `length` values from position `start`, which is counted through the whole file."""
        end = start + length
        while start < end:
            number, at = divmod(start, self._series[0].size)
            series = self._series[number]
            if series.dataoffset is None:
                page, at = divmod(at, series.keyframe.size)
                part = self._page(series[page])[at : at + end - start]
            else:  # Only a direct read works on an ImageJ file over 4 GB, which lists just its first page.
                self._tiff.filehandle.seek(series.dataoffset + at * self.dtype.itemsize)
                stored_as = self.dtype.newbyteorder(self._tiff.byteorder)
                part = self._tiff.filehandle.read_array(stored_as, min(end - start, series.size - at))
            if not part.size:
                raise Unreadable("truncated")
            yield part
            start += part.size

    def _page(self, page: Any) -> np.ndarray:
        if page is None or page.parent is not self._tiff:
            raise Refused("lacks some of its planes: save each image or stack whole, in one file.")
        if self._decoded[0] is not page:
            self._decoded = page, page.asarray(maxworkers=1).ravel()
        return self._decoded[1]


def as_declared(samples: np.ndarray, page: Any, kind: DataKind) -> np.ndarray:
    """Apply what a page's tags say of its (H, W, C) samples: which value is no data, and that 0 is white."""
    # In 8 bits the no-data value is black or white, which flattens nothing and which real pixels have too.
    if page.bitspersample > 8 and (declared := page.tags.valueof("GDAL_NODATA")):
        with suppress(ValueError), np.errstate(over="ignore"):
            if (samples == float(declared)).any():
                raise Refused(
                    f"holds its declared no-data value, {float(declared):g}: "
                    "replace those pixels, or remove the image."
                )
    if page.photometric != _WHITE_IS_ZERO:
        return samples
    if samples.dtype.kind == "u":
        white = 2**page.bitspersample - 1
    elif samples.dtype.kind == "f" and kind != "values":
        white = 1
    else:
        return samples  # Other types have no largest value that could be black.
    colours = samples.shape[2] - len(page.extrasamples)
    return np.dstack([white - samples[..., :colours], samples[..., colours:]])


def count_planes(tiff: "TiffFile") -> int:
    offsets, pages = set(), 0
    for each in tiff.pages:
        if each.offset in offsets:  # Some releases of tifffile would follow these pages for ever.
            raise Unreadable(_LOOP)
        offsets.add(each.offset)
        _check_chunks(each)
        pages += not getattr(each, "is_reduced", False)
    if _last_link(tiff) in offsets:
        raise Unreadable(_LOOP)
    page = tiff.pages.first
    # tifffile marks a file that lists only its first page this way.
    if '"truncated": true' in page.description:
        return tiff.series[0].size // page.size
    return max(page.imagedepth * pages, (tiff.imagej_metadata or {}).get("images", 1))


def _check_chunks(page: Any) -> None:
    """Refuse a damaged size of a tile or strip, which tifffile would allocate before it reads anything."""
    first = page.keyframe
    tile_bytes = math.prod(first.chunks) * first.bitspersample // 8 if first.is_tiled else 0
    stored_bytes = max(page.databytecounts, default=0)
    if tile_bytes > MAX_IMAGE_BYTES or stored_bytes > max(page.parent.filehandle.size, MAX_IMAGE_BYTES):
        raise Unreadable("damaged")


def is_stack(tiff: "TiffFile", hints: Hints) -> bool:
    """Whether the file has to be read as an array, because its first page is not simply the image."""
    return count_planes(tiff) > 1 or bool(hints.axes and not hints.channels)


def hold_several_images(tiffs: Sequence[Entry], hints: Hints) -> bool:
    """Whether the TIFFs are stacks of images. Only the first readable one is checked, to save time."""
    for entry in tiffs:
        try:
            with _opened(entry) as tiff:
                return is_stack(tiff, hints) and Stack(tiff, hints).layout.images > 1
        except _Damaged:
            continue  # A damaged file is reported when it is read.
    return False


def stack_reader(entry: Entry, hints: Hints) -> Reader:
    with _opened(entry) as tiff:
        stack = Stack(tiff, hints)
    count, image_bytes = stack.layout.images, math.prod(stack.layout.lengths("CHW")) * stack.dtype.itemsize
    check_image_bytes(f"each image of {entry.name}", image_bytes)
    check_unpacked(entry.name, count * image_bytes, count)

    def read(rows: Sequence[int]) -> Iterator[np.ndarray]:
        with _opened(entry) as tiff:
            yield from Stack(tiff, hints).images(rows)

    return Reader(row_names(entry.name, count), read)


@contextmanager
def _opened(entry: Entry) -> Iterator["TiffFile"]:
    import tifffile

    try:
        with entry.open() as file, tifffile.TiffFile(file) as tiff:
            yield tiff
    except Refused as refusal:
        raise refusal.about(entry.name) from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        cause = str(error).partition("\n")[0].rstrip(".:")
        raise _Damaged(f"cannot read {entry.name} ({cause}): check that it is whole and readable.") from None


def _last_link(tiff: "TiffFile") -> int | None:
    """Return where the last page points, which is 0 in a whole file. tifffile accepts any value."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    return struct.unpack(tiff.tiff.offsetformat, link)[0] if len(link) == tiff.tiff.offsetsize else None


def _declared(axes: str) -> str | None:
    """Return the layout in a file's metadata, or None if unnamed axes leave tifffile guessing Y and X."""
    named = "".join(_AXES.get(axis, "N") for axis in axes)
    in_doubt = "C" not in named and any(axis in _UNNAMED for axis in axes)
    return None if in_doubt or named.count("H") != 1 or named.count("W") != 1 else named
