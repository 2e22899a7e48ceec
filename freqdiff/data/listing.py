"""The files of a remote data set, and which of them a limit needs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from freqdiff.data.splits import TRAIN, quotas, split_named
from freqdiff.errors import FreqdiffError
from freqdiff.files import read_stamped, stamp, write_json

LISTING_FILE = "freqdiff-listing.json"

_FEWEST_TRAINING_SHARDS = 4  # rows come in blocks, by artist for one, so a single shard is no sample


class DownloadFailed(FreqdiffError):
    """The message is the cause alone. The caller knows the remedy."""


class RemoteFile(NamedTuple):
    name: str
    size: int
    checksum: str


class Listing(NamedTuple):
    """Always the whole set, however little of it is on disk, so a part is never taken for the whole."""

    files: list[RemoteFile]
    revision: str
    licence: str
    images: int
    """0 if unknown, and then every file is needed."""

    def needed(self, limit: int | None) -> list[RemoteFile]:
        shards = defaultdict(list)
        for file in self.files:
            shards[split_named(file.name) or TRAIN].append(file)
        taken = shards_needed({split: len(files) for split, files in shards.items()}, self.images, limit)
        # The middle shard of each equal stretch.
        return sorted(
            files[(2 * stretch + 1) * len(files) // (2 * taken[split])]
            for split, files in shards.items()
            for stretch in range(taken[split])
        )

    def save(self, folder: Path) -> None:
        write_json(folder / LISTING_FILE, stamp("listing", 1, self._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "Listing | None":
        if not (folder / LISTING_FILE).exists():
            return None
        content = read_stamped(folder / LISTING_FILE, "listing", 1)
        return cls([RemoteFile(*file) for file in content.pop("files")], **content)


def shards_needed(shards: Mapping[str, int], images: int, limit: int | None) -> dict[str, int]:
    """How many of each split's shards supply `limit` images."""
    if limit is None or not images:
        return dict(shards)
    rows_a_shard = math.ceil(images / sum(shards.values()))
    rows = quotas({split: count * rows_a_shard for split, count in shards.items()}, limit)
    fewest = {split: _FEWEST_TRAINING_SHARDS if split == TRAIN else 1 for split in shards}
    return {
        split: min(count, max(fewest[split], math.ceil(rows[split] / rows_a_shard)))
        for split, count in shards.items()
    }
