"""Saving data that is given in memory as files in the cache, named by their hash.

It is then read as any file is, the same data resumes the same job, and a shell command can name it.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from freqdiff.data.readers.base import check_unpacked, choose_column, row_names
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.items import (
    Item,
    as_array,
    declared_classes,
    is_array,
    is_image,
    is_instance,
    read_items,
    seeded,
)
from freqdiff.data.splits import choose, given_splits, split_named
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import cache_dir
from freqdiff.terminal import console, progress_bar

_ROWS_A_GROUP = 100
# A data set without a length may never end.
_MOST_UNSIZED_ITEMS, _MOST_UNSIZED_BYTES = 10**6, 10 * 10**9
_FILE_NAME = re.compile(r"\w[\w -]{0,60}")

Labels = dict[str, list[Any]]


def as_location(data: Any, settings: DataSettings | None = None) -> str | Path:
    """Return a name or path as it is, and for data in memory the folder that it is saved in."""
    if isinstance(data, str | os.PathLike):
        return data if isinstance(data, str) else Path(data)
    return _save(data, settings or DataSettings())


def _save(data: Any, settings: DataSettings) -> Path:
    """Of a data set, only the items that `data.limit` chooses are read."""
    splits = _splits(data)
    name, root = _name(next(iter(splits.values()))), cache_dir() / "given"
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FreqdiffError(
            f"cannot write to {root} ({error.strerror}): set FREQDIFF_CACHE to a folder with room."
        ) from None
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch, seeded():
        (draft := Path(scratch, name)).mkdir()
        for split, rows in _chosen_rows(splits, settings.limit).items():
            _save_split(splits[split], rows, draft, split, settings)
        folder = root / _hash_of(draft) / name
        folder.parent.mkdir(exist_ok=True)
        try:
            draft.rename(folder)
        except (
            OSError
        ):  # An earlier call saved the same data. Its files stay, and so do their prepared arrays.
            if _hash_of(folder) != folder.parent.name:
                shutil.rmtree(folder)
                draft.rename(folder)
    return folder


def _splits(data: Any) -> dict[str, Any]:
    """Return each split's data. Data that comes in one piece has the empty name."""
    splits = dict(data) if isinstance(data, Mapping) else {"": data}
    if isinstance(data, Mapping) and not (
        all(isinstance(key, str) and _FILE_NAME.fullmatch(key) for key in data)
        and any(map(split_named, data))
    ):
        raise InputError(
            f"a mapping of data should have the keys train, validation or test, not {list(data)!r:.80}. "
            "For images with labels, give torch.utils.data.TensorDataset(images, labels)."
        )
    for piece in splits.values():
        if is_instance(piece, "datasets", "IterableDataset"):
            raise InputError("a streamed data set cannot be sampled fairly: give its hf:owner/name instead.")
        if isinstance(piece, torch.utils.data.DataLoader):
            raise InputError("a DataLoader gives batches, not images: give its .dataset instead.")
        if isinstance(piece, tuple):
            raise InputError(
                "a tuple is not a data set: give torch.utils.data.TensorDataset(images, labels), or a "
                "mapping with the keys train, validation or test."
            )
        is_indexed = isinstance(piece, Sized) and hasattr(piece, "__getitem__")
        is_data = is_array(piece) or is_indexed or isinstance(piece, torch.utils.data.IterableDataset)
        if not is_data or isinstance(piece, str | bytes | Mapping):
            raise InputError(
                "data should be a name, a path, an array, a tensor, or a torch or Hugging Face Dataset with "
                f"a length, not {type(piece).__name__}."
            )
    return splits


def _name(data: Any) -> str:
    if is_array(data):
        return "array"
    published = data.info.dataset_name if is_instance(data, "datasets", "Dataset") else None
    return re.sub(r"[^\w-]", "_", published or type(data).__name__).lower()


def _chosen_rows(splits: Mapping[str, Any], limit: int | None) -> dict[str, list[int] | None]:
    """Return the rows that the limit would choose from files, or None for data that is saved whole."""
    counts = {
        split: len(data)
        for split, data in sorted(splits.items())
        if not (is_array(data) or isinstance(data, torch.utils.data.IterableDataset))
    }
    check_unpacked("the data set", 0, total := sum(counts.values()))
    rows: dict[str, Any] = dict.fromkeys(splits) | {split: list(range(n)) for split, n in counts.items()}
    if limit is None or limit >= total or len(counts) < len(splits):
        return rows
    names = [name for split, count in counts.items() for name in row_names(split or "images", count)]
    chosen, start = np.sort(choose(given_splits(names), np.arange(total), limit)), 0
    for split, count in counts.items():
        rows[split] = (chosen[(start <= chosen) & (chosen < start + count)] - start).tolist()
        start += count
    console.print(f"Using {limit:,} of {total:,} images, spread over the set (data.limit).")
    return {split: taken for split, taken in rows.items() if taken}


