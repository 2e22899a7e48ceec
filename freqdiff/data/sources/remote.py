"""A data set that is downloaded: which parts of it are on disk, and getting the rest."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from freqdiff.data.readers.base import File, kind_of
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.catalog import NamedSet
from freqdiff.data.sources.download import NoRanges, download
from freqdiff.data.sources.hub import list_repository, request_for
from freqdiff.data.sources.listing import Listing, RemoteFile
from freqdiff.data.sources.retry import DownloadFailed
from freqdiff.data.sources.row_groups import PARTS_FOLDER, Choice, Part, choose_parts, is_read_whole
from freqdiff.data.sources.shards import TRAILER_BYTES, RowGroup, cut, footer_span, row_groups
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, cache_dir
from freqdiff.terminal import Download, console, progress_bar

Advance = Callable[[float], None]


class _NotOnDisk(Exception):
    """Only a request can tell which parts are needed."""


@dataclass(frozen=True)
class Remote:
    dataset: str
    """The data set's name, as the user gave it."""

    hub: str
    named: NamedSet | None
    settings: DataSettings
    data_dir: Path | None

    @property
    def folder(self) -> str:
        """The name of the set's folder in the cache, and in any `--data-dir`."""
        return self.dataset.replace(":", "--").replace("/", "--")

    def downloads(self) -> list[Download]:
        """Return what is still to be downloaded, without a request. The size may be an estimate."""
        if listing := self._known_listing():
            with suppress(_NotOnDisk):
                missing = self._missing(choose_parts(listing, self.settings, self._known_groups).parts)
                return [self._download_of(missing, listing)] if missing else []
            size = sum(file.size for file in listing.files)
            return [self._estimated(len(listing.files), size, listing.images, listing.licence)]
        if not (named := self.named):
            return []  # Only the hub knows the size, and it is not asked until just before the download.
        return [
            self._estimated(
                max(named.shards.values(), default=1), named.size_bytes, named.images, named.licence
            )
        ]

    @property
    def on_disk(self) -> bool:
        return bool(self._known_listing()) and not self.downloads()

    def files(self) -> tuple[list[File], list[str]]:
        """Return the files that the limit needs, downloading missing ones, with notes on the choice."""
        with self._explaining_failure():
            listing = self._known_listing() or self._request_listing()
            parts, notes = self._choose(listing, self._cached, self._known_groups)
            self._gather([part for part in parts if not self._path_of(part.name)], listing, self._cached)
        files = [
            File.at(str(self._path_of(part.name)), part.file.name, kind)
            for part in parts
            if (kind := kind_of(part.file.name))
        ]
        return files, notes

    def fetch(self, to: Path) -> None:
        if to != self.data_dir:
            replace(self, data_dir=to).fetch(to)
            return
        folder = to / self.folder

        def keeping_the_footer(file: RemoteFile) -> list[RowGroup]:
            if not (path := folder / _footer_name(file)).exists():
                footer = self._known_footer(file)
                with atomically(path) as scratch:
                    scratch.write_bytes(footer)
            return row_groups(file, path.read_bytes())

        with self._explaining_failure():
            listing = self._known_listing() or self._request_listing()
            # The listing is saved first, so that an interrupted fetch is known to be incomplete.
            listing.save(folder)
            parts = self._choose(listing, folder, keeping_the_footer).parts
            self._gather([part for part in parts if not (folder / part.name).exists()], listing, folder)

    @property
    def _cached(self) -> Path:
        return cache_dir() / "downloads" / self.folder

    @property
    def _places(self) -> list[Path]:
        return [self.data_dir / self.folder, self._cached] if self.data_dir else [self._cached]

    def _path_of(self, name: str) -> Path | None:
        return next((path for place in self._places if (path := place / name).exists()), None)

    def _missing(self, parts: Sequence[Part]) -> list[Part]:
        """Return the parts that are neither on disk nor within a whole shard that is."""
        return [part for part in parts if not (self._path_of(part.name) or self._path_of(part.file.name))]

    def _known_listing(self) -> Listing | None:
        return next(filter(None, map(Listing.load, self._places)), None)

    def _known_footer(self, file: RemoteFile) -> bytes:
        if path := self._path_of(_footer_name(file)):
            return path.read_bytes()
        if not (path := self._path_of(file.name)):
            raise _NotOnDisk
        with path.open("rb") as shard:
            shard.seek(max(0, file.size - TRAILER_BYTES))
            shard.seek(footer_span(file, shard.read()).start)
            return shard.read()

    def _known_groups(self, file: RemoteFile) -> list[RowGroup]:
        return row_groups(file, self._known_footer(file))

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

    def _choose(
        self, listing: Listing, folder: Path, known_groups: Callable[[RemoteFile], list[RowGroup]]
    ) -> Choice:
        """Choose the parts, downloading into `folder` each footer that the choice needs."""
        with suppress(_NotOnDisk):
            return choose_parts(listing, self.settings, known_groups)

        def groups_of(file: RemoteFile) -> list[RowGroup]:
            advance(1)
            with suppress(_NotOnDisk):
                return known_groups(file)
            return self._request_groups(file, listing, folder)

        listing.save(folder)
        with (
            self._whole_files_if_need_be(listing, list(map(Part, listing.files))),
            progress_bar(f"Finding the row groups of {self.dataset}", len(listing.files)) as advance,
        ):
            return choose_parts(listing, self.settings, groups_of)
        return choose_parts(listing, self.settings, known_groups)

    def _request_groups(self, file: RemoteFile, listing: Listing, folder: Path) -> list[RowGroup]:
        footer = folder / _footer_name(file)
        footer.parent.mkdir(parents=True, exist_ok=True)
        # The footer is kept only once it has been read, so a damaged one is not there at the next start.
        with tempfile.TemporaryDirectory(prefix=".", dir=footer.parent) as scratch:
            trailer, draft = Path(scratch, "trailer"), Path(scratch, "footer")
            self._download(file, listing, trailer, span=range(max(0, file.size - TRAILER_BYTES), file.size))
            self._download(file, listing, draft, span=footer_span(file, trailer.read_bytes()))
            groups = row_groups(file, draft.read_bytes())
            draft.replace(footer)
        return groups

    def _gather(self, parts: Sequence[Part], listing: Listing, folder: Path) -> None:
        """Put the parts into `folder`, downloading only what is nowhere on disk."""
        with self._whole_files_if_need_be(listing, parts):
            self._download_parts(self._missing(parts), listing, folder)
        for part in parts:
            if (folder / part.name).exists():
                continue
            if path := self._path_of(part.name):
                with atomically(folder / part.name) as scratch:
                    shutil.copyfile(path, scratch)
            elif path := self._path_of(part.file.name):
                with path.open("rb") as shard:
                    cut(part.file.name, shard, part.groups, part.rows, folder / part.name)

    @contextmanager
    def _whole_files_if_need_be(self, listing: Listing, parts: Sequence[Part]) -> Iterator[None]:
        try:
            yield
        except NoRanges:
            console.print(f"The server of {self.dataset} sends only whole files, whatever data.limit is.")
            self._download_parts([Part(part.file) for part in self._missing(parts)], listing, self._cached)

    def _download_parts(self, parts: Sequence[Part], listing: Listing, folder: Path) -> None:
        if not parts:
            return
        announced = self._download_of(parts, listing)
        console.print(f"Downloading {announced}")
        listing.save(folder)
        with progress_bar(f"Downloading {self.dataset}", announced.size_bytes) as advance:
            for part in parts:
                if part.groups:
                    self._download_rows(part, listing, folder, advance)
                else:
                    self._download(part.file, listing, folder / part.name, advance)

    def _download_rows(self, part: Part, listing: Listing, folder: Path, advance: Advance) -> None:
        to, footer = folder / part.name, self._known_footer(part.file)
        pieces = to.with_name(f".{to.name}.groups")
        to.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(to.with_name(f".{to.name}.lock")):
            if to.exists():  # Another process made the file while this one waited for the lock.
                return
            for group in part.groups:
                self._download(part.file, listing, pieces / str(group.number), advance, group.span)
            try:
                # The footer locates each group by its offset, so each is put there in a sparse file.
                with tempfile.TemporaryFile(dir=pieces) as shard:
                    for group in part.groups:
                        shard.seek(group.span.start)
                        with (pieces / str(group.number)).open("rb") as piece:
                            shutil.copyfileobj(piece, shard)
                    shard.seek(part.file.size - len(footer))
                    shard.write(footer)
                    cut(part.file.name, shard, part.groups, part.rows, to)
            except InputError as error:
                shutil.rmtree(pieces)
                raise DownloadFailed(f"{str(error).rpartition(':')[0]}, so its rows were discarded") from None
            shutil.rmtree(pieces)

    def _download(
        self,
        file: RemoteFile,
        listing: Listing,
        to: Path,
        advance: Advance = lambda amount: None,
        span: range | None = None,
    ) -> None:
        url, headers = request_for(self.hub, listing.revision, file.name) if self.hub else (self._origin, {})
        # The hub publishes hashes only of whole files.
        download(url, to, file.checksum if span is None else "", headers, advance, bool(self.hub), span)

    @property
    def _origin(self) -> str:
        return self.named.url if self.named and self.named.url else f"hf:{'/'.join(self.hub.split('/')[:2])}"

    def _download_of(self, parts: Sequence[Part], listing: Listing) -> Download:
        total = len(listing.files)
        what = self.dataset if len(parts) == total else f"{len(parts)} of the {total} files of {self.dataset}"
        what = f"a part of {what}" if any(part.groups for part in parts) else what
        return Download(what, self._origin, sum(part.size for part in parts), listing.licence)

    def _estimated(self, shards: int, size: int, images: int, licence: str) -> Download:
        """Describe the download before the shards' footers have told which bytes it takes."""
        limit = self.settings.limit
        if not (limit and self.hub) or is_read_whole(shards, size) or 2 * limit > images > 0:
            return Download(self.dataset, self._origin, size, licence)
        if images <= 0:
            return Download(f"a part of {self.dataset}", self._origin, size, licence, "at most ")
        what = f"{limit:,} of the {images:,} images of {self.dataset}"
        return Download(what, self._origin, size * limit // images, licence, "1 to 3 times ")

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


def _footer_name(file: RemoteFile) -> str:
    return f"{PARTS_FOLDER}/{file.name}.footer"
