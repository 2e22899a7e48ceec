"""What all readers share: listing files and archives, size limits, errors, and the `Reader` itself."""

import lzma
import os
import re
import stat
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, cast

import numpy as np
from PIL import Image
from rich.filesize import decimal

from freqdiff.errors import InputError

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 500 * 10**6
MAX_UNPACKED_BYTES = 100 * 10**9  # For comparison, WikiArt is 34 GB.
MAX_ROWS = 10_000_000

Kind = Literal["image", "foreign", "parquet", "array", "idx", "cifar", "digits", "labels", "archive"]

_ENDINGS: dict[Kind, str] = {
    "image": r"\.(jpe?g|jpe|jfif|a?png|webp|tiff?|bmp|gif|avif|p[bgpn]m|tga)",
    # These picture formats are not read. Such files are reported as skipped rather than silently ignored.
    "foreign": r"\.(hei[cf]|jxl|jp2|exr|hdr|dcm|psd|dng|cr[23]|nef|arw|raf|orf|czi|nd2|lif|fits)",
    "parquet": r"\.parquet",
    "array": r"\.np[yz]",
    "idx": r"(idx[34]-ubyte|\.idx[34]?)(\.gz)?",
    "cifar": r"(^|/)(data_batch_\d|test_batch|train|test)",
    "digits": r"(^|/)mnist_5k\.csv\.gz",
    # These files are opened only under `data.labels`.
    "labels": r"(idx1-ubyte|\.idx1)(\.gz)?|(^|/)((batches\.)?meta|metadata\.(csv|jsonl)|dataset\.json)",
    "archive": r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{ending})$" for kind, ending in _ENDINGS.items()), re.IGNORECASE)
_CLUTTER = re.compile(r"(^|/)(\.[^./]|(__MACOSX|@eaDir|freqdiff-runs)(/|$))")

# The standard library raises these on a damaged, encrypted or forbidden file.
READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)


class Refused(Exception):
    """An image that cannot be used without losing data or exceeding a limit. It stops the preparation."""

    def about(self, name: str) -> InputError:
        return InputError(f"{name} {self}")


class NotPictures(Refused, InputError):
    """Data that 8-bit grey or colour cannot hold. With `data.kind=auto` it is read again, as values."""

    def about(self, name: str) -> InputError:
        return NotPictures(f"{name} {self}")


@contextmanager
def pillow_limit_lifted() -> Iterator[None]:
    """Raise Pillow's global pixel limit, which warns about large scans and refuses a 200 MP photograph."""
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


