"""Choosing images and splitting them into train, validation and test, shuffled by pixel hash, not name."""

import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from freqdiff.errors import InputError

SPLITS = TRAIN, VALIDATION, TEST = "train", "validation", "test"
MOST_HELD_OUT = 10_000
FEWEST_IN_A_SPLIT = 10

_SPLIT_WORD = re.compile(
    r"(?<![A-Za-z])(?i:(?P<train>training|train|data_batch)|(?P<validation>validation|valid|val)"
    r"|(?P<test>testing|test|t10k))(?![a-z])"
)


class Row(NamedTuple):
    """What splitting needs to know about one image or patch."""

    digest: bytes
    given: str
    """The split that the source put this row in, or `train` if the source gave none."""

    group: Hashable
    """The rows of one group stay in the same split."""


def split_named(path: str) -> str | None:
    """Return the first split named in `path`, as in `val/`, `x_train` or `test-00000-of-00001.parquet`."""
    for part in path.split("/"):
        if len(named := {match.lastgroup for match in _SPLIT_WORD.finditer(part)}) == 1:
            return named.pop()
    return None


def without_split(name: str) -> str:
    return _SPLIT_WORD.sub("", name).strip("_- ")


def check_one_set(tables: Iterable[str]) -> None:
    """Refuse to mix data sets, such as MNIST and Fashion-MNIST or two configurations of a hub repository."""
    folders = defaultdict(set)
    for folder, name in map(posixpath.split, tables):
        if split := split_named(name):
            folders[split].add(folder or ".")
    for split, found in folders.items():
        if len(found) > 1:
            raise InputError(
                f"found several data sets, with {split} files in {' and '.join(sorted(found))}: "
                "add one of these folders to --dataset."
            )


def given_splits(names: Sequence[str]) -> list[str]:
    """Return the split that each image's folder names, or `train` if there is none."""
    folders = [name.rpartition("/")[0] for name in names]
    sizes = Counter(folders)
    shared = os.path.commonprefix([f"{folder}/" for folder in sizes]).rfind("/") + 1  # noqa: RUF071
    named = {folder: split_named(folder[shared:]) for folder in sizes}
    # A class can be called `train` or `test tube`, so folders count as splits only if they hold most images.
    in_splits = sum(size for folder, size in sizes.items() if named[folder])
    if TRAIN not in named.values() or 2 * in_splits <= len(names):
        return [TRAIN] * len(names)
    return [named[folder] or TRAIN for folder in folders]


def spread(count: int, most: int, seed: int = 0) -> np.ndarray:
    """Pick up to `most` of `count` positions, one at random per equal stretch, as a stride could alias."""
    if most >= count:
        return np.arange(count)
    edges = np.arange(most + 1) * count // max(most, 1)
    # RandomState gives the same numbers in every NumPy release.
    return np.random.RandomState(seed).randint(edges[:-1], edges[1:])


def quotas(sizes: Mapping[str, int], limit: int | None) -> dict[str, int]:
    """Return how many images each given split supplies. A held-out split gets a fifth of the limit."""
    if limit is None or limit >= sum(sizes.values()):
        return dict(sizes)
    taken = {split: min(size, limit // 5, MOST_HELD_OUT) * (split != TRAIN) for split, size in sizes.items()}
    for split in SPLITS:
        if split in sizes:
            taken[split] = min(sizes[split], taken[split] + limit - sum(taken.values()))
    return taken


def choose(given: Sequence[str], in_name_order: np.ndarray, limit: int | None) -> np.ndarray:
    """Return the positions of at most `limit` images, spread over each given split."""
    ordered = np.array(given)[in_name_order]
    members = {split: in_name_order[ordered == split] for split in set(given)}
    taken = quotas({split: len(positions) for split, positions in members.items()}, limit)
    return np.concatenate([members[split][spread(len(members[split]), taken[split])] for split in members])


def split_rows(rows: Sequence[Row]) -> dict[str, list[int]]:
    """Return each split's shuffled row numbers. Copies are dropped if they would crowd out other images."""
    members = _split(rows, range(len(rows)))
    copies = len(rows) - len({row.digest for row in rows})
    if not copies:
        return members
    distinct = count_distinct(rows, members)
    if min(distinct.values()) >= FEWEST_IN_A_SPLIT and copies < len(rows) // 20:
        return members
    once = _split(rows, sorted({(row.digest, row.given): number for number, row in enumerate(rows)}.values()))
    is_crowded = any(
        distinct[split] < min(len(once[split]), max(FEWEST_IN_A_SPLIT, len(once[split]) // 2))
        for split in SPLITS
    )
    return once if is_crowded else members


def count_distinct(rows: Sequence[Row], members: Mapping[str, list[int]]) -> dict[str, int]:
    return {split: len({rows[number].digest for number in members[split]}) for split in SPLITS}


def _split(rows: Sequence[Row], numbers: Sequence[int]) -> dict[str, list[int]]:
    """Split the rows at `numbers`. An image in two splits stays only in the later one."""
    members = {split: [number for number in numbers if rows[number].given == split] for split in SPLITS}
    members |= _carved(rows, members[TRAIN], [split for split in (VALIDATION, TEST) if not members[split]])
    taken: set[bytes] = set()
    for split in reversed(SPLITS):
        members[split] = _shuffled(
            rows, [number for number in members[split] if rows[number].digest not in taken]
        )
        taken.update(rows[number].digest for number in members[split])
    return members


def _carved(rows: Sequence[Row], pool: Sequence[int], missing: Sequence[str]) -> dict[str, list[int]]:
    """Fill the missing splits with whole groups, until each has a third as many rows as are left to train on.

    Test is filled first, then validation. If groups were dealt to them in turn, adding one image would swap
    most of their contents.
    """
    groups = defaultdict(list)
    for number in pool:
        groups[rows[number].group].append(number)
    quota = min(len(pool) // (3 + len(missing)), MOST_HELD_OUT)
    carved: dict[str, list[int]] = {split: [] for split in (TRAIN, *missing)}

    def place(group: list[int]) -> bytes:
        return _hash(rows[group[0]].digest if len(group) == 1 else min(rows[each].digest for each in group))

    # An empty split accepts an oversized group, because too full is better than empty.
    room = dict.fromkeys(reversed(missing), 2 * quota)
    for group in sorted(groups.values(), key=place):
        for split in room:
            if len(group) <= room[split]:
                carved[split] += group
                room[split] = quota - len(carved[split])
                break
        else:
            carved[TRAIN] += group
    return carved


def _shuffled(rows: Sequence[Row], numbers: Sequence[int]) -> list[int]:
    copies: dict[bytes, int] = defaultdict(int)

    def place(number: int) -> bytes:
        digest = rows[number].digest
        copies[digest] += 1  # Duplicates are shuffled apart, so that any prefix is a fair sample.
        return _hash(digest + copies[digest].to_bytes(8))

    return sorted(numbers, key=place)


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
