"""Noticing masks, label maps and the like among a set's images, from their names and a few of their pixels.

The signs are a telling word, a twin for each file, and plainer pixels: few values, or grey beside colour. No
one of them is enough, since a class can be called `mask`, classes often number their files alike, and
drawings are flat. A group must show two.
"""

import glob
import io
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from freqdiff.data.readers.base import File, Reader, Stored, pillow_limit_lifted
from freqdiff.data.readers.patterns import matches
from freqdiff.data.splits import spread, without_split

_ROLE = re.compile(
    r"(mask|label|lbl|seg|segmentation|annotation|ann|gt|gtfine|(ground)?truth|trimap|matte|depth|target"
    r"|disparity|silhouette|conditioning|thumb|thumbnail|preview)(map)?s?|normals"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_Y = re.compile(r"(^|/)[yY]($|[-_./*])")
_NUMBER = re.compile(r"[0-9]+")
_NOT_AN_ID = re.compile(rf"(?<![a-z])({_ROLE.pattern}|images?|img|input|rgb|x|y)(?![a-z])|[\W_]")

_NAMES_LOOKED_AT = 1000
_IMAGES_LOOKED_AT = 6
_COMMON = 0.1
_MOST_TWINS = 10
_FEW_LEVELS = 32
_MANY_LEVELS = 64
_MOST_PIXELS = 30_000_000
_DRAFT_SIDE = 128
_FORMATS = "PNG", "JPEG", "TIFF", "GIF", "BMP", "PPM", "WEBP"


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
    # A number that many names share, such as a year or a size, tells no file from another.
    counts = Counter(number for item in sample for number in set(_numbers(item.name)))
    shared = {number for number, count in counts.items() if count > max(_COMMON * len(sample), _MOST_TWINS)}
    twins = defaultdict(list)
    for item in items if any(len(group) < len(sample) for group in groups.values()) else ():
        twins[_identity(item, shared)].append(item)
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
            next((t for t in twins[_identity(item, shared)] if trait not in _traits(t.name)), None)
            for item in some
        ]
        is_paired = is_common and 2 * sum(map(bool, paired)) > len(some)
        pictures = list(filter(None, paired)) if is_paired else rest
        if (is_named and is_paired) or ((is_named or is_paired) and _is_plainer(group, pictures)):
            return _narrowed(trait, group, rest)
    return None


def _is_plainer(group: Sequence[_Item], pictures: Sequence[_Item]) -> bool:
    # Grey scans can have label maps in colour, which are then the ones with a telling word or few values.
    are_own = len({picture.name for picture in pictures}) == len(pictures) and not roles_in(pictures[0].name)
    is_grey_twin = are_own and _are_grey(group) and not _are_grey(pictures)
    return (is_grey_twin or _has_at_most(_FEW_LEVELS, group)) and not _has_at_most(_MANY_LEVELS, pictures)


def _narrowed(trait: str, group: Sequence[_Item], rest: Sequence[_Item]) -> str:
    """Return a pattern that spares the other files, as `*_m*.png` does not spare `a_moose.png`."""
    start, _, ending = trait.rpartition("*")
    patterns = [trait, start + ending, f"{start}[!a-z]*{ending}"] if start else [trait]

    def score(pattern: str) -> tuple[int, int]:
        spared = sum(not matches(item.name, [pattern]) for item in rest)
        return spared, sum(matches(item.name, [pattern]) for item in group)

    return max(patterns, key=score)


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


def _numbers(name: str) -> list[str]:
    return _NUMBER.findall(name.rpartition("/")[2].rpartition(".")[0])


def _identity(item: _Item, shared_numbers: set[str]) -> Hashable:
    """Return what an image and its mask have in common, or the length that two such stacks have."""
    if len(item.rows) > 1:
        return len(item.rows)
    folder, _, base = item.name.rpartition("/")
    stem = base.rpartition(".")[0]
    if numbers := _numbers(base):
        return max(numbers, key=lambda number: (number not in shared_numbers, len(number))).lstrip("0")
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


def _are_grey(items: Sequence[_Item]) -> bool:
    return all(
        pixels is not None and (pixels.ndim == 2 or bool((pixels[..., :3] == pixels[..., :1]).all()))
        for pixels in _first_images(items)
    )


def _first_images(items: Sequence[_Item]) -> Iterator[np.ndarray | None]:
    for item in items[:_IMAGES_LOOKED_AT]:
        rows = item.rows[:: len(item.rows) // _IMAGES_LOOKED_AT + 1]
        yield from map(_pixels, item.reader.read(rows))


def _pixels(stored: Stored) -> np.ndarray | None:
    if not isinstance(stored, File | bytes):
        return stored if isinstance(stored, np.ndarray) else None
    source = stored.path if isinstance(stored, File) else io.BytesIO(stored)
    try:
        with pillow_limit_lifted(), Image.open(source, formats=_FORMATS) as image:
            image.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))
            return np.asarray(image) if image.height * image.width <= _MOST_PIXELS else None
    except Exception:  # Decoders raise errors of every type. A damaged file is reported when it is read.
        return None
