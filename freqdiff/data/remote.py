"""A data set that is downloaded: into the cache, or into a folder for a machine with no network."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from freqdiff.data.catalog import NamedSet
from freqdiff.data.entries import File, kind_of
from freqdiff.data.listing import DownloadFailed, Listing, RemoteFile, shards_needed
from freqdiff.errors import FreqdiffError
from freqdiff.files import atomically, cache_dir
from freqdiff.progress import Download, console, progress_bar


@dataclass(frozen=True)
class Remote:
    dataset: str
    """As the user names it."""

    hub: str
    named: NamedSet | None
    limit: int | None
    data_dir: Path | None

    @property
    def folder(self) -> str:
        """Its folder in the cache, and in any `--data-dir`."""
        return self.dataset.replace(":", "--").replace("/", "--")

    def downloads(self) -> list[Download]:
        if listing := self._known_listing():
            missing = [file for file in listing.needed(self.limit) if not self._on_disk(file)]
            return [self._download_of(missing, listing)] if missing else []
        if self.named is None:
            return []  # only the hub knows, and it is asked just before the download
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
        """The files that the limit needs, downloading those that are missing, and notes on the choice."""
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
            listing.save(folder)  # first, so that an interrupted fetch is known to be incomplete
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
        from freqdiff.data.hub import list_repository

        listing = list_repository(self.hub)
        return (
            listing._replace(licence=self.named.licence, images=self.named.images) if self.named else listing
        )

    def _download(self, files: Sequence[RemoteFile], listing: Listing, folder: Path) -> None:
        if not files:
            return
        from freqdiff.data.download import download

        announced = self._download_of(files, listing)
        console.print(f"Downloading {announced}")
        listing.save(folder)
        with progress_bar(f"Downloading {self.dataset}", announced.size_bytes) as advance:
            for file in files:
                url, headers = self._request_for(file, listing)
                download(url, folder / file.name, file.checksum, headers, advance)

    def _request_for(self, file: RemoteFile, listing: Listing) -> tuple[str, dict[str, str]]:
        if self.named and self.named.url:
            return self.named.url, {}
        from freqdiff.data.hub import request_for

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
