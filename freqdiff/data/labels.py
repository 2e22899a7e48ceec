"""Finding each image's class, in a label column, in a file that lists the images, or from its folder."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from freqdiff.data.readers.base import LabelColumn, kind_of, reading
from freqdiff.data.readers.contents import Contents
from freqdiff.data.readers.manifests import listed_columns
from freqdiff.data.sources.resolve import Source
from freqdiff.data.splits import TRAIN, split_named, without_split
from freqdiff.errors import InputError
from freqdiff.terminal import counted, some_of

# `arr_1` is what `np.savez(file, images, labels)` calls the labels.
USUAL_COLUMNS = "label", "labels", "class", "category", "target", "targets", "y", "arr_1"

_REMEDY = "Put each class in a folder of its own, add a label column, or unset data.labels."

Label = int | str | None


class Labels(NamedTuple):
    classes: tuple[str, ...]
    indices: np.ndarray
    """For each image of the contents, its index in `classes`."""

    origin: str


class _Found(NamedTuple):
    values: list[Label]
    origin: str
    names: tuple[str, ...] = ()


def read_labels(source: Source, contents: Contents, given: Sequence[str]) -> Labels:
    """Label every image, whatever `data.limit` is, so that the limit does not renumber the classes."""
    values, origin, names = _find(source, contents, given)
    # A negative number marks a missing label, unless the two classes are −1 and 1.
    if names or set(values) != {-1, 1}:
        values = [None if isinstance(value, int) and value < 0 else value for value in values]
    if missing := [name for name, value in zip(contents.names, values, strict=True) if value is None]:
        if len(missing) == len(values):
            raise InputError(f"found no labels in {source.name}: no image has one in {origin}. {_REMEDY}")
        raise InputError(
            f"{len(missing):,} of the {len(values):,} images of {source.name} have no class in {origin}: "
            f"{some_of(missing)}. Label or remove them, or unset data.labels."
        )
    distinct: set[Any] = set(values)
    if len(distinct) == len(values) > 1:
        raise InputError(f"every image of {source.name} has a class of its own in {origin}. {_REMEDY}")
    if not names or any(isinstance(value, str) for value in distinct):
        in_order = sorted(distinct, key=_natural)
        classes = tuple(dict.fromkeys(map(str, in_order)))
        index = {name: number for number, name in enumerate(classes)}
        return Labels(classes, np.array([index[str(value)] for value in values], np.int64), origin)
    if max(distinct) >= len(names):
        raise InputError(
            f"{source.name} has the label {max(distinct)} in {origin}, but names only {len(names):,} "
            "classes, which are counted from 0: correct the labels."
        )
    return Labels(_told_apart(names), np.array(values, np.int64), origin)


def check_classes(source: Source, labels: Labels, training_positions: np.ndarray) -> list[str]:
    """Refuse training images that are all of one class. Return notes on the classes."""
    counts = np.bincount(labels.indices[training_positions], minlength=len(labels.classes))
    if np.count_nonzero(counts) < 2:
        raise InputError(
            f"the training images of {source.name} are all of one class in {labels.origin}, "
            f"{labels.classes[counts.argmax()]!r}: add images of another, or unset data.labels."
        )
    notes = [f"Read {len(labels.classes):,} classes from {labels.origin}: {some_of(labels.classes)}."]
    if absent := [name for name, count in zip(labels.classes, counts, strict=True) if not count]:
        notes.append(
            f"These classes have no training image, so a model cannot learn them: {some_of(absent)}."
        )
    return notes


def _find(source: Source, contents: Contents, given: Sequence[str]) -> _Found:
    files = contents.file_of_each()
    holders = set(files)
    sidecars = [
        e for e in contents.entries if e.kind in ("labels", "array", "tensors") and e.name not in holders
    ]
    offered = [reader.label_columns(sidecars) for reader in contents.readers]
    chosen = [_choose(source, columns) for columns in offered]
    if any(chosen):
        return _in_columns(source, chosen, [len(reader.names) for reader in contents.readers])
    listed = listed_columns(sidecars, files)
    if column := _choose(source, listed):
        return _in_columns(source, [column], [len(files)])
    others = list(dict.fromkeys(column.name for columns in (*offered, listed) for column in columns))
    choice = f"Set data.label_column to one of {', '.join(others)}."
    if wanted := source.settings.label_column:
        remedy = choice if others else "It has no label columns: unset data.label_column to use its folders."
        raise InputError(f"{source.name} has no label column {wanted!r}. {remedy}")
    found = _in_folders(files, has_splits=any(split != TRAIN for split in given))
    if not any(found.values):
        raise InputError(
            f"found no labels in {source.name}: it has no class folders, and no column or array beside its "
            f"images is named like labels. {choice if others else _REMEDY}"
        )
    return found


def _choose(source: Source, columns: Sequence[LabelColumn]) -> LabelColumn | None:
    """Return the column that is asked for, or else the only one that is named or declared as labels."""
    wanted, default = source.settings.label_column, source.named and source.named.label_column
    likely = [column for column in columns if column.name == (wanted or default)]
    if not likely and not wanted:
        likely = [column for column in columns if column.name.lower() in USUAL_COLUMNS]
        likely = likely or [column for column in columns if column.names]
    if len(likely) > 1:
        raise InputError(
            f"{source.name} has several label columns: "
            f"set data.label_column to one of {', '.join(column.name for column in likely)}."
        )
    return likely[0] if likely else None


def _in_columns(source: Source, columns: Sequence[LabelColumn | None], counts: Sequence[int]) -> _Found:
    first, *others = present = list(filter(None, columns))
    if shared := [
        origin for origin, uses in Counter(column.origin for column in present).items() if uses > 1
    ]:
        raise InputError(
            f"{shared[0]} could label several stacks of images: save each stack with its labels as one .npz."
        )
    if other := next((column for column in others if column.names != first.names), None):
        raise InputError(f"{first.origin} and {other.origin} name different classes: give one data set.")
    values: list[Label] = []
    for column, count in zip(columns, counts, strict=True):
        values += _values(column, count) if column else [None] * count
    published = source.named.classes if source.named and first.name.lower() in USUAL_COLUMNS else ()
    return _Found(values, f"the column {first.name!r}", first.names or published)


def _values(column: LabelColumn, count: int) -> list[Label]:
    with reading(column.origin):
        cells = column.read()
    if len(cells) != count:
        raise InputError(
            f"{column.origin} holds {counted(len(cells), 'label')} for {counted(count, 'image')}."
        )
    return [_as_label(cell, column) for cell in cells]


def _as_label(cell: Any, column: LabelColumn) -> Label:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, str | bytes):
        return _as_typed(cell if isinstance(cell, str) else cell.decode(errors="replace")) or None
    if cell is None or isinstance(cell, int):
        return cell
    # pandas stores a column of whole numbers as floats once one of them is missing.
    if isinstance(cell, float) and (cell.is_integer() or math.isnan(cell)):
        return None if math.isnan(cell) else int(cell)
    raise InputError(
        f"{column.name!r} in {column.origin} holds {cell!r:.40}, which is not a class: "
        "give each image one whole number or name."
    )


def _in_folders(files: Sequence[str], has_splits: bool) -> _Found:
    """Take the outermost level of folders that tells images apart, other than by their split."""
    folders = [file.rpartition("/")[0] for file in files]
    sizes = Counter(folders)
    rest = {key: [part for part in key.split("/") if part and kind_of(part) != "archive"] for key in sizes}
    split_seen = False
    while outermost := {folder: parts[0] for folder, parts in rest.items() if parts}:
        in_splits = [folder for folder, name in outermost.items() if split_named(name)]
        # A class can be called `train`, so only one level is the split, and it must hold most images.
        is_split = not split_seen and 2 * sum(map(sizes.__getitem__, in_splits)) > len(files)
        is_shared = len(set(map(without_split, outermost.values()))) == 1
        if not is_shared and not (is_split and any(rest[folder][1:] for folder in in_splits)):
            if is_split and has_splits:  # The names are like `train_cats`.
                outermost = {folder: without_split(name) for folder, name in outermost.items()}
            break
        split_seen = split_seen or (is_split and len(set(outermost.values())) > 1)
        rest = {folder: parts[1:] for folder, parts in rest.items()}
    nested = any(parts[1:] for parts in rest.values())
    names = {folder: _as_typed(name) or None for folder, name in outermost.items()}
    return _Found(list(map(names.get, folders)), "the outer folders" if nested else "the folders")


def _as_typed(name: str) -> str:
    """Compose accents, which macOS stores apart from their letters, so that a typed name matches."""
    return unicodedata.normalize("NFC", name).strip()


def _natural(label: int | str) -> tuple[list[int | str], str]:
    """Order numbers by their value, also inside names, so that `2` comes before `10`."""
    if isinstance(label, int):
        return ["", label, ""], ""
    parts = re.split(r"([0-9]+)", label.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], label


def _told_apart(names: Sequence[str]) -> tuple[str, ...]:
    """Number the classes that share a name, as ImageNet's two `crane`s do."""
    uses = Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names))
