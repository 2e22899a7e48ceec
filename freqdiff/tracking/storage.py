"""Keeps ledgers under `--storage`, laid out as in a home, so that they outlive the machine that ran them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.terminal import console
from freqdiff.tracking.copies import (
    NOT_COPIED,
    TRANSIENT,
    Conflict,
    Listing,
    are_equal,
    is_of_model,
    ledgers_in,
    listing,
    merge,
    repeating,
)
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger
from freqdiff.tracking.registry import BACKUP_FILE
from freqdiff.tracking.store import cause_of
from freqdiff.training.checkpoints import file_system

SECONDS_BETWEEN_UPLOADS = 3


@contextmanager
def open_ledger(new: Ledger, storage: str | None) -> Iterator[Ledger]:
    """Open a ledger. With `storage`, first take what is kept there, and then keep the ledger there."""
    home = new.folder.parents[1]
    if not storage or Path(storage).resolve() == home.resolve():
        with Ledger.open(new.folder, new.identity) as ledger:
            yield ledger
        return
    upload = _Upload(Storage(storage), new.checked().folder)
    with Ledger.open(new.folder, new.identity) as ledger:
        console.print(f"The record is also kept in {upload.storage}/{new.folder.name}.")
        try:
            with repeating(upload.attempt, SECONDS_BETWEEN_UPLOADS):
                yield ledger
        finally:
            if upload.fault:
                console.print(f"The copy under --storage is behind ({upload.fault}), and {home} has it all.")


class Storage:
    def __init__(self, root: str) -> None:
        from pyarrow import ArrowInvalid

        self.root = root
        place = root if "://" in root else str(Path(root).expanduser().absolute())
        try:
            self.files, folder = file_system(place)
        except (ArrowInvalid, OSError) as error:
            raise InputError(f"cannot open --storage {root}: {cause_of(error)}") from None
        self.searches = f"{folder.rstrip('/')}/searches"

    def __str__(self) -> str:
        return f"{self.root.rstrip('/')}/searches"

    def restore(self, home: Path, with_model_of: str = "") -> None:
        """Merge every stored ledger into `home`. Any of them may hold a registered model's latest state."""
        with self.downloaded(with_model_of) as stored:
            self.merge_into(home, stored)

    def merge_into(self, home: Path, stored: Path, needed: str = "") -> None:
        """Merge the downloaded ledgers. Only the one named `needed` is worth stopping for."""
        for folder in ledgers_in(stored):
            try:
                if merge(folder, home / "searches" / folder.name):
                    console.print(f"Took {folder.name} from {self}.")
            except InputError as error:
                fault = f"{self}/{folder.name} cannot be used, since {str(error).rstrip('.')}"
                if folder.name == needed:
                    raise InputError(
                        f"{fault}: move one away, or choose another --name or --storage."
                    ) from None
                console.print(f"note: {fault}.")

    @contextmanager
    def downloaded(self, with_model_of: str = "") -> Iterator[Path]:
        """Yield a home in the cache that holds what is stored. Only changed files are downloaded."""
        home = cache_dir() / "records" / digest(self.root)[:12]
        with FileLock(home / ".lock"):
            try:
                self._download(home / "searches", with_model_of)
            except OSError as error:
                raise FreqdiffError(f"cannot copy the record from {self}: {cause_of(error)}") from None
            yield home

    def read(self, name: str) -> bytes | None:
        # Without `compression`, pyarrow would unpack a user's file whose name ends in .gz.
        with suppress(FileNotFoundError), self.files.open_input_stream(self._at(name), None) as stream:
            return stream.read()
        return None

    def write(self, name: str, content: bytes) -> None:
        """Write a file whole or not at all. S3 does that by itself."""
        draft = path = self._at(name)
        if self.files.type_name == "local":
            self.files.create_dir(folder := path.rpartition("/")[0])
            draft = f"{folder}/.{uuid.uuid4().hex}"
        with self.files.open_output_stream(draft, None) as stream:
            stream.write(content)
        if draft != path:
            self.files.move(draft, path)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.files.delete_file(self._at(name))

    def _at(self, name: str) -> str:
        return f"{self.searches}/{name}"

    def _download(self, folder: Path, with_model_of: str) -> None:
        from pyarrow.fs import FileSelector

        found = self.files.get_file_info(FileSelector(self.searches, allow_not_found=True, recursive=True))
        stored = {file.path.removeprefix(self._at("")): file for file in found if file.is_file}
        cached = listing(folder)
        for name in cached.keys() - stored.keys():
            (folder / name).unlink()
        moved_on = set()
        for name in sorted(stored, key=lambda name: not name.endswith(LEDGER_FILE)):
            (search, _, inner), file, path = name.partition("/"), stored[name], folder / name
            is_transient = any(map(TRANSIENT.match, name.split("/"))) or inner.startswith(NOT_COPIED)
            if is_transient or (is_of_model(inner) and search != with_model_of):
                continue
            # S3's times are whole seconds, so they cannot vouch for the files that a job rewrites.
            may_differ = inner in (LEDGER_FILE, BACKUP_FILE) or (
                search in moved_on and inner.startswith("report/")
            )
            if not may_differ and cached.get(name) == (file.size, file.mtime_ns):
                continue
            if (content := self.read(name)) is not None:
                if inner == LEDGER_FILE and name in cached and content != path.read_bytes():
                    moved_on.add(search)
                with atomically(path) as scratch:
                    scratch.write_bytes(content)
                    scratch.chmod(0o755 if name.endswith(".sh") else 0o644)
                    os.utime(scratch, ns=(file.mtime_ns, file.mtime_ns))


class _Upload:
    """Sends a running job's changed files. It starts by merging what is stored, so it never undoes work."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        self.storage, self.folder, self.fault = storage, folder, ""
        with storage.downloaded(with_model_of=folder.name) as home:
            storage.merge_into(folder.parents[1], home, needed=folder.name)
            stored, ours = home / "searches" / folder.name, listing(folder)
            self.sent: Listing = {
                name: ours[name] if name in ours and are_equal(stored / name, folder / name) else (-1, -1)
                for name in listing(stored)
            }
            # What storage may hold as search.json. A write that seemed to fail may have arrived.
            self.expected = {(stored / LEDGER_FILE).read_bytes() if LEDGER_FILE in self.sent else None}

    def attempt(self) -> None:
        try:
            self._send_changes()
        except (OSError, Conflict) as error:
            if not self.fault:
                console.print(
                    f"{self.storage} is not taking the record: {cause_of(error)}. The work goes on."
                )
            self.fault = cause_of(error)
        else:
            self.fault = ""

    def _send_changes(self) -> None:
        if (now := listing(self.folder)) == self.sent:
            return
        if (found := self.storage.read(f"{self.folder.name}/{LEDGER_FILE}")) is None:
            self.sent = {}
        elif found not in self.expected:
            raise Conflict(f"another job is writing {self.folder.name} there")
        # A new copy needs search.json first. Later it goes last, since it vouches for the report.
        changed = [name for name in now if now[name] != self.sent.get(name)]
        for name in sorted(changed, key=lambda name: (name == LEDGER_FILE) == bool(found)):
            content = (self.folder / name).read_bytes()
            if name == LEDGER_FILE:
                self.expected = {found, content}
            self.storage.write(f"{self.folder.name}/{name}", content)
            self.sent[name] = now[name]
        for name in self.sent.keys() - now.keys():
            if name.startswith("report/"):
                self.storage.delete(f"{self.folder.name}/{name}")
            del self.sent[name]
