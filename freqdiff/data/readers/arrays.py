"""Finding the images among a set's arrays, whatever holds them, and the labels that go with them."""

import gzip
import math
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from freqdiff.data.readers import cifar
from freqdiff.data.readers.axes import Hints, Layout, Planes, find_layout
from freqdiff.data.readers.base import (
    Entry,
    LabelColumn,
    NotImages,
    Reader,
    Refused,
    check_image_bytes,
    check_unpacked,
    choose_column,
    reading,
    row_names,
)
from freqdiff.data.readers.containers import Array, OpenFile, in_memory
from freqdiff.data.splits import split_named, without_split
from freqdiff.errors import InputError
from freqdiff.terminal import some_of

_ROW_MAJOR_BYTES = 2**16
_STREWN_BYTES = 16 * 2**20
_MANY_ARRAYS = 10
_WEIGHTS = re.compile(r"(^|[./])(weight|kernel(:0)?)$|/vars/\d+$")


class Found(NamedTuple):
    """An array that holds images, before its axes are known."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Array]
    label_columns: Callable[[Sequence[Entry]], list[LabelColumn]] = lambda sidecars: []
    declared: str | None = None
    file: str | None = None
    """The array's file, if that holds no other images. A single image takes its name."""


def array_reader(name: str, values: Any, hints: Hints) -> Reader:
    """Return a reader for a NumPy array or a torch tensor, by the same rules as for one in a file."""
    with reading(name):
        array = in_memory(values)
    if not _could_be_images(array.shape, hints):
        raise _not_a_stack(name, f"it has shape {array.shape}")
    return readers_of([Found(name, array.shape, array.dtype, lambda: array)], hints)[0]


def find_images(entry: Entry, hints: Hints, opened: OpenFile) -> list[Found]:
    """Return the arrays of one file that hold its images."""
    arrays = opened.arrays(entry)
    if any(_WEIGHTS.search(key) and len(array.shape) > 1 for key, array in arrays.items()):
        raise NotImages(f"{entry.name} holds a network's weights, not images: give the images.")
    stacks = sorted(key for key, array in arrays.items() if _could_be_images(array.shape, hints))
    if not stacks:
        shapes = some_of([f"{key or 'it'} has shape {array.shape}" for key, array in arrays.items()])
        raise _not_a_stack(entry.name, shapes or "it holds no arrays")
    if stacks != [""]:
        # x_train and x_test are one set of images, and so are many numbered arrays. x and y are two.
        numbered = len(stacks) >= _MANY_ARRAYS
        sets = {key: key if key == hints.column else set_name(key, numbered) for key in stacks}
        chosen = choose_column(entry.name, sorted(set(sets.values())), hints.column)
        stacks = [key for key in stacks if sets[key] == chosen]

    def found(key: str) -> Found:
        array = arrays[key]
        declared = "NHW" if entry.kind == "idx" and len(array.shape) == 3 else None
        labels = partial(_labels, entry, key, opened)
        file = entry.name if len(stacks) == 1 else None
        return Found(
            _name(entry, key),
            array.shape,
            array.dtype,
            partial(_array, entry, key, opened),
            labels,
            declared,
            file,
        )

    return list(map(found, stacks))


def set_name(key: str, numbered: bool = False) -> str:
    """Return what is left of an array's name without its split, and without its numbers if `numbered`."""
    return without_split(re.sub(r"\d+", "", key) if numbered else key).strip("_-/ ") or "unnamed"


def readers_of(arrays: Sequence[Found], hints: Hints) -> list[Reader]:
    """Return a reader for each of a set's arrays."""
    shapes = sorted(array.shape for array in arrays)
    declared = None
    # Images have the same channels, so a first axis that alone varies is more likely to count them.
    if len(set(shapes)) > 1 and len({shape[1:] for shape in shapes}) == 1 and len(shapes[0]) == 3:
        with suppress(Refused):
            typical = shapes[len(shapes) // 2]
            declared = find_layout(typical, Hints(), planes=_planes(arrays[0], hints)).axes
    hints = replace(hints, files=len(arrays))
    return [_reader(array._replace(declared=array.declared or declared), hints) for array in arrays]


def cifar_readers(entry: Entry, hints: Hints) -> list[Reader]:
    check_image_bytes(entry.name, entry.size)
    reader = _loaded(entry.name, partial(cifar.pixels_of, entry))
    return [reader._replace(label_columns=partial(cifar.label_columns, entry))]


def digit_readers(entry: Entry, hints: Hints) -> list[Reader]:
    with entry.open() as file, gzip.open(file) as rows:
        table = np.loadtxt(rows, delimiter=",", dtype=np.uint8, ndmin=2)
    reader = _loaded(entry.name, lambda: table[:, :-1].reshape(len(table), 28, 28, 1))
    labels = LabelColumn("label", entry.name, table[:, -1].tolist)
    return [reader._replace(label_columns=lambda sidecars: [labels])]


def _loaded(name: str, load: Callable[[], np.ndarray]) -> Reader:
    """Return a reader that loads once to count and again to read, so only one file is in memory at a time."""

    def read(rows: Sequence[int]) -> Iterator[np.ndarray]:
        images = load()
        return (images[row] for row in rows)

    return Reader(row_names(name, len(load())), read)


def _reader(array: Found, hints: Hints) -> Reader:
    name = array.name
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} holds values of type {array.dtype}: save them as integers or floats.")
    with reading(name):
        layout = _layout(array, hints)
    image_bytes = math.prod(layout.lengths("CHW")) * array.dtype.itemsize
    check_image_bytes(f"each image of {name}", image_bytes)
    check_unpacked(name, layout.images * image_bytes, layout.images)

    def read(rows: Sequence[int]) -> Iterator[np.ndarray]:
        with reading(name):
            yield from map(layout.image, _values(array.open(), layout, rows, image_bytes))

    if "N" in layout.axes:
        return Reader(row_names(name, layout.images), read, array.label_columns)
    if array.file in (None, name):  # A single image has a label only inside a file of its own.
        return Reader([name], read)
    return Reader([str(array.file)], read, array.label_columns)


