"""Noticing masks, label maps and the like among a set's images, from their names and a few of their pixels.

The signs are a telling word, a twin for each file, and few values. No one of them is enough, since a class
can be called `mask`, classes often number their files alike, and drawings are flat. A group must show two.
"""

import glob
import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from freqdiff.data.readers.base import File, Reader, Stored, pillow_limit_lifted
from freqdiff.data.splits import spread, without_split

_ROLE = re.compile(
    r"(mask|label|lbl|seg|segmentation|annotation|ann|gt|gtfine|(ground)?truth|trimap|matte|depth|target"
    r"|conditioning|thumb|thumbnail|preview)(map)?s?|normals"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_Y = re.compile(r"(^|/)[yY]($|[-_./*])")
_NUMBER = re.compile(r"[0-9]+")
_NOT_AN_ID = re.compile(rf"(?<![a-z])({_ROLE.pattern}|images?|img|input|rgb|x|y)(?![a-z])|[\W_]")

_NAMES_LOOKED_AT = 1000
_IMAGES_LOOKED_AT = 6
_COMMON = 0.1
_FEW_LEVELS = 32
_MANY_LEVELS = 64
_MOST_PIXELS = 30_000_000


class _Item(NamedTuple):
    """A file, with the rows of its reader that it holds."""

    name: str
    reader: Reader
    rows: range


def find_masks(files: Sequence[tuple[str, Reader, range]]) -> str | None:
    """Return a pattern for files that annotate the others. Each file comes with its reader and its rows."""
    items = [_Item(*file) for file in files]
    sample = [items[number] for number in spread(len(items), _NAMES_LOOKED_AT)]
    traits = [_traits(item.name) for item in sample]
    groups = defaultdict(list)
    for item, own in zip(sample, traits, strict=True):
        for trait in own:
            groups[trait].append(item)
    twins = defaultdict(list)
    for item in items if any(len(group) < len(sample) for group in groups.values()) else ():
        twins[_identity(item)].append(item)
    for trait, group in groups.items():
        roles, is_common = roles_in(trait), len(group) >= _COMMON * len(sample)
        if len(group) == len(sample) or not (roles or is_common):
            continue
        rest = [item for item, own in zip(sample, traits, strict=True) if trait not in own]
        # `with_mask` beside `without_mask` is two classes.
        is_named = bool(roles) and any(
            not roles <= roles_in(item.name) for item in rest[:: len(rest) // 20 + 1]
        )
        some = group[:: len(group) // 20 + 1]
        paired = [
            next((t for t in twins[_identity(item)] if trait not in _traits(t.name)), None) for item in some
        ]
        is_paired = is_common and 2 * sum(map(bool, paired)) > len(some)
        if is_named and is_paired:
            return trait
        pictures = list(filter(None, paired)) if is_paired else rest
        if (
            (is_named or is_paired)
            and _has_at_most(_FEW_LEVELS, group)
            and not _has_at_most(_MANY_LEVELS, pictures)
        ):
            return trait
    return None


def _traits(name: str) -> dict[str, None]:
    """Return, in order, patterns for what a file may share with others: a folder, a word or an ending."""
    *folders, base = name.split("/")
    stem, ending = posixpath.splitext(base)
    words = [
        f"*{stem[word.start() - 1].strip('0123456789[*?')}{word[0]}*" if word.start() else f"{word[0]}*"
        for word in _WORD.finditer(stem)
    ]
    return dict.fromkeys([*map(glob.escape, folders), *(word + ending for word in words), f"*{ending}"])


def roles_in(name: str) -> set[str]:
    """Return the words of a name that tell of something other than a sample."""
    roles = {word.removesuffix("s") for word in map(str.lower, _WORD.findall(name)) if _ROLE.fullmatch(word)}
    return roles | {"y"} if _Y.search(name) else roles


def _identity(item: _Item) -> Hashable:
    """Return what an image and its mask have in common, or the length that two such stacks have."""
    if len(item.rows) > 1:
        return len(item.rows)
    folder, _, base = item.name.rpartition("/")
    stem = base.rpartition(".")[0]
    if numbers := _NUMBER.findall(stem):
        return max(numbers, key=len).lstrip("0")
    return _NOT_AN_ID.sub("", without_split(stem).lower()) or folder


def _has_at_most(levels: int, items: Sequence[_Item]) -> bool:
    """Whether the first few images have so few values between them. An unreadable one has many."""
    seen: set[float] = set()
    for pixels in _first_images(items):
        if pixels is None:
            return False
        seen.update(np.unique(pixels)[: levels + 1].tolist())
        if len(seen) > levels:
            return False
    return True


def _first_images(items: Sequence[_Item]) -> Iterator[np.ndarray | None]:
    for item in items[:_IMAGES_LOOKED_AT]:
        rows = item.rows[:: len(item.rows) // _IMAGES_LOOKED_AT + 1]
        yield from map(_pixels, item.reader.read(rows))


def _pixels(stored: Stored) -> np.ndarray | None:
    if not isinstance(stored, File | bytes):
        return stored if isinstance(stored, np.ndarray) else None
    source = stored.path if isinstance(stored, File) else io.BytesIO(stored)
    try:
        # JPEG is left out, because its losses give even a mask many values.
        with (
            pillow_limit_lifted(),
            Image.open(source, formats=("PNG", "TIFF", "GIF", "BMP", "PPM", "WEBP")) as image,
        ):
            return np.asarray(image) if image.height * image.width <= _MOST_PIXELS else None
    except Exception:  # Decoders raise errors of every type. A damaged file is reported when it is read.
        return None
