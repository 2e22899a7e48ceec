"""Where running trials keep their state."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from textwrap import shorten
from typing import Any
from urllib.parse import quote

from freqdiff.errors import InputError

STATE_FILE = "state.safetensors"


@dataclass(frozen=True)
class Checkpoints:
    """A folder, or a place in S3, with one checkpoint for each running trial."""

    root: str | None  # None stands for the temporary folder of whichever node a trial runs on
    search: str = ""  # keeps searches apart under a root that they share

    def read(self, run: str) -> bytes | None:
        files, folder = self._place(run)
        with suppress(FileNotFoundError), files.open_input_stream(f"{folder}/{STATE_FILE}") as stream:
            return stream.read()
        return None

    def write(self, run: str, state: bytes) -> None:
        files, folder = self._place(run)
        files.create_dir(folder)
        with files.open_output_stream(f"{folder}/partial") as stream:
            stream.write(state)
        files.move(f"{folder}/partial", f"{folder}/{STATE_FILE}")

    def delete(self, run: str) -> None:
        with suppress(OSError):  # A checkpoint that cannot be deleted is no reason to stop a search.
            files, folder = self._place(run)
            files.delete_dir(folder)

    def check_writable(self) -> None:
        try:
            self.write(probe := f"freqdiff-probe-{os.getpid()}", b"probe")
        except OSError as error:
            raise InputError(f"cannot write to --storage {self.root}: {shorten(str(error), 250)}") from None
        self.delete(probe)

    def _place(self, run: str) -> tuple[Any, str]:
        files, root = file_system(self.root or tempfile.gettempdir())
        return files, str(PurePosixPath(root, self.search, run))


@cache
def file_system(root: str) -> tuple[Any, str]:
    """Return pyarrow's file system for a folder or an S3 address, and the path within it."""
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(quote(root, safe=":/") if "://" in root else root)
