"""A data set that is downloaded, mostly from the Hugging Face hub: its listing, and the shards to fetch."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from freqdiff.data.readers.base import File, kind_of
from freqdiff.data.sources.catalog import NamedSet
from freqdiff.data.sources.download import TIMEOUT_S, download
from freqdiff.data.sources.retry import DownloadFailed, raise_if_busy, refusal, with_retries
from freqdiff.data.splits import TRAIN, check_one_set, quotas, split_named
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, cache_dir, read_stamped, stamp, write_json
from freqdiff.system import patched
from freqdiff.terminal import Download, console, progress_bar

LISTING_FILE = "freqdiff-listing.json"

# Rows are stored in blocks, such as by artist, so a single shard is not a fair sample.
_FEWEST_TRAINING_SHARDS = 4

T = TypeVar("T")


class RemoteFile(NamedTuple):
    name: str
    size: int
    checksum: str


class Listing(NamedTuple):
    """All the files of a remote set, even those not on disk, so a partial copy is never taken as complete."""

    files: list[RemoteFile]
    revision: str
    licence: str
    images: int
    """The number of images, or 0 if it is unknown, in which case every file is needed."""

    def needed(self, limit: int | None) -> list[RemoteFile]:
        shards = defaultdict(list)
        for file in self.files:
            shards[split_named(file.name) or TRAIN].append(file)
        taken = shards_needed({split: len(files) for split, files in shards.items()}, self.images, limit)
        # Each split's shards are cut into equal stretches, and the middle shard of each is taken.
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
    """Return how many of each split's shards are needed to supply `limit` images."""
    if limit is None or not images:
        return dict(shards)
    rows_a_shard = math.ceil(images / sum(shards.values()))
    rows = quotas({split: count * rows_a_shard for split, count in shards.items()}, limit)
    fewest = {split: _FEWEST_TRAINING_SHARDS if split == TRAIN else 1 for split in shards}
    return {
        split: min(count, max(fewest[split], math.ceil(rows[split] / rows_a_shard)))
        for split, count in shards.items()
    }


