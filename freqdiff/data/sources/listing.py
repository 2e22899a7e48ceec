"""The list of a remote set's files, which is kept beside those that were downloaded."""

from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from freqdiff.errors import InputError
from freqdiff.files import read_stamped, stamp, write_json

LISTING_FILE = "freqdiff-listing.json"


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
    """The number of images, or 0 if it is unknown."""

    def save(self, folder: Path) -> None:
        write_json(folder / LISTING_FILE, stamp("listing", 1, self._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "Listing | None":
        if not (path := folder / LISTING_FILE).exists():
            return None
        damaged = InputError(f"{path} is damaged: delete it, and download the data set again.")
        try:
            listing = TypeAdapter(cls).validate_python(read_stamped(path, "listing", 1))
        except ValidationError:
            raise damaged from None
        if not listing.files or not all(stays_inside(file.name) for file in listing.files):
            raise damaged
        return listing


def stays_inside(name: str) -> bool:
    return can_be_a_path(name) and not {"", ".", ".."} & set(name.split("/"))


def can_be_a_path(text: str) -> bool:
    """Whether a file system could hold this path, whose parts have at most 255 bytes."""
    encoded = text.encode(errors="replace")
    return b"\0" not in encoded and len(encoded) < 4000 and max(map(len, encoded.split(b"/"))) <= 255
