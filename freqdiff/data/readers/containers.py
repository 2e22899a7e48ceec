"""Opening the files that hold arrays: .npy, .npz, IDX, HDF5, safetensors and .pt. No code in them is run."""

import gzip
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import IO, Any, NamedTuple

import numpy as np

from freqdiff.data.readers.base import Entry, File, Unsupported, check_unpacked, path_of, spooled

Index = tuple[Any, ...]  # It holds whole numbers and slices, and ends in a slice.
_Header = tuple[tuple[int, ...], bool, np.dtype]  # The flag is set for column-major order.

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_BEST_GZIP_RATIO = 1032


class Array(NamedTuple):
    """An array of which only the parts that are asked for are read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    row_major: bool = True
    """Whether a few rows cost no more to read than their share of the whole."""


class OpenFile:
    """Keeps the latest file open, since a set may be one file of many arrays or many files of one."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack.enter_context(ExitStack())
        self._entry: Entry | None = None
        self._arrays: dict[str, Array] = {}

    def arrays(self, entry: Entry) -> dict[str, Array]:
        """Return a file's arrays by name. The only array of a file that names none is called ""."""
        if entry is not self._entry:
            self._entry, self._arrays = None, {}
            self._stack.close()
            self._arrays, self._entry = _open(entry, self._stack), entry
        return self._arrays


def in_memory(values: Any) -> Array:
    """Wrap a NumPy array or a torch tensor."""
    if isinstance(values, np.ndarray):
        return Array(values.shape, values.dtype, lambda index: np.array(values[index]))
    # NumPy has no bfloat16 or float8, and float32 holds both exactly.
    widen = values.is_floating_point() and not str(values.dtype).endswith((".float16", ".float64"))

    def convert(part: Any) -> np.ndarray:
        with _library_errors():
            return np.array((part.float() if widen else part).numpy(force=True))

    return Array(
        tuple(values.shape), convert(values.new_empty(0)).dtype, lambda index: convert(values[index])
    )


def _open(entry: Entry, stack: ExitStack) -> dict[str, Array]:
    name = entry.name.lower()
    if entry.kind == "hdf5":
        return _hdf5(path_of(entry, stack), stack)
    if entry.kind == "tensors":
        return _tensors(entry, path_of(entry, stack))
    file = stack.enter_context(entry.open())
    if name.endswith(".npz"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        member = lru_cache(1)(archive.open)  # Each open member holds a buffer, and there may be many.
        return {
            info.filename[:-4]: _raw(entry, _npy_header, partial(member, info), info.file_size, stack)
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }
    if name.endswith(".gz"):
        unpacked: Any = stack.enter_context(gzip.open(file))  # noqa: SIM115
        return {"": _raw(entry, _idx_header, lambda: unpacked, _BEST_GZIP_RATIO * entry.size, stack)}
    header = _npy_header if name.endswith(".npy") else _idx_header
    return {"": _raw(entry, header, lambda: file, entry.size, stack)}


def _npy_header(stream: IO[bytes]) -> _Header:
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    with _library_errors():
        shape, column_major, dtype = read(stream)
    if any(length < 0 for length in shape):
        raise ValueError("its header is damaged")
    return shape, column_major, dtype


def _idx_header(stream: IO[bytes]) -> _Header:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("it does not start like an IDX file")
    shape = struct.unpack(f">{magic[3]}I", _read_exactly(stream, 4 * magic[3]))
    return shape, False, np.dtype(_IDX_TYPES[magic[2]])


def _raw(
    entry: Entry,
    header: Callable[[IO[bytes]], _Header],
    stream: Callable[[], IO[bytes]],
    room: int,
    stack: ExitStack,
) -> Array:
    """Return the values that follow a header in a stream of at most `room` bytes."""
    shape, column_major, dtype = header(stream())
    offset = stream().tell()
    check_unpacked(entry.name, size := math.prod(shape) * dtype.itemsize)
    # A link in a tar has no size of its own.
    if 0 < room < offset + size and not dtype.hasobject:
        raise EOFError("it ends early")

    @cache
    def mapped() -> np.ndarray:
        on_disk = isinstance(entry, File) and isinstance(stream(), io.BufferedReader)
        path = path_of(entry, stack) if on_disk else spooled(stream(), stack)
        return np.memmap(path, dtype, "r", offset, shape, "F" if column_major else "C")

    def read(index: Index) -> np.ndarray:
        # A run of values is streamed. Only a part that is strewn over the file needs it unpacked and mapped.
        *outer, rows = index or [slice(None)]
        if column_major or any(isinstance(at, slice) for at in outer):
            return np.array(mapped()[index])
        length, *inner = shape[len(outer) :] or [1]
        start, stop, _ = rows.indices(length)
        first = int(np.ravel_multi_index((*outer, start), shape[: len(index)])) if outer else start
        row_bytes = math.prod(inner) * dtype.itemsize
        stream().seek(offset + first * row_bytes)
        return np.frombuffer(_read_exactly(stream(), (stop - start) * row_bytes), dtype).reshape(
            stop - start, *inner
        )

    return Array(shape, dtype, read, not column_major)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(content := stream.read(size)) < size:
        raise EOFError("it ends early")
    return content


def _hdf5(path: str, stack: ExitStack) -> dict[str, Array]:
    import h5py

    arrays = {}

    def read(dataset: Any, index: Index) -> np.ndarray:
        # HDF5 fills in for a missing file without a word, and the cache would not notice an edit to one.
        with _library_errors():
            if dataset.is_virtual or dataset.external:
                raise ValueError("its values lie in other files; give those instead")
            return np.asarray(dataset[index])

    def add(name: str | bytes, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            key = name if isinstance(name, str) else name.decode(errors="replace")
            arrays[key] = Array(item.shape, item.dtype, partial(read, item), item.chunks is None)

    with _library_errors():
        # Many network disks cannot lock a file.
        stack.enter_context(h5py.File(path, "r", locking=False)).visititems(add)
    return arrays


def _tensors(entry: Entry, path: str) -> dict[str, Array]:
    import torch
    from safetensors.torch import load_file

    with _library_errors():
        if entry.name.lower().endswith(".safetensors"):
            content = load_file(path)
        else:
            zipped = zipfile.is_zipfile(path)
            try:
                content = torch.load(path, "cpu", weights_only=True, mmap=zipped)
            except pickle.UnpicklingError:
                cause = "holds more than tensors" if zipped else "is not in torch's present format"
                raise Unsupported(
                    f"{entry.name} {cause}, and loading it could run code: "
                    "save the images alone, as in torch.save(tensor, path)."
                ) from None
        return {
            key: in_memory(item)
            for key, item in _leaves(content, (), set())
            if isinstance(item, torch.Tensor)
        }


def _leaves(content: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield what nested dicts and lists hold. A list's items are named as `np.savez` would name them."""
    if not isinstance(content, Mapping | list | tuple):
        yield "/".join(keys), content
    elif id(content) not in seen:  # A pickled list can hold itself.
        seen.add(id(content))
        if not isinstance(content, Mapping):
            width = len(str(len(content) - 1))
            content = {f"arr_{number:0{width}}": item for number, item in enumerate(content)}
        for key, item in content.items():
            yield from _leaves(item, (*keys, str(key)), seen)


@contextmanager
def _library_errors() -> Iterator[None]:
    """Turn the errors of every type that the libraries raise on a damaged file into one."""
    try:
        yield
    except (Unsupported, ImportError):
        raise
    except Exception as error:
        raise ValueError(str(error) or "it is damaged") from None
