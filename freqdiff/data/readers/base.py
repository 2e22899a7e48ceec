"""What all readers share: listing files and archives, size limits, errors, and the `Reader` itself."""

import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
_MOST_OFFERED = 20

Kind = Literal[
    "image",
    "foreign",
    "medical",
    "parquet",
    "array",
    "hdf5",
    "tensors",
    "idx",
    "cifar",
    "digits",
    "labels",
    "archive",
]
ARRAY_KINDS = "array", "hdf5", "tensors", "idx"
FORMATS = "a folder, zip or tar of images, or Parquet, .npy, .npz, HDF5, safetensors, .pt or IDX files"

_ENDINGS: dict[Kind, str] = {
    "image": r"\.(jpe?g|jpe|jfif|a?png|webp|tiff?|bmp|gif|avif|p[bgpn]m|tga)",
    # These picture formats are not read. Such files are reported as skipped rather than silently ignored.
    "foreign": r"\.(hei[cf]|jxl|jp2|exr|hdr|psd|dng|cr[23]|nef|arw|raf|orf|czi|nd2|lif|fits)",
    # Scanners often write DICOM with no ending, under a serial number or a UID.
    "medical": r"\.(dcm|dicom|ima|nii(\.gz)?)|(^|/)(DICOMDIR|IM[-_]?\d+|[12](\.\d+){5,})",
    "parquet": r"\.parquet",
    "array": r"\.np[yz]",
    "hdf5": r"\.(h5|hdf5?|he5)",
    "tensors": r"\.(safetensors|pth?)",
    "idx": r"(idx[34]-ubyte|\.idx[34]?)(\.gz)?",
    "cifar": r"(^|/)(data_batch_\d|test_batch|train|test)",
    "digits": r"(^|/)mnist_5k\.csv\.gz",
    # These files are opened only under `data.labels`.
    "labels": r"(idx1-ubyte|\.idx1)(\.gz)?|(^|/)((batches\.)?meta|metadata\.(csv|jsonl)|dataset\.json)",
    "archive": r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{ending})$" for kind, ending in _ENDINGS.items()), re.IGNORECASE)
_CLUTTER = re.compile(r"(^|/)(\.[^./]|(__MACOSX|@eaDir|freqdiff-runs)(/|$))")
_WEB_PAGE = re.compile(rb"<(!doctype html|html|head|body)\b", re.IGNORECASE)
_DICOM_MAGIC_AT = 128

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


@contextmanager
def opening(entry: Entry) -> Iterator[None]:
    """Report a file that cannot be read, and say so if it is something else than its name promises."""
    try:
        with reading(entry.name):
            yield
    except InputError as error:
        raise _impostor(entry) or error from None


def _impostor(entry: Entry) -> InputError | None:
    start = b""
    with suppress(*READ_ERRORS, KeyError, ValueError), entry.open() as file:
        start = file.read(1024)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<") and _WEB_PAGE.search(start):
        return _web_page(entry.name)
    return medical_images(entry.name) if start.startswith(b"DICM", _DICOM_MAGIC_AT) else None


def _web_page(name: str) -> InputError:
    return InputError(
        f"{name} is a web page, not data. A site sends one when it wants a login or a confirmation: "
        "open the link in a browser, and download the data from there."
    )


def medical_images(name: str) -> InputError:
    is_nifti = ".nii" in name.lower()
    kind, how = (
        ("NIfTI", "nibabel.load(path).get_fdata()")
        if is_nifti
        else ("DICOM", "pydicom.dcmread(path).pixel_array")
    )
    return InputError(
        f"{name} is a {kind} file, which freqdiff does not read: load the scans with {how}, "
        "and save the slices that you want as one .npy array shaped (N, H, W)."
    )


def list_files(path: Path) -> list[File]:
    """Return the file at `path`, or the files under it in sorted name order."""
    if path.is_dir():
        return sorted(_walk(str(path), "", frozenset()))
    return [File.at(str(path), path.name, required_kind(path))]


def required_kind(path: Path) -> Kind:
    if kind := kind_of(path.name.lstrip(".")):
        return kind
    if path.suffix.lower() in (".mht", ".mhtml", ".webarchive"):
        raise _web_page(str(path))
    unknown = InputError(f"{path} is not a kind of file that freqdiff reads: give {FORMATS}.")
    raise _impostor(File.at(str(path), str(path), "foreign")) or unknown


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


def list_members(archive: Entry, stack: ExitStack) -> Iterator[Member]:
    """List files in stored order, the only fast one for a compressed tar. `stack` keeps the archive open."""
    unpacked = 0
    with opening(archive):
        listing = _zip_listing if archive.name.lower().endswith(".zip") else _tar_listing
        for name, size, opener in listing(path_of(archive, stack), stack):
            unpacked += size
            check_unpacked(archive.name, unpacked)
            if kind := kind_of(name):
                yield Member(f"{archive.name}/{name.removeprefix('./')}", kind, size, opener)


def _zip_listing(path: str, stack: ExitStack) -> Iterator[tuple[str, int, Callable]]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    for info in archive.infolist():
        yield info.filename.replace("\\", "/"), info.file_size, partial(archive.open, info)


def _tar_listing(path: str, stack: ExitStack) -> Iterator[tuple[str, int, Callable]]:
    archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115
    for info in archive:
        if info.size < 0:  # Older releases of tarfile would step back and list the same files for ever.
            raise ValueError("its header is damaged")
        if info.isfile() or info.islnk() or info.issym():
            yield info.name, info.size, partial(_tar_member, archive, info)


def _tar_member(archive: tarfile.TarFile, info: tarfile.TarInfo) -> IO[bytes]:
    with suppress(KeyError):
        if stream := archive.extractfile(info):
            return stream
    raise OSError("it is a link to no file")


def path_of(entry: Entry, stack: ExitStack) -> str:
    """Return a path for libraries that need one. A file in an archive is copied out until `stack` ends."""
    if isinstance(entry, File):
        return entry.path
    with entry.open() as stream:
        return spooled(stream, stack)


def spooled(stream: IO[bytes], stack: ExitStack) -> str:
    """Copy a whole stream to a temporary file that lasts until `stack` ends, and return its path."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    stream.seek(0)
    shutil.copyfileobj(stream, copy)
    copy.flush()
    return copy.name


class Unreadable(Exception):
    """An image that cannot be read. It is skipped, and a note counts and names such images."""


class NotImages(InputError):
    """A table or array of something else, such as labels. It is an error only if no images are found."""


class Unsupported(NotImages):
    """A file that may hold images, but is not opened. If other images are found, a note names it."""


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
    raise InputError(f"{table} {problem}: set data.column to one of {', '.join(candidates[:_MOST_OFFERED])}.")