def _values(array: Array, layout: Layout, rows: Sequence[int], image_bytes: int) -> Iterator[np.ndarray]:
    """Yield the values of each image at `rows`. Neighbours along the last N are read in one block."""
    outer, has_rows, _ = layout.axes.rpartition("N")
    if not has_rows:
        yield array.read((slice(None),))
        return
    *counts, length = layout.lengths("N")
    position = len(outer.replace("N", ""))
    step = max(1, (_ROW_MAJOR_BYTES if array.row_major and not position else _STREWN_BYTES) // image_bytes)
    for (run, _), near in groupby(rows, lambda row: (row // length, row % length // step)):
        wanted = [row % length for row in near]
        fixed = iter(np.unravel_index(run, counts) if counts else ())
        index = [int(next(fixed)) if axis == "N" else slice(None) for axis in outer]
        block = np.moveaxis(array.read((*index, slice(wanted[0], wanted[-1] + 1))), position, 0)
        # Each image is copied, or it would keep its whole block in memory.
        yield from (block[row - wanted[0]].copy() for row in wanted)


def _layout(array: Found, hints: Hints) -> Layout:
    if not hints.shape:
        return find_layout(array.shape, hints, array.declared, _planes(array, hints))
    axes = hints.axes and hints.axes.replace("N", "")
    image = find_layout(hints.shape, replace(hints, axes=axes, files=2))
    if "N" in image.axes:
        raise Refused("has rows whose channels could come first or last: set data.axes to CHW or HWC.")
    return Layout((*array.shape[:-1], *image.shape), "N" * (len(array.shape) - 1) + image.axes)


def _planes(array: Found, hints: Hints) -> Planes:
    is_bytes = hints.kind == "pictures" or (hints.kind == "auto" and array.dtype.itemsize == 1)
    return "bytes" if is_bytes else None


def _could_be_images(shape: tuple[int, ...], hints: Hints) -> bool:
    """Whether an array may hold images. A 2-D array is more often labels or flat rows than one image."""
    if 0 in shape:
        return False
    if hints.shape:
        return shape[-1:] == (math.prod(hints.shape),)
    return len(shape) >= 3 or len(shape) == len(hints.axes or "") == 2


def _not_a_stack(name: str, found: str) -> NotImages:
    return NotImages(
        f"{name} is not a stack of images ({found}): save one array shaped (N, H, W), (N, C, H, W) or "
        "(N, H, W, C). If each row is an image, set data.shape to the shape that it fills, as in 28x28. "
        "If each file is one grey image, set data.axes=HW."
    )


def _name(entry: Entry, key: str) -> str:
    return f"{entry.name}/{key}" if key else entry.name


def _array(entry: Entry, key: str, opened: OpenFile) -> Array:
    if (array := opened.arrays(entry).get(key)) is None:
        raise ValueError("it is not one array")
    return array


def _labels(entry: Entry, key: str, opened: OpenFile, sidecars: Sequence[Entry]) -> list[LabelColumn]:
    """Return the arrays that could label a stack: those of its split, as `y_train` is of `x_train`."""

    def column(name: str, file: Entry, key: str = "") -> LabelColumn:
        return LabelColumn(name, _name(file, key), lambda: _read_labels(_array(file, key, opened)))

    folder, name = posixpath.split(entry.name.removesuffix(".gz"))
    beside = {
        posixpath.basename(file.name): file for file in sidecars if posixpath.dirname(file.name) == folder
    }
    if entry.kind == "idx":  # `train-labels-idx1-ubyte` lies beside `train-images-idx3-ubyte`.
        wanted = re.sub("idx[34]", "idx1", name.replace("images", "labels"))
        file = beside.get(wanted) or beside.get(f"{wanted}.gz")
        return [column("label", file)] if file else []
    if key:
        with reading(entry.name):
            arrays = opened.arrays(entry)
        others = [other for other in sorted(arrays) if other != key and len(arrays[other].shape) < 3]
        candidates = [(other, entry, other) for other in others]
    else:
        parts = {name: posixpath.splitext(name) for name in beside}
        candidates = [
            (stem, beside[name], "") for name, (stem, end) in parts.items() if end in (".npy", ".pt")
        ]
    return [
        column(without_split(stem).strip("/") or stem, file, other)
        for stem, file, other in candidates
        if split_named(stem) == split_named(key or name)
    ]


def _read_labels(array: Array) -> list[Any]:
    """Return an array's values, one for each image. One-hot rows become the index of their 1."""
    shape, dtype = array.shape, array.dtype
    is_text = "vlen" in (dtype.metadata or ())  # This is how h5py marks strings.
    if dtype.kind not in "buifSU" and not is_text:
        raise Refused(f"holds values of type {dtype}: save the labels as integers or strings.")
    check_image_bytes("the array of labels", math.prod(shape) * dtype.itemsize)
    values = array.read((slice(None),) if shape else ())
    if len(shape) != 2 or shape[1] == 1:
        return values.ravel().tolist()
    if not (np.isin(values, (0, 1)).all() and (np.count_nonzero(values, axis=1) == 1).all()):
        raise Refused(f"has shape {shape} and is not one-hot: save one class for each image.")
    return values.argmax(1).tolist()
