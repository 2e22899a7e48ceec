"""Where running trials keep their state: a folder, or S3."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Any

from freqdiff.errors import InputError
from freqdiff.files import atomically, require_writable


@dataclass(frozen=True)
class Checkpoints:
    root: str | None  # None: the temporary folder of whichever node a trial runs on
    search: str = ""  # keeps searches apart under a root that they share

    def read(self, run: str) -> bytes | None:
        if not self._on_s3:
            return self._file(run).read_bytes() if self._file(run).exists() else None
        with suppress(_s3().exceptions.NoSuchKey):
            return _s3().get_object(**self._object(run))["Body"].read()
        return None

    def write(self, run: str, state: bytes) -> None:
        if self._on_s3:
            # In one piece, so that a lost node leaves no unfinished upload to be billed.
            _s3().put_object(**self._object(run), Body=state)
        else:
            with atomically(self._file(run)) as scratch:
                scratch.write_bytes(state)

    def delete(self, run: str) -> None:
        """A checkpoint that cannot be deleted is no reason to stop a search."""
        with suppress(Exception):
            if self._on_s3:
                _s3().delete_object(**self._object(run))
            else:
                shutil.rmtree(self._file(run).parent)  # with what a killed writer left

    def check_writable(self) -> None:
        if not self._on_s3:
            require_writable(Path(str(self.root)), "--storage")
            return
        try:
            self.write("probe", b"probe")
        except Exception as error:  # botocore's errors share no other base
            raise InputError(f"cannot write to --storage {self.root}: {shorten(str(error), 250)}") from None
        self.delete("probe")

    @property
    def _on_s3(self) -> bool:
        return (self.root or "").startswith("s3://")

    def _file(self, run: str) -> Path:
        return Path(self.root or tempfile.gettempdir(), self.search, run, "state.safetensors")

    def _object(self, run: str) -> dict[str, str]:
        bucket, _, prefix = str(self.root).removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": str(PurePosixPath(prefix, self.search, f"{run}.safetensors"))}


@cache
def _s3() -> Any:
    import boto3

    return boto3.client("s3")