def too_many_pixels() -> Refused:
    return Refused(f"has more than {MAX_PIXELS:,} pixels, the limit for one image: shrink or remove it.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_many_pixels()


def check_image_bytes(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(
            f"{name} takes {decimal(size)}, past the limit of {decimal(MAX_IMAGE_BYTES)} for one image: "
            "shrink or remove it."
        )


def check_unpacked(name: str, size: int, rows: int = 0) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to more than the limit of {decimal(MAX_UNPACKED_BYTES)}: give a part of it."
        )
    if rows > MAX_ROWS:
        raise InputError(
            f"{name} holds more than the limit of {MAX_ROWS:,} images a file: give a part of it."
        )


class File(NamedTuple):
    """A file on disk. Any edit changes one of its fields, even one that restores the modification time."""

    name: str
    kind: Kind
    path: str
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0

    @classmethod
    def at(cls, path: str, name: str, kind: Kind) -> "File":
        try:
            status = os.stat(path)  # noqa: PTH116 (building 80,000 Paths would slow every start)
        except OSError:
            return cls(name, kind, path)  # A broken link is reported when it is read.
        if not stat.S_ISREG(status.st_mode):
            return cls(name, kind, os.devnull)  # Reading a pipe might never end.
        return cls(name, kind, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def open(self) -> IO[bytes]:
        return Path(self.path).open("rb")


class Member(NamedTuple):
    """A file in an archive."""

    name: str
    kind: Kind
    size: int
    open: Callable[[], IO[bytes]]


Entry = File | Member


def kind_of(name: str) -> Kind | None:
    """Return a file's kind from its name, or None for sidecars, hidden files and the like."""
    match = None if _CLUTTER.search(name) else _KIND.search(name)
    return cast(Kind, match.lastgroup) if match else None


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report a file that cannot be read as bad input."""
    try:
        yield
    except InputError:
        raise
    except Refused as refusal:
        raise refusal.about(name) from None
    except (*READ_ERRORS, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".:")
        raise InputError(f"cannot read {name} ({cause}): check that it is whole and readable.") from None


def list_files(path: Path) -> list[File]:
    """Return the file at `path`, or the files under it in sorted name order."""
    if path.is_dir():
        return sorted(_walk(str(path), "", frozenset()))
    return [File.at(str(path), path.name, required_kind(path))]


def required_kind(path: Path) -> Kind:
    if kind := kind_of(path.name.lstrip(".")):
        return kind
    raise InputError(
        f"{path} is not a kind of file that freqdiff reads: give a folder, zip or tar of images, "
        "or a Parquet, .npy, .npz or IDX file."
    )


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A symbolic link leads back up the tree.
        return
    with reading(folder), os.scandir(folder) as children:
        for child in children:
            if child.is_dir():
                if not _CLUTTER.search(child.name):
                    yield from _walk(child.path, f"{prefix}{child.name}/", ancestors | {real})
            elif kind := kind_of(child.name):
                yield File.at(child.path, prefix + child.name, kind)


def list_members(archive: File, stack: ExitStack) -> list[Member]:
    """List files in stored order, the only fast one for a compressed tar. `stack` keeps the archive open."""
    members, unpacked = [], 0
    with reading(archive.path):
        listing = _zip_listing if archive.name.lower().endswith(".zip") else _tar_listing
        for name, size, opener in listing(archive.path, stack):
            unpacked += size
            check_unpacked(archive.path, unpacked)
            if (kind := kind_of(name)) and kind != "archive":
                members.append(Member(f"{archive.name}/{name.removeprefix('./')}", kind, size, opener))
    return members


def _zip_listing(path: str, stack: ExitStack) -> Iterator[tuple[str, int, Callable]]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    for info in archive.infolist():
        yield info.filename.replace("\\", "/"), info.file_size, partial(archive.open, info)


def _tar_listing(path: str, stack: ExitStack) -> Iterator[tuple[str, int, Callable]]:
    archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115
    for info in archive:
        if info.isfile() or info.islnk() or info.issym():
            yield info.name, info.size, partial(archive.extractfile, info)


class Unreadable(Exception):
    """An image that cannot be read. It is skipped, and a note counts and names such images."""


class NotImages(InputError):
    """A table or array of something else, such as labels. It is an error only if no images are found."""


# A stored image is a file, encoded bytes, an (H, W, C) array, or the reason why it could not be read.
Stored = File | bytes | np.ndarray | Unreadable


class LabelColumn(NamedTuple):
    """One value for each image of a reader, which may be its class."""

    name: str
    origin: str
    """The file or array that holds the values."""

    read: Callable[[], Sequence[Any]]
    names: tuple[str, ...] = ()
    """The classes that the values index, if the file declares them."""


class Reader(NamedTuple):
    names: list[str]
    read: Callable[[Sequence[int]], Iterator[Stored]]
    """Yields the images at the given positions, which must be in ascending order."""

    label_columns: Callable[[Sequence[Entry]], list[LabelColumn]] = lambda sidecars: []
    """Lists what could label the images, in their own file or in the given files that hold no images."""


def row_names(table: str, rows: int) -> list[str]:
    """Name rows as if the table were their folder, so that `train.npy` names a split as `train/` does."""
    width = len(str(rows))
    return [f"{table}/{row:0{width}}" for row in range(rows)]


def choose_column(table: str, candidates: Sequence[str], wanted: str | None) -> str:
    """Return the column or array that holds the images, refusing if the choice is ambiguous."""
    if wanted is not None and wanted in candidates:
        return wanted
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    problem = "holds several sets of images" if wanted is None else f"has no images named {wanted!r}"
    raise InputError(f"{table} {problem}: set data.column to one of {', '.join(candidates)}.")
