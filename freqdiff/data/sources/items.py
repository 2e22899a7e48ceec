"""Reading the items of a torch or Hugging Face data set as named images and labels."""

import io
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from freqdiff.errors import InputError

# An image is an encoded file or an array. A label is a number, a name or None.
Item = dict[str, Any]

_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16"


def is_instance(data: Any, module: str, name: str) -> bool:
    """Test for a class of a library that freqdiff need not import: whoever has an instance already has."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def is_array(data: Any) -> bool:
    return hasattr(data, "__array__") and hasattr(data, "shape")


def as_array(data: Any) -> np.ndarray:
    if isinstance(data, torch.Tensor):
        tensor = data.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # NumPy lacks bfloat16 and the 8-bit floats, all of which float32 holds exactly.
        is_foreign = tensor.is_floating_point() and tensor.dtype != torch.float16 and tensor.itemsize < 4
        data = (tensor.float() if is_foreign else tensor).numpy(force=True)
    if np.ma.is_masked(data):
        raise InputError("the array has masked values, which would be read as data: fill them in first.")
    if (array := np.asarray(data)).dtype.kind not in "buif":
        raise InputError(f"the array holds values of type {array.dtype}: give integers or floats.")
    return array


def is_image(value: Any) -> bool:
    return isinstance(value, bytes | np.ndarray)


def declared_classes(data: Any) -> dict[str, Sequence[str]]:
    """Return the names of the classes, for each label that has them."""
    if is_instance(data, "datasets", "Dataset"):
        return {key: kind.names for key, kind in data.features.items() if hasattr(kind, "names")}
    while isinstance(data, torch.utils.data.Subset):
        data = data.dataset
    classes = getattr(data, "classes", None)
    # A transform of the targets may have renumbered them.
    is_usable = isinstance(classes, list | tuple) and not getattr(data, "target_transform", None)
    return {"label": list(map(str, classes or ()))} if is_usable else {}


def read_items(data: Any, rows: Sequence[int] | None) -> Iterator[Item]:
    """Yield the items at `rows`, or all those of a data set that can only be iterated."""
    if rows is None:
        yield from map(_named, data)
    elif _is_plain_image_folder(data):
        for path, label in (data.samples[row] for row in rows):
            yield {"image": Path(path).read_bytes(), "label": label}
    elif is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        yield from _table_items(data, rows)
    else:
        _require_repeatable(data, rows[:1])
        yield from (_named(data[row]) for row in rows)


@contextmanager
def seeded() -> Iterator[None]:
    """Make random transforms draw the same numbers at every call, and then restore the generators."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _require_repeatable(data: Any, rows: Iterable[int]) -> None:
    def images(row: int) -> list[bytes]:
        with seeded():
            found = filter(is_image, _named(data[row]).values())
            return [image if isinstance(image, bytes) else image.tobytes() for image in found]

    if any(images(row) != images(row) for row in rows):
        raise InputError(
            f"{type(data).__name__} gives another image each time that it is read, so nothing could be "
            "resumed or repeated: remove its random transforms. train.flip mirrors images during training."
        )


def _is_plain_image_folder(data: Any) -> bool:
    """Whether the items are just its files, which are smaller than their pixels and need no decoding."""
    from torchvision.datasets.folder import ImageFolder, default_loader

    is_folder = type(data) is ImageFolder and data.loader is default_loader
    return is_folder and not (data.transform or data.target_transform)


def _table_items(data: Any, rows: Sequence[int]) -> Iterator[Item]:
    """Yield the rows of a Hugging Face data set, with its pictures still encoded."""
    pictures = [key for key, kind in data.features.items() if is_instance(kind, "datasets", "Image")]
    encoded = data.with_format("arrow", columns=pictures)
    # Without `dtype`, the library narrows float64 and widens every integer.
    others = data.remove_columns(pictures).with_format("numpy", dtype=None)
    for row in rows:
        cells = encoded[row].to_pylist()[0] if pictures else {}
        rest = others[row] if len(pictures) < len(data.features) else {}
        yield {key: _cell_bytes(cells[key]) for key in pictures} | _fields(rest)


def _cell_bytes(cell: Mapping[str, Any] | None) -> bytes:
    """Return no bytes for an empty cell, so that it is skipped and counted as it is in a file."""
    if cell and not cell["bytes"] and cell["path"]:
        try:
            return Path(cell["path"]).read_bytes()
        except OSError as error:
            raise InputError(
                f"cannot read {cell['path']}, which the data set names: {error.strerror}."
            ) from None
    return (cell and cell["bytes"]) or b""


def _named(item: Any) -> Item:
    if isinstance(item, Mapping):
        return _fields(item)
    elements = _fields(dict(enumerate(item)) if isinstance(item, tuple | list) else {0: item})
    named: Item = {}
    for place, value in elements.items():
        usual = "image" if is_image(value) else "label"
        named[f"element_{place}" if usual in named else usual] = value
    return named


def _fields(item: Mapping[Any, Any]) -> Item:
    """Keep the values that could be images or labels."""
    fields: Item = {}
    for key, value in item.items():
        if isinstance(value, Image.Image):
            fields[str(key)] = _encoded(value)
        elif is_array(value) and len(value.shape) >= 2:
            fields[str(key)] = as_array(value)
        elif is_array(value) and value.shape in ((), (1,)):
            fields |= _fields({key: value.item()})
        elif is_array(value):
            fields[str(key)] = _from_one_hot(value)
        elif value is None or isinstance(value, str | bytes | int | float):
            fields[str(key)] = value.value if isinstance(value, Enum) else value
    return fields


def _from_one_hot(vector: Any) -> int | None:
    if getattr(vector, "dtype", None) == np.dtype(object):
        return None
    values = vector.tolist()
    return values.index(1) if values.count(1) == 1 and values.count(0) == len(values) - 1 else None


def _encoded(image: Image.Image) -> bytes:
    """Encode a picture without loss, with the orientation and profile that its file had."""
    if 0 in image.size:
        return b""  # It is skipped and counted, like an empty cell.
    kept = {key: image.info[key] for key in ("exif", "icc_profile") if image.info.get(key)}
    if image.mode in _PNG_MODES:
        image.save(file := io.BytesIO(), "PNG", compress_level=1, **kept)
    else:
        is_stored = image.mode in ("CMYK", "F") or image.mode.startswith("I")
        (image if is_stored else image.convert("RGB")).save(file := io.BytesIO(), "TIFF", **kept)
    return file.getvalue()