@dataclass(frozen=True)
class Remote:
    dataset: str
    """The data set's name, as the user gave it."""

    hub: str
    named: NamedSet | None
    limit: int | None
    data_dir: Path | None

    @property
    def folder(self) -> str:
        """The name of the set's folder in the cache, and in any `--data-dir`."""
        return self.dataset.replace(":", "--").replace("/", "--")

    def downloads(self) -> list[Download]:
        if listing := self._known_listing():
            missing = [file for file in listing.needed(self.limit) if not self._on_disk(file)]
            return [self._download_of(missing, listing)] if missing else []
        if self.named is None:
            return []  # Only the hub knows the size, and it is not asked until just before the download.
        shards = self.named.shards or {"train": 1}
        needed, total = (
            sum(shards_needed(shards, self.named.images, self.limit).values()),
            sum(shards.values()),
        )
        return [self._described(needed, total, self.named.size_bytes * needed // total, self.named.licence)]

    @property
    def on_disk(self) -> bool:
        return bool(self._known_listing()) and not self.downloads()

    def files(self) -> tuple[list[File], list[str]]:
        """Return the files that the limit needs, downloading missing ones, with notes on the choice."""
        with self._explaining_failure():
            listing = self._known_listing() or self._request_listing()
            needed = listing.needed(self.limit)
            self._download([file for file in needed if not self._on_disk(file)], listing, self._cached)
        files = [
            File.at(str(self._on_disk(file)), file.name, kind)
            for file in needed
            if (kind := kind_of(file.name))
        ]
        if len(needed) == len(listing.files):
            return files, []
        return files, [
            f"Only {len(needed)} of {len(listing.files)} shards are read, spread evenly over the set."
        ]

    def fetch(self, to: Path) -> None:
        folder = to / self.folder
        with self._explaining_failure():
            listing = Listing.load(folder) or self._known_listing() or self._request_listing()
            # The listing is saved first, so that an interrupted fetch is known to be incomplete.
            listing.save(folder)
            wanted = [file for file in listing.needed(self.limit) if not (folder / file.name).exists()]
            for file in wanted:
                if path := self._on_disk(file):
                    with atomically(folder / file.name) as scratch:
                        shutil.copyfile(path, scratch)
            self._download([file for file in wanted if not (folder / file.name).exists()], listing, folder)

    @property
    def _cached(self) -> Path:
        return cache_dir() / "downloads" / self.folder

    @property
    def _places(self) -> list[Path]:
        return [self.data_dir / self.folder, self._cached] if self.data_dir else [self._cached]

    def _known_listing(self) -> Listing | None:
        return next(filter(None, map(Listing.load, self._places)), None)

    def _on_disk(self, file: RemoteFile) -> Path | None:
        return next((path for place in self._places if (path := place / file.name).exists()), None)

    def _request_listing(self) -> Listing:
        if self.named and self.named.url:
            file = RemoteFile(
                self.named.url.rpartition("/")[2], self.named.size_bytes, f"md5:{self.named.md5}"
            )
            return Listing([file], "", self.named.licence, self.named.images)
        listing = list_repository(self.hub)
        return (
            listing._replace(licence=self.named.licence, images=self.named.images) if self.named else listing
        )

    def _download(self, files: Sequence[RemoteFile], listing: Listing, folder: Path) -> None:
        if not files:
            return
        announced = self._download_of(files, listing)
        console.print(f"Downloading {announced}")
        listing.save(folder)
        with progress_bar(f"Downloading {self.dataset}", announced.size_bytes) as advance:
            for file in files:
                url, headers = self._request_for(file, listing)
                download(url, folder / file.name, file.checksum, headers, advance, on_hub=bool(self.hub))

    def _request_for(self, file: RemoteFile, listing: Listing) -> tuple[str, dict[str, str]]:
        if self.named and self.named.url:
            return self.named.url, {}
        return request_for(self.hub, listing.revision, file.name)

    def _download_of(self, files: Sequence[RemoteFile], listing: Listing) -> Download:
        return self._described(
            len(files), len(listing.files), sum(file.size for file in files), listing.licence
        )

    def _described(self, files: int, total: int, size: int, licence: str) -> Download:
        what = self.dataset if files == total else f"{files} of the {total} files of {self.dataset}"
        origin = (
            self.named.url if self.named and self.named.url else f"hf:{'/'.join(self.hub.split('/')[:2])}"
        )
        return Download(what, origin, size, licence)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (DownloadFailed, OSError) as error:
            is_partial = self.data_dir and Listing.load(self.data_dir / self.folder)
            partial = (
                f" {self.data_dir} holds only a part, perhaps for another data.limit." if is_partial else ""
            )
            raise FreqdiffError(
                f"cannot download {self.dataset} ({error}).{partial} Run again to resume, or pass "
                f"--data-dir DIR with a local copy, which `freqdiff fetch --dataset {self.dataset} --to DIR` "
                "makes where there is a network."
            ) from None


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn off hub telemetry, which sends the torch version and a guess at the calling program."""
    # huggingface_hub is slow to import, and local images do not need it.
    from huggingface_hub import constants

    with patched(constants, "HF_HUB_DISABLE_TELEMETRY", True):
        yield


def ask_hub(request: Callable[[], T], url: str) -> T:
    """Make a call of huggingface_hub without telemetry, and with our retries in place of its own."""
    from huggingface_hub import get_session

    def attempt() -> T:
        client = get_session()
        hooks = client.event_hooks | {"response": [*client.event_hooks["response"], raise_if_busy]}
        with without_telemetry(), patched(client, "event_hooks", hooks):
            return request()

    return with_retries(attempt, url, on_hub=True)


def list_repository(address: str) -> Listing:
    """List the image files under `owner/name[/folder]`, pinned to the current revision."""
    repository, folder = _address_parts(address)
    info = _info(repository)
    files = [
        RemoteFile(file.rfilename, file.size or 0, f"sha256:{file.lfs.sha256}" if file.lfs else "")
        for file in info.siblings or []
        if file.rfilename.startswith(folder) and kind_of(file.rfilename) and _stays_inside(file.rfilename)
    ]
    tables = [file for file in files if kind_of(file.name) == "parquet" and "metadata" not in file.name]
    if not files:
        raise InputError(f"hf:{address} holds no Parquet files, archives or images: check the name.")
    check_one_set(file.name for file in tables)
    card = info.card_data.to_dict() if info.card_data else {}
    return Listing(sorted(tables or files), info.sha, _licence(card), _rows_in_card(card) if tables else 0)


@without_telemetry()
def request_for(address: str, revision: str, name: str) -> tuple[str, dict[str, str]]:
    """Return the URL of a file, and request headers that carry the user's token."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE:
        raise DownloadFailed("HF_HUB_OFFLINE is set")
    url = hf_hub_url(
        _address_parts(address)[0], name, repo_type="dataset", revision=revision, endpoint=_endpoint()
    )
    return url, build_hf_headers(library_name="freqdiff")


def _info(repository: str) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    url = _endpoint()
    try:
        return ask_hub(
            lambda: HfApi(url).dataset_info(repository, files_metadata=True, timeout=TIMEOUT_S), url
        )
    except DownloadFailed:
        raise
    except RepositoryNotFoundError:
        raise InputError(
            f"the hub has no data set {repository}: check the name, or set HF_TOKEN if it is private."
        ) from None
    except HfHubHTTPError as error:
        raise DownloadFailed(refusal(url, error.response.status_code, on_hub=True)) from None
    except Exception as error:  # huggingface_hub lets through the errors of whichever HTTP client it uses.
        raise DownloadFailed(f"no answer from {url}: {type(error).__name__}") from None


def _endpoint() -> str:
    from huggingface_hub import constants

    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


def _address_parts(address: str) -> tuple[str, str]:
    owner, name, *folder = address.split("/")
    return f"{owner}/{name}", "".join(f"{part}/" for part in folder)


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _licence(card: dict[str, Any]) -> str:
    licence = card.get("license") or "not stated"
    return f"licence {', '.join(licence) if isinstance(licence, list) else licence}"


def _rows_in_card(card: dict[str, Any]) -> int:
    """Return the row count in the data set's card, or 0 unless it describes exactly one configuration."""
    described = card.get("dataset_info") or []
    configurations = described if isinstance(described, list) else [described]
    if len(configurations) != 1:
        return 0
    return sum(split.get("num_examples", 0) for split in configurations[0].get("splits", []))
