"""A source's images, decoded, split and written as one array."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from freqdiff.data.cache import Record, store_pixels
from freqdiff.data.contents import Contents, open_contents
from freqdiff.data.entries import File
from freqdiff.data.layout import Hints
from freqdiff.data.shaping import Shaping
from freqdiff.data.sources import Source
from freqdiff.data.splits import SPLITS, TEST, TRAIN, VALIDATION, Row, choose, given_splits, split_rows
from freqdiff.data.staged import Staged, StagedPictures, StagedValues
from freqdiff.data.staging import stage
from freqdiff.data.units import Units
from freqdiff.data.wording import counted, some_of
from freqdiff.errors import InputError

FEWEST_IN_A_SPLIT = 10

_ENOUGH_TO_MEASURE = 1000


def build(source: Source, files: Sequence[File], shaping: Shaping, folder: Path, hints: Hints) -> Record:
    settings = source.settings
    with open_contents(source.name, files, hints) as contents:
        given = given_splits(contents.names)
        chosen = choose(given, contents.in_name_order(), settings.limit)
        if shaping.patches and settings.limit:
            shaping = replace(shaping, patches=min(shaping.patches, settings.limit // len(chosen)))
        with stage(source.name, contents, chosen, shaping, folder) as staged:
            rows = _rows(source, staged, contents, given)
            members = split_rows(rows)
            _check_enough(source, rows, members, staged.channels)
            order = [number for split in SPLITS for number in members[split]]
            counts = [len(members[split]) for split in SPLITS]
            shape = (len(order), staged.channels, *staged.size)
            digests = b"".join(rows[number].digest for number in order)
            identity, units = f"{shape}{counts}", None
            images: Iterator[np.ndarray] = map(staged.pixels, order)
            if isinstance(staged, StagedValues):
                units = Units.measure(lambda: map(staged.pixels, members[TRAIN]), staged.stored_as.name)
                identity += f"{units.mean}{units.scale}"
                images = _normalised(staged, order, units, contents.names)
            fingerprint = hashlib.sha256(identity.encode() + digests).hexdigest()
            store_pixels(folder, fingerprint, shape, images, np.float32 if units else np.uint8)
    notes = [
        *contents.notes,
        *_source_notes(source, len(contents.names), len(chosen), given),
        *staged.notes,
        *(_value_notes(units) if units else ()),
        *_split_notes(rows, members),
    ]
    return Record(fingerprint, counts, notes, units.as_json() if units else None)


def _normalised(
    staged: StagedValues, order: Sequence[int], units: Units, names: Sequence[str]
) -> Iterator[np.ndarray]:
    for number in order:
        with np.errstate(over="ignore", invalid="ignore"):
            signal = units.normalise(staged.pixels(number))
        if not np.isfinite(signal).all():
            raise InputError(
                f"{names[staged.positions[number]]} holds values too far from the rest for float32: "
                "replace any that stand for missing data, or remove the image."
            )
        yield signal


def _rows(source: Source, staged: Staged, contents: Contents, given: Sequence[str]) -> list[Row]:
    positions, digests = staged.positions, []
    all_black = isinstance(staged, StagedPictures)
    by_image: dict[int, bytes] = defaultdict(bytes)
    for number, position in enumerate(positions):
        pixels = staged.pixels(number)
        digests.append(hashlib.sha256(pixels.data).digest())
        by_image[position] += digests[-1]
        all_black = all_black and pixels.max() <= 1
    if all_black:
        raise InputError(
            f"every image of {source.name} is black: if its values are 0 and 1, multiply them by 255, "
            "or set data.kind=values."
        )
    by_folder = source.settings.group_by == "folder"
    return [
        Row(digest, given[at], posixpath.dirname(contents.names[at]) if by_folder else by_image[at])
        for at, digest in zip(positions, digests, strict=True)
    ]


def _check_enough(
    source: Source, rows: Sequence[Row], members: Mapping[str, list[int]], channels: int
) -> None:
    distinct = {split: len({rows[number].digest for number in members[split]}) for split in SPLITS}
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
    # ImageJ and OME call a plain stack's planes channels.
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
    distinct = {split: len({rows[number].digest for number in members[split]}) for split in SPLITS}
    if min(distinct[VALIDATION], distinct[TEST]) < _ENOUGH_TO_MEASURE:
        notes.append(
            f"With so few images ({distinct[TRAIN]:,} to train on, {distinct[VALIDATION]:,} to validate and "
            f"{distinct[TEST]:,} to test), FID is noisy and inflated, and a model may memorise its images: "
            "only large differences between operators can show."
        )
    return notes
