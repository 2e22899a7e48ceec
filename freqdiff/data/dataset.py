"""Prepared images: a data set in three splits, or everything at a path as one array."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock

from freqdiff.data import cache
from freqdiff.data.building import build
from freqdiff.data.contents import open_contents
from freqdiff.data.layout import Hints
from freqdiff.data.limits import NotPictures
from freqdiff.data.settings import DataKind, DataSettings
from freqdiff.data.shaping import DIGIT_SIZE, Shaping
from freqdiff.data.sources import Source, find_source
from freqdiff.data.staged import StagedValues
from freqdiff.data.staging import stage
from freqdiff.data.units import Units
from freqdiff.data.wording import counted
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import cache_dir, digest
from freqdiff.progress import console

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three disjoint, read-only (N, C, H, W) arrays, shuffled so that any prefix is a fair sample."""

    name: str
    fingerprint: str
    """A hash of the pixels and the split, wherever and however the images were stored."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    notes: tuple[str, ...] = ()
    shaping: Shaping = Shaping(None)  # noqa: RUF009 (it is immutable)
    units: Units | None = None
    """None for pictures, which are uint8. Otherwise the arrays are float32, normalised by these."""

    axes: str | None = None
    """Its `data.axes`, for reading further files like it."""


def prepare(source: Source) -> Dataset:
    """Map the prepared images from the cache, after downloading and preparing them if they are not there."""
    files, file_notes = source.files()
    settings, shaping, folder = source.settings, _shaping(source), cache_dir() / "images"
    key = digest(cache.VERSION, source.name, settings.model_dump(), astuple(shaping), files)
    if not (found := cache.load(folder, key)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The lock only saves a second process the work. Every write is atomic without it.
            with FileLock(folder / f".{key}.lock"):
                if not cache.load(folder, key):
                    hints = Hints(settings.kind, settings.axes, settings.column)
                    record = _as_pictures_or_values(partial(build, source, files, shaping, folder), hints)
                    cache.store_record(folder, key, record)
        except OSError as error:
            raise FreqdiffError(
                f"cannot write to {folder} ({error.strerror}): set FREQDIFF_CACHE to a folder with room."
            ) from None
        if not (found := cache.load(folder, key)):
            raise FreqdiffError(f"{folder} was emptied while {source.name} was being prepared: run again.")
    record, pixels = found
    train, validation, test = np.split(pixels, np.cumsum(record.counts)[:-1])
    notes, units = (*file_notes, *record.notes), Units.from_json(record.units) if record.units else None
    return Dataset(
        source.name, record.fingerprint, train, validation, test, notes, shaping, units, settings.axes
    )


def load_images(
    path: str | Path,
    size: int | tuple[int, int] | str | None = None,
    *,
    channels: int | None = None,
    kind: DataKind = "auto",
    axes: str | None = None,
    like: Dataset | None = None,
) -> np.ndarray:
    """All the images at `path` as (N, C, H, W), in sorted name order.

    Pictures are uint8, and values are floats in their original units. `like` gives that data set's own form
    instead: the same kind, size, channels, patches and border, and values normalised by its units.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"load_images: channels should be 1 or 3, not {channels!r}.")
    settings = DataSettings.checked({"size": size, "kind": kind, "axes": axes}, "load_images")
    source = find_source(str(path.absolute() if isinstance(path, Path) else path), settings)
    shaping, hints = _shaping(source), Hints(settings.kind, settings.axes)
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


def _as_pictures_or_values(read: Callable[[Hints], Result], hints: Hints) -> Result:
    """`auto` reads pictures until it meets something that is none, mostly at once, and then starts again."""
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
