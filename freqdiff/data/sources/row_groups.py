"""Choosing the row groups of a sharded Parquet set that give a fair sample.

Rows are often stored in blocks, such as by artist, so a few whole shards would miss most of a set.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from freqdiff.data.readers.base import kind_of
from freqdiff.data.readers.patterns import matches
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.listing import Listing, RemoteFile
from freqdiff.data.sources.shards import RowGroup
from freqdiff.data.splits import TRAIN, quotas, split_named, spread
from freqdiff.errors import InputError
from freqdiff.files import digest
from freqdiff.terminal import counted, some_of

PARTS_FOLDER = "freqdiff-parts"

# A split this small is downloaded whole, which lets its hashes be checked and serves every limit.
_FEW_SHARDS, _SMALL_SPLIT_BYTES = 4, 250 * 10**6
# To reach every shard, a download may be this many times what the limit needs, or else this many bytes.
_MOST_EXCESS, _NEGLIGIBLE_BYTES = 3, 100 * 10**6
_MOST_FOOTERS = 500  # Each footer takes two requests.


class Shard(NamedTuple):
    file: RemoteFile
    groups: list[RowGroup]

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)


class Part(NamedTuple):
    """What is read of a remote file: all of it, or `rows` rows that are spread over some row groups."""

    file: RemoteFile
    groups: tuple[RowGroup, ...] = ()
    rows: int = 0

    @property
    def name(self) -> str:
        """Its path in the set's folder."""
        if not self.groups:
            return self.file.name
        choice = digest([group.number for group in self.groups], self.rows)[:12]
        return f"{PARTS_FOLDER}/{self.file.name}.{choice}"

    @property
    def size(self) -> int:
        return sum(len(group.span) for group in self.groups) if self.groups else self.file.size


class Choice(NamedTuple):
    parts: list[Part]
    notes: list[str]


def is_read_whole(shards: int, size: int) -> bool:
    return shards <= _FEW_SHARDS and size <= _SMALL_SPLIT_BYTES


def choose_parts(
    listing: Listing, settings: DataSettings, groups_of: Callable[[RemoteFile], list[RowGroup]]
) -> Choice:
    """Return the parts that supply `data.limit` images. The choice never depends on what is on disk."""
    if any(kind_of(file.name) != "parquet" for file in listing.files):
        return Choice(sorted(map(Part, listing.files)), [])
    listing, limit, files = _included(listing, settings), settings.limit, defaultdict(list)
    for file in listing.files:
        files[split_named(file.name) or TRAIN].append(file)
    small = {split for split, own in files.items() if is_read_whole(len(own), sum(file.size for file in own))}
    if limit is None or limit >= listing.images > 0 or small == files.keys():
        return Choice(sorted(map(Part, listing.files)), [])
    seen = {split: _survey(own, limit, groups_of) for split, own in files.items()}
    shards = {split: [shard for shard in own if shard.rows] for split, own in seen.items()}
    rows = {split: sum(shard.rows for shard in own) for split, own in shards.items()}
    parts: list[Part] = []
    for split, quota in quotas(rows, limit).items():
        if split in small or 2 * quota > rows[split]:
            parts += [Part(shard.file) for shard in shards[split]]
        elif quota:
            parts += _affordable(shards[split], quota)
    if not parts:  # No shard holds images. Reading the smallest one tells the user what it holds instead.
        return Choice([Part(min(listing.files, key=lambda file: file.size))], [])
    total = len(listing.files) - sum(len(seen[split]) - len(shards[split]) for split in seen)
    return Choice(sorted(parts), _notes(parts, total))


def _included(listing: Listing, settings: DataSettings) -> Listing:
    files = [file for file in listing.files if matches(file.name, settings.include or ["*"])]
    if not (files := [file for file in files if not matches(file.name, settings.exclude)]):
        names = some_of([file.name for file in listing.files])
        raise InputError(f"data.include and data.exclude leave none of the set's files, which are {names}.")
    return listing._replace(files=files)


def _notes(parts: Sequence[Part], shards: int) -> list[str]:
    if len(parts) < shards:
        return [
            f"The images come from only {len(parts):,} of the {shards:,} shards, spread evenly, to keep the "
            "download near what data.limit needs. If the set is stored in blocks, such as by class, some "
            "are missed: raise data.limit to read more."
        ]
    if any(part.groups for part in parts):
        return [f"The images come from row groups in all {counted(shards, 'shard')} (data.limit)."]
    return []


def _survey(
    files: Sequence[RemoteFile], limit: int, groups_of: Callable[[RemoteFile], list[RowGroup]]
) -> list[Shard]:
    """Return all the shards or, of very many, an even selection with rows to spare."""
    count = _MOST_FOOTERS
    while True:
        shards = [Shard(files[at], groups_of(files[at])) for at in spread(len(files), count)]
        if count >= len(files) or sum(shard.rows for shard in shards) >= 2 * limit:
            return shards
        count *= 2


def _affordable(shards: Sequence[Shard], quota: int) -> list[Part]:
    """Take rows from every shard or, if their row groups are too large for that, from as many as fit."""
    row_bytes = sum(shard.file.size for shard in shards) / sum(shard.rows for shard in shards)
    allowance = max(_MOST_EXCESS * quota * row_bytes, _NEGLIGIBLE_BYTES)
    count, parts = len(shards), []
    while count >= min(_FEW_SHARDS, len(shards)):
        some = [shards[at] for at in spread(len(shards), count)]
        if sum(shard.rows for shard in some) < quota:
            break
        for pick in (_spread_groups, _smallest_group):
            parts = [
                _part(shard, pick(shard, rows, seed), rows)
                for seed, (shard, rows) in enumerate(zip(some, _shares(some, quota), strict=True))
                if rows
            ]
            if sum(part.size for part in parts) <= allowance:
                return parts
        count -= math.ceil(count / 20)
    return parts


def _shares(shards: Sequence[Shard], quota: int) -> list[int]:
    """Divide the quota among the shards in proportion to their rows."""
    ends = np.cumsum([0, *(shard.rows for shard in shards)])
    return np.diff([int(end) * quota // int(ends[-1]) for end in ends]).tolist()


def _spread_groups(shard: Shard, rows: int, seed: int) -> list[RowGroup]:
    """Return the groups under rows drawn evenly from the shard, drawing until they hold enough."""
    ends = np.cumsum([group.rows for group in shard.groups])
    draws = math.ceil(rows / max(group.rows for group in shard.groups))
    while True:
        hit = np.unique(np.searchsorted(ends, spread(shard.rows, draws, seed), side="right"))
        if sum(shard.groups[at].rows for at in hit) >= rows:
            return [shard.groups[at] for at in hit]
        draws += math.ceil(draws / 10)


def _smallest_group(shard: Shard, rows: int, seed: int) -> list[RowGroup]:
    """Return the smallest group that suffices, which is usually the short one that ends a shard."""
    enough = [group for group in shard.groups if group.rows >= rows]
    return [min(enough, key=lambda group: group.rows)] if enough else _spread_groups(shard, rows, seed)


def _part(shard: Shard, groups: Sequence[RowGroup], rows: int) -> Part:
    return Part(shard.file) if rows == shard.rows else Part(shard.file, tuple(groups), rows)
