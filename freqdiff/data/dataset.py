"""Prepared images: a data set in three splits, or everything at a path as one array."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from freqdiff.data import cache
from freqdiff.data.building import build
from freqdiff.data.contents import open_contents
from freqdiff.data.settings import DataSettings
from freqdiff.data.shaping import DIGIT_SIZE, Shaping
from freqdiff.data.sources import Source, find_source
from freqdiff.data.staging import stage
from freqdiff.data.units import Units
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import cache_dir, digest
from freqdiff.progress import console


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


def prepare(source: Source) -> Dataset:
    """Map the prepared images from the cache, after downloading and preparing them if they are not there."""
    files, file_notes = source.files()
    shaping, folder = _shaping(source), cache_dir() / "images"
    key = digest(cache.VERSION, source.name, source.settings.model_dump(), astuple(shaping), files)
    if not (found := cache.load(folder, key)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The lock only saves a second process the work. Every write is atomic without it.
            with FileLock(folder / f".{key}.lock"):
                if not cache.load(folder, key):
                    cache.store_record(folder, key, build(source, files, shaping, folder))
        except OSError as error:
            raise FreqdiffError(
                f"cannot write to {folder} ({error.strerror}): set FREQDIFF_CACHE to a folder with room."
            ) from None
        if not (found := cache.load(folder, key)):
            raise FreqdiffError(f"{folder} was emptied while {source.name} was being prepared: run again.")
    record, pixels = found
    train, validation, test = np.split(pixels, np.cumsum(record.counts)[:-1])
    return Dataset(
        source.name, record.fingerprint, train, validation, test, (*file_notes, *record.notes), shaping
    )


def load_images(
    path: str | Path,
    size: int | tuple[int, int] | str | None = None,
    *,
    channels: int | None = None,
    like: Dataset | None = None,
) -> np.ndarray:
    """All the images at `path` as uint8 (N, C, H, W), in sorted name order.

    `like` treats them as that data set's images were treated: the same size, channels, patches and border.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"load_images: channels should be 1 or 3, not {channels!r}.")
    settings = DataSettings.checked({"size": size}, "load_images")
    source = find_source(str(path.absolute() if isinstance(path, Path) else path), settings)
    shaping = _shaping(source)
    if like:
        shaping = replace(like.shaping, size=settings.size or like.train.shape[2:])
        channels = channels or like.train.shape[1]
    with (
        open_contents(source.name, source.files()[0], None) as contents,
        stage(source.name, contents, np.arange(len(contents.names)), shaping) as staged,
    ):
        staged.channels = channels or staged.channels
        names = [contents.names[position] for position in staged.positions]
        images = np.empty((len(names), staged.channels, *staged.size), np.uint8)
        for image, row in zip(images, sorted(range(len(names)), key=names.__getitem__), strict=True):
            image[...] = staged.pixels(row)
    for note in contents.notes + staged.notes:
        console.print(note)
    return images


def _shaping(source: Source) -> Shaping:
    settings, named = source.settings, source.named
    size = settings.size or ((named.side, named.side) if named else None)
    pad_digits = named is not None and named.pad_digits and size != DIGIT_SIZE
    return Shaping(size, settings.patches if settings.crop else 0, pad_digits)
