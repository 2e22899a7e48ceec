"""Preparing a data set as three splits that are cached and memory-mapped, and loading images unsplit."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from freqdiff.data.labels import check_classes, read_labels
from freqdiff.data.preprocess.resize import DIGIT_SIZE, Shaping
from freqdiff.data.preprocess.staging import Staged, StagedPictures, StagedValues, stage
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import File, NotPictures
from freqdiff.data.readers.contents import Contents, open_contents
from freqdiff.data.settings import DataKind, DataSettings
from freqdiff.data.sources.resolve import Source, find_source
from freqdiff.data.splits import (
    FEWEST_IN_A_SPLIT,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Row,
    choose,
    count_distinct,
    given_splits,
    split_rows,
)
from freqdiff.data.units import Units
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, cache_dir, digest, read_stamped, stamp, write_json
from freqdiff.terminal import console, counted, some_of

# This is part of every cache key. Raise it when the same files and settings give another `Dataset`.
CACHE_FORMAT_VERSION = 3


_ENOUGH_TO_MEASURE = 1000


class CacheRecord(NamedTuple):
    fingerprint: str
    """The hash of the pixels and the split. It names the array, which any labellings of it share."""

    counts: list[int]
    """The sizes of the splits, which lie one after another in the array."""

    notes: list[str]
    units: dict[str, Any] | None = None
    classes: Sequence[str] = ()
    labels: Sequence[int] = ()
    background: int | None = None


def store_record(folder: Path, key: str, record: CacheRecord) -> None:
    write_json(folder / f"{key}.json", stamp("images", CACHE_FORMAT_VERSION, record._asdict()))


def store_pixels(
    folder: Path, fingerprint: str, shape: tuple[int, ...], images: Iterable[np.ndarray], dtype: type
) -> None:
    if _mapped(folder, fingerprint) is not None:
        return  # Replacing the file would put a second copy in memory beside the one that running trials map.
    with atomically(folder / f"{fingerprint}.npy") as scratch, scratch.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(image.data for image in images)


def load_cached(folder: Path, key: str) -> tuple[CacheRecord, np.ndarray] | None:
    """Return a cached record and its pixels, or None if either is missing or damaged."""
    try:
        record = CacheRecord(**read_stamped(folder / f"{key}.json", "images", CACHE_FORMAT_VERSION))
    except (ValueError, TypeError):
        return None
    pixels = _mapped(folder, record.fingerprint)
    return None if pixels is None else (record, pixels)


def _mapped(folder: Path, fingerprint: str) -> np.ndarray | None:
    try:
        # View the memmap as a plain array, which Ray shares between workers instead of copying.
        return np.asarray(np.load(folder / f"{fingerprint}.npy", mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        return None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three disjoint, read-only (N, C, H, W) arrays, shuffled so that any prefix is a fair sample."""

    name: str
    fingerprint: str
    """A hash of the pixels, the split and any labels. It does not depend on where or how they were stored."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    notes: tuple[str, ...] = ()
    shaping: Shaping = Shaping(None)  # noqa: RUF009 (it is immutable)
    units: Units | None = None
    """None for pictures, which are uint8. Otherwise the arrays are float32, normalised by these units."""

    axes: str | None = None
    """The `data.axes` setting that the set was read with, kept for reading more files of the same layout."""

    classes: tuple[str, ...] = ()
    """The names of the classes, which labels index. It is empty unless `data.labels` is set."""

    labels: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each split, its images' classes as int64. It is empty unless `data.labels` is set."""


