"""Where running trials keep their state: a folder, or S3."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

from freqdiff.errors import InputError
from freqdiff.files import atomically


@dataclass(frozen=True)
class Checkpoints:
    root: str | None  # None: the temporary folder of whichever node a trial runs on
    search: str = ""  # keeps searches apart under a root that they share

    def read(self, run: str) -> bytes | None:
        with suppress(FileNotFoundError):
            if not self._on_s3:
                return self._file(run).read_bytes()
            bucket, key = self._object(run)
            with bucket.open_input_file(key) as stream:
                return stream.read()
        return None

    def write(self, run: str, state: bytes) -> None:
        if self._on_s3:
            bucket, key = self._object(run)
            with bucket.open_output_stream(key) as stream:  # an object appears only once it is whole
                stream.write(state)
        else:
            with atomically(self._file(run)) as scratch:
                scratch.write_bytes(state)

    def delete(self, run: str) -> None:
        if self._on_s3:
            bucket, key = self._object(run)
            with suppress(OSError):
                bucket.delete_file(key)
        else:
            shutil.rmtree(self._file(run).parent, ignore_errors=True)  # with what a killed writer left

    def check_writable(self) -> None:
        try:
            self.write("probe", b"")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write to --storage {self.root}: {shorten(str(error), 250)}") from None
        self.delete("probe")

    @property
    def _on_s3(self) -> bool:
        return (self.root or "").startswith("s3://")

    def _file(self, run: str) -> Path:
        return Path(self.root or tempfile.gettempdir(), self.search, run, "state.safetensors")

    def _object(self, run: str) -> tuple[Any, str]:
        from pyarrow.fs import FileSystem

        bucket, prefix = FileSystem.from_uri(self.root)
        return bucket, f"{prefix.rstrip('/')}/{self.search}/{run}.safetensors"