def _save_split(data: Any, rows: list[int] | None, folder: Path, split: str, settings: DataSettings) -> None:
    if is_array(data):
        check_unpacked("the array", (array := as_array(data)).nbytes)
        np.save(folder / f"{split or 'images'}.npy", np.ascontiguousarray(array), allow_pickle=False)
        return
    where = f"the {split} split" if split else type(data).__name__
    items = read_items(data, rows)
    if (first := next(items, None)) is None:
        raise InputError(f"{where} is empty: give some images.")
    if not (candidates := [key for key, value in first.items() if is_image(value)]):
        raise InputError(
            f"the items of {where} hold no image: each should be a PIL image, an array or a tensor of two "
            "or more axes, or a tuple or dict that has one."
        )
    column = choose_column(where, candidates, settings.column)
    # A label's name becomes that of a file, which must not pass for the images or for a split.
    keys = [key for key in first if _FILE_NAME.fullmatch(key) and not split_named(key)]
    labels: Labels = {key: [] for key in keys if key not in (*candidates, "images")}
    count = len(rows or data) if isinstance(data, Sized) else None
    images = _images(chain([first], items), column, labels, where, count)
    if isinstance(first[column], bytes):
        _save_table(images, column, labels, declared_classes(data), folder / f"{split or 'images'}.parquet")
    else:
        _save_arrays(images, labels, declared_classes(data), folder, split)


def _images(
    items: Iterable[Item], column: str, labels: Labels, where: str, count: int | None
) -> Iterator[Any]:
    """Yield each item's image, and add its other values to `labels`."""
    size, kind = 0, None
    with progress_bar(f"Reading {where}", count or 0) as advance:
        for number, item in enumerate(items):
            image: Any = item.get(column)
            if not isinstance(image, kind := kind or type(image)):
                raise InputError(f"item {number:,} of {where} lacks an image like the first: remove it.")
            size += image.nbytes if isinstance(image, np.ndarray) else len(image)
            check_unpacked(where, size, number)
            if not count and (number >= _MOST_UNSIZED_ITEMS or size > _MOST_UNSIZED_BYTES):
                raise InputError(
                    f"{where} has no length, and has not ended after {number:,} items: give a part of it."
                )
            for key, values in labels.items():
                values.append(None if is_image(value := item.get(key)) else value)
            yield image
            advance(1)


def _save_table(
    images: Iterator[bytes], column: str, labels: Labels, classes: Mapping[str, Sequence[str]], to: Path
) -> None:
    """Write the hub's layout. The labels' types are known only at the end, so the images wait in a file."""
    with tempfile.TemporaryFile(dir=to.parent) as waiting:
        sizes = list(map(waiting.write, images))
        waiting.seek(0)
        columns = {key: pa.array(_of_one_type(values)) for key, values in labels.items()}
        features = {
            key: {"names": list(classes[key]), "_type": "ClassLabel"} for key in labels if key in classes
        }
        schema = pa.schema(
            {column: pa.large_binary()} | {key: values.type for key, values in columns.items()},
            {"huggingface": json.dumps({"info": {"features": features}})},
        )
        with pq.ParquetWriter(to, schema, compression="none", write_statistics=False) as writer:
            for start in range(0, len(sizes), _ROWS_A_GROUP):
                group = slice(start, start + _ROWS_A_GROUP)
                cells = {key: values[group] for key, values in columns.items()}
                writer.write_table(pa.table({column: list(map(waiting.read, sizes[group]))} | cells, schema))


def _save_arrays(
    images: Iterator[np.ndarray],
    labels: Labels,
    classes: Mapping[str, Sequence[str]],
    folder: Path,
    split: str,
) -> None:
    """Write one stack or, if the arrays differ in shape or type, one file each."""
    with tempfile.TemporaryFile(dir=folder) as waiting:
        kinds = []
        for image in images:
            kinds.append((image.shape, image.dtype))
            waiting.write(image.tobytes())
        waiting.seek(0)
        named = {key: _by_name(_of_one_type(values), classes.get(key, ())) for key, values in labels.items()}
        if len(set(kinds)) == 1:
            shape, dtype = kinds[0]
            with (folder / f"{split or 'images'}.npy").open("wb") as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (len(kinds), *shape)}
                np.lib.format.write_array_header_1_0(file, header)
                shutil.copyfileobj(waiting, file)
            for key, values in named.items():
                np.save(folder / f"{key}{split and '_'}{split}.npy", _with_blanks(values), allow_pickle=False)
            return
        (folder := folder / split).mkdir(exist_ok=True)
        names = [f"{number:08}.npy" for number in range(len(kinds))]
        for name, (shape, dtype) in zip(names, kinds, strict=True):
            waiting.readinto((image := np.empty(shape, dtype)).reshape(-1).view(np.uint8).data)
            np.save(folder / name, image, allow_pickle=False)
    rows = (
        {key: values[at] for key, values in named.items()} | {"file_name": n} for at, n in enumerate(names)
    )
    (folder / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _of_one_type(values: list[Any]) -> list[Any]:
    """Return values that one column can hold, as text if they are of several types or too large."""
    kinds = {type(value) for value in values if value is not None}
    fits = kinds in ({bool}, {str}) or (
        kinds <= {int, float} and not any(abs(v or 0) >= 2**53 for v in values)
    )
    return values if fits else [None if value is None else str(value) for value in values]


def _by_name(values: list[Any], names: Sequence[str]) -> list[Any]:
    """Replace class numbers by their names, for which an array file has no other place."""
    is_index = all(type(value) is int and 0 <= value < len(names) for value in values)
    return [names[value] for value in values] if is_index and len(set(names)) == len(names) else values


def _with_blanks(values: list[Any]) -> np.ndarray:
    """Return labels as an array, in which the empty string is a missing one."""
    return np.array(values if None not in values else ["" if v is None else str(v) for v in values])


def _hash_of(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]