def prepare(source: Source) -> Dataset:
    """Map the prepared images from the cache, after downloading and preparing them if they are not there."""
    files, file_notes = source.files()
    settings, shaping, folder = source.settings, _shaping(source), cache_dir() / "images"
    key = digest(CACHE_FORMAT_VERSION, source.name, settings.model_dump(), astuple(shaping), files)
    if not (found := load_cached(folder, key)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The lock only stops a second process from repeating the work. Writes are atomic without it.
            with FileLock(folder / f".{key}.lock"):
                if not load_cached(folder, key):
                    hints = Hints.of(settings)
                    record = _as_pictures_or_values(partial(build, source, files, shaping, folder), hints)
                    store_record(folder, key, record)
        except OSError as error:
            raise FreqdiffError(
                f"cannot write to {folder} ({error.strerror}): set FREQDIFF_CACHE to a folder with room."
            ) from None
        if not (found := load_cached(folder, key)):
            raise FreqdiffError(f"{folder} was emptied while {source.name} was being prepared: run again.")
    record, pixels = found
    train, validation, test = np.split(pixels, np.cumsum(record.counts)[:-1])
    notes, units = (*file_notes, *record.notes), Units.from_json(record.units) if record.units else None
    shaping = replace(shaping, background=record.background)
    dataset = Dataset(
        source.name, record.fingerprint, train, validation, test, notes, shaping, units, settings.axes
    )
    return _labelled(dataset, record) if settings.labels else dataset


def _labelled(dataset: Dataset, record: CacheRecord) -> Dataset:
    labels = np.array(record.labels, np.int64)
    labels.flags.writeable = False
    return replace(
        dataset,
        fingerprint=digest(record.fingerprint, record.classes, record.labels),
        classes=tuple(record.classes),
        labels=dict(zip(SPLITS, np.split(labels, np.cumsum(record.counts)[:-1]), strict=True)),
    )


def load_images(
    path: str | Path,
    size: int | tuple[int, int] | str | None = None,
    *,
    channels: int | None = None,
    kind: DataKind = "auto",
    axes: str | None = None,
    shape: Sequence[int] | str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    column: str | None = None,
    like: Dataset | None = None,
) -> np.ndarray:
    """Return all the images at `path` as (N, C, H, W), in sorted name order.

    Pictures are uint8, and values are floats in their original units. With `like`, the images match that
    data set instead: they have its kind, size, channels, patches and border, and its units normalise them.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"load_images: channels should be 1 or 3, not {channels!r}.")
    given = {"size": size, "kind": kind, "axes": axes, "shape": shape, "include": include, "exclude": exclude}
    settings = DataSettings.checked(given | {"column": column}, "load_images")
    source = find_source(str(path.absolute() if isinstance(path, Path) else path), settings)
    shaping, hints = _shaping(source), Hints.of(settings)
    if like:
        shaping = replace(like.shaping, size=settings.size or like.train.shape[2:])
        channels = channels or like.train.shape[1]
        hints = replace(hints, kind="values" if like.units else "pictures")
        hints = hints if axes else replace(hints, axes=like.axes, channels=channels)
    units = like.units if like else None
    return _as_pictures_or_values(partial(_load, source, shaping, channels, units), hints)


def _load(
    source: Source, shaping: Shaping, channels: int | None, units: Units | None, hints: Hints
) -> np.ndarray:
    with (
        open_contents(source.name, source.files()[0], hints) as contents,
        stage(source.name, contents, np.arange(len(contents.names)), shaping) as staged,
    ):
        if isinstance(staged, StagedValues) and channels not in (None, staged.channels):
            raise InputError(
                f"{source.name} has {counted(staged.channels, 'channel')}, not {channels}, and values are "
                "never converted: give images with the same channels."
            )
        staged.channels = channels or staged.channels
        names = [contents.names[position] for position in staged.positions]
        images = np.empty((len(names), staged.channels, *staged.size), np.float32 if units else staged.dtype)
        for image, row in zip(images, sorted(range(len(names)), key=names.__getitem__), strict=True):
            image[...] = units.normalise(staged.pixels(row)) if units else staged.pixels(row)
    for note in contents.notes + staged.notes:
        console.print(note)
    return images


def _as_pictures_or_values[Result](read: Callable[[Hints], Result], hints: Hints) -> Result:
    """Call `read`. Under `auto`, start again as values if the data turns out not to be pictures."""
    try:
        return read(hints)
    except NotPictures:
        if hints.kind != "auto":
            raise
    return read(replace(hints, kind="values"))


def _shaping(source: Source) -> Shaping:
    settings, named = source.settings, source.named
    size = settings.size or ((named.side, named.side) if named else None)
    pad_digits = named is not None and named.pad_digits and size != DIGIT_SIZE
    return Shaping(size, settings.patches if settings.crop else 0, pad_digits)


def build(source: Source, files: Sequence[File], shaping: Shaping, folder: Path, hints: Hints) -> CacheRecord:
    settings = source.settings
    with open_contents(source.name, files, hints) as contents:
        given = given_splits(contents.names)
        labels = read_labels(source, contents, given) if settings.labels else None
        chosen = choose(given, contents.in_name_order(), settings.limit)
        if shaping.patches and settings.limit:
            shaping = replace(shaping, patches=min(shaping.patches, settings.limit // len(chosen)))
        with stage(source.name, contents, chosen, shaping, folder) as staged:
            if isinstance(staged, StagedValues) and settings.kind == "auto":
                staged.check_no_fill_value()
            rows = _rows(source, staged, contents, given)
            members = split_rows(rows)
            _check_enough(source, rows, members, staged.channels)
            order = [number for split in SPLITS for number in members[split]]
            counts = [len(members[split]) for split in SPLITS]
            positions = np.array(staged.positions)[order]
            class_notes = check_classes(source, labels, positions[: counts[0]]) if labels else []
            shape = (len(order), staged.channels, *staged.size)
            digests = b"".join(rows[number].digest for number in order)
            identity, units = f"{shape}{counts}", None
            if isinstance(staged, StagedValues):
                units = Units.measure(lambda: map(staged.pixels, members[TRAIN]), staged.stored_as.name)
                identity += f"{units.mean}{units.scale}"
                images = _normalised(staged, order, units, contents.names)
            else:
                images = staged.in_blocks(order)
            fingerprint = hashlib.sha256(identity.encode() + digests).hexdigest()
            store_pixels(folder, fingerprint, shape, images, np.float32 if units else np.uint8)
    notes = [
        *contents.notes,
        *_source_notes(source, len(contents.names), len(chosen), given),
        *staged.notes,
        *(_value_notes(units) if units else ()),
        *class_notes,
        *_split_notes(rows, members),
    ]
    record = CacheRecord(
        fingerprint, counts, notes, units.as_json() if units else None, background=staged.background
    )
    if labels:
        return record._replace(classes=labels.classes, labels=labels.indices[positions].tolist())
    return record


def _normalised(
    staged: StagedValues, order: Sequence[int], units: Units, names: Sequence[str]
) -> Iterator[np.ndarray]:
    for numbers in staged.in_runs(order):
        with np.errstate(over="ignore", invalid="ignore"):
            signal = units.normalise([staged.pixels(number) for number in numbers])
        if not (is_finite := np.isfinite(signal).all(axis=(1, 2, 3))).all():
            number = numbers[int(is_finite.argmin())]
            raise InputError(
                f"{names[staged.positions[number]]} holds values too far from the rest for float32: "
                "replace any that stand for missing data, or remove the image."
            )
        yield signal


def _rows(source: Source, staged: Staged, contents: Contents, given: Sequence[str]) -> list[Row]:
    positions, digests = staged.positions, staged.digests()
    if isinstance(staged, StagedPictures) and all(
        staged.pixels(row).max() <= 1 for row in range(len(digests))
    ):
        raise InputError(
            f"every image of {source.name} is black: if its values are 0 and 1, multiply them by 255, "
            "or set data.kind=values."
        )
    groups: Sequence[Hashable] = digests
    if source.settings.group_by == "folder":
        groups = [posixpath.dirname(contents.names[position]) for position in positions]
    elif source.settings.crop:
        by_image: dict[int, bytes] = defaultdict(bytes)
        for position, patch in zip(positions, digests, strict=True):
            by_image[position] += patch
        groups = [by_image[position] for position in positions]
    return list(map(Row, digests, [given[position] for position in positions], groups))


def _check_enough(
    source: Source, rows: Sequence[Row], members: Mapping[str, list[int]], channels: int
) -> None:
    distinct = count_distinct(rows, members)
    smallest = min(distinct, key=distinct.__getitem__)
    if distinct[smallest] >= FEWEST_IN_A_SPLIT:
        return
    settings, groups = source.settings, len({row.group for row in rows})
    found, remedy = (
        counted(sum(distinct.values()), "distinct image"),
        f"give at least {5 * FEWEST_IN_A_SPLIT}",
    )
    if settings.group_by:
        found, remedy = f"{found} in {counted(groups, 'folder')}", "use more folders, or unset data.group_by"
    elif settings.limit and settings.limit < 5 * FEWEST_IN_A_SPLIT:
        remedy = f"raise data.limit to at least {5 * FEWEST_IN_A_SPLIT}"
    elif smallest != TRAIN and any(row.given == smallest for row in rows):
        remedy = f"add to the {smallest} split that it came with, or remove that split"
    elif settings.crop:
        found, remedy = f"the patches of {counted(groups, 'image')}", "add images"
    # ImageJ and OME label the planes of a plain stack as channels, so these channels may be images.
    if channels >= FEWEST_IN_A_SPLIT and not settings.axes:
        remedy += f", or set data.axes=NHW if its {channels:,} channels are images"
    raise InputError(
        f"too few images in {source.name}: {found} leave {distinct[smallest]} for the {smallest} split, "
        f"which needs {FEWEST_IN_A_SPLIT}: {remedy}."
    )


def _source_notes(source: Source, available: int, used: int, given: Sequence[str]) -> list[str]:
    notes = []
    if source.named and isinstance(source.origin, Path) and available != source.named.images:
        notes.append(
            f"The copy at {source.origin} holds {available:,} images; "
            f"the published {source.name} has {source.named.images:,}."
        )
    if used < available:
        notes.append(f"Using {used:,} of {available:,} images, spread over the set (data.limit).")
    if kept := [split for split in (VALIDATION, TEST) if split in given]:
        notes.append(f"The {' and '.join(kept)} images are those that the set itself holds out.")
    return notes


def _value_notes(units: Units) -> list[str]:
    notes = [
        f"Read as values, not pictures: {counted(len(units.mean), 'channel')} of {units.dtype}, "
        "normalised by the training images. Samples come back in the original units."
    ]
    if constant := [str(channel) for channel, scale in enumerate(units.scale) if scale == 0]:
        notes.append(
            f"Channels that are constant in the training images, counted from 0: {some_of(constant)}."
        )
    return notes


def _split_notes(rows: Sequence[Row], members: Mapping[str, list[int]]) -> list[str]:
    notes = []
    if copies := len(rows) - len({row.digest for row in rows}):
        dropped = len(rows) - sum(map(len, members.values()))
        outcome = f"dropped {dropped:,} so that none is" if dropped else "none is"
        notes.append(f"Found {counted(copies, 'exact duplicate')}; {outcome} on both sides of a split.")
    distinct = count_distinct(rows, members)
    if min(distinct[VALIDATION], distinct[TEST]) < _ENOUGH_TO_MEASURE:
        notes.append(
            f"With so few images ({distinct[TRAIN]:,} to train on, {distinct[VALIDATION]:,} to validate and "
            f"{distinct[TEST]:,} to test), FID is noisy and inflated, and a model may memorise its images: "
            "only large differences between operators can show."
        )
    return notes
