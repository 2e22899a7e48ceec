"""The folder that a trial runs in, and the files that it writes there."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from freqdiff.training.records import WrittenFile


@dataclass(frozen=True)
class Workdir:
    """The folder that a trial runs in, so that relative paths mean what they do in the user's script."""

    folder: Path
    marker: str = ""  # a file that the driver creates, so that a node can tell whether it shares the folder

    @contextmanager
    def marked(self) -> Iterator[None]:
        """Keep the marker file in the driver's folder while the trials run."""
        with suppress(OSError):  # If the folder is read-only, no trial can write there either.
            (self.folder / self.marker).write_bytes(b"")
        try:
            yield
        finally:
            with suppress(OSError):
                (self.folder / self.marker).unlink()

    @contextmanager
    def entered(self, send: Callable[[WrittenFile], None]) -> Iterator[None]:
        """Enter the folder on a worker. If it is not shared, `send` new files, as the node may shut down."""
        folder = self.folder
        if not folder.is_dir():
            folder = Path(tempfile.gettempdir(), self.marker.lstrip(".") or ".")
            folder.mkdir(exist_ok=True)
        os.chdir(folder)
        if not self.marker or (folder / self.marker).exists():
            yield
            return
        # In a home folder, hidden folders hold caches and environments that other programs write to.
        hidden = set(folder.glob(".*/"))
        before = _versions(folder, hidden)
        try:
            yield
        finally:
            for path, _ in _versions(folder, hidden).items() - before.items():
                with suppress(FileNotFoundError):  # Another trial may have deleted its scratch file.
                    send(WrittenFile(Path(socket.gethostname(), path.relative_to(folder)), path.read_bytes()))


def _versions(folder: Path, skipped: set[Path]) -> dict[Path, tuple[int, int]]:
    versions = {}
    for path in (p for top in set(folder.iterdir()) - skipped for p in [top, *top.rglob("*")]):
        with suppress(OSError):
            if path.is_file():
                versions[path] = (status := path.stat()).st_mtime_ns, status.st_size
    return versions
