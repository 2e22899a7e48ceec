"""Merges one copy of a ledger into another, so that neither loses work and two ledgers never mix."""

import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from freqdiff.errors import InputError
from freqdiff.files import DRAFT, atomically, digest, folder_atomically
from freqdiff.noise.serialization import OPERATOR_FILE
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger
from freqdiff.tracking.registry import BACKUP_FILE, Backup
from freqdiff.tracking.store import ARRIVED
from freqdiff.training.model import MODEL_FILE, SPECTRUM_FILE, WEIGHTS_FILE

MODEL_FOLDER = "model"  # in the ledger of a `train` that ran on a cluster or with --storage
MODEL_FILES = MODEL_FILE, OPERATOR_FILE, WEIGHTS_FILE, SPECTRUM_FILE
NOT_COPIED = "checkpoints", "ray.log"
# This matches the names of locks, marks and unfinished writes.
TRANSIENT = re.compile("|".join([r"\.[0-9a-f]{32}", *map(re.escape, [".lock", ARRIVED, DRAFT])]))

Listing = dict[str, tuple[int, int]]  # each file's size and time of change, by its path in the ledger


class Conflict(InputError):
    """Two folders of one name cannot be merged."""


def ledgers_in(home: Path) -> list[Path]:
    return sorted(path.parent for path in home.glob(f"searches/[!.]*/{LEDGER_FILE}"))


def listing(folder: Path) -> Listing:
    """List the files of a ledger that are worth copying."""
    found = {}
    for parent, folders, files in os.walk(folder):
        skipped = NOT_COPIED if parent == str(folder) else ()
        folders[:] = [name for name in folders if not TRANSIENT.match(name) and name not in skipped]
        for path in (Path(parent, name) for name in files if not TRANSIENT.match(name)):
            if path.name not in skipped:
                with suppress(FileNotFoundError):  # A running job may remove a file of its report.
                    about = path.stat()
                    found[path.relative_to(folder).as_posix()] = about.st_size, about.st_mtime_ns
    return dict(sorted(found.items()))


def is_of_model(name: str) -> bool:
    return name.startswith(f"{MODEL_FOLDER}/")


def are_equal(one: Path, other: Path) -> bool:
    """Compare two files by content. `filecmp` would trust their times, which S3 rounds to seconds."""
    return one.read_bytes() == other.read_bytes()


def newer_files(source: Path, target: Path, wins_ties: bool = False) -> list[str]:
    """Return the files that `target` should take from `source`, in the order in which to write them.

    Age is judged by the work that a copy holds, because clocks differ and storage does not keep times.
    `wins_ties` is for a source that the job itself writes, whose report may be newer for the same work.
    """
    theirs, names = Ledger.read(source), list(listing(source))
    if not listing(target):
        return sorted(names, key=lambda name: name != LEDGER_FILE)  # Runs mean nothing without this file.
    ours = _same_ledger(theirs, target)
    is_level = _progress(theirs) == _progress(ours)
    is_ahead = _progress(theirs) > _progress(ours) or (is_level and wins_ties)
    their_runs, our_runs = _settled_files(theirs), _settled_files(ours)

    def is_newer(name: str) -> bool:
        if not (target / name).exists():
            return is_ahead or is_level or not name.startswith("report/")
        if name == BACKUP_FILE:
            return Backup.read(source / name).order > Backup.read(target / name).order
        if name in our_runs:
            return False
        return (is_ahead or name in their_runs) and not are_equal(source / name, target / name)

    return sorted(filter(is_newer, names), key=lambda name: name == LEDGER_FILE)


def merge(source: Path, target: Path, wins_ties: bool = False) -> bool:
    """Add to `target` what is newer in `source`, and return whether there was any."""
    if not newer_files(source, target, wins_ties):
        return False
    target.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(target / ".lock").acquire(blocking=False)
    except Timeout:
        raise Conflict(f"{target} is in use by a running job") from None
    with lock:
        names = newer_files(source, target, wins_ties)
        (target / ARRIVED).touch()
        for name in names:
            copy_file(source / name, target / name)
        if LEDGER_FILE in names and (report := Ledger.read(source).summary.report_bytes):
            for path in target.glob("report/*"):
                if (
                    path.is_file()
                    and path.name not in report
                    and not (source / "report" / path.name).exists()
                ):
                    path.unlink()  # It describes an earlier candidate.
        (target / ARRIVED).touch()  # MLflow may have caught up halfway through.
    return True


def copy_file(source: Path, target: Path) -> None:
    """Copy a file whole or not at all. The copy is writable even if `source` is not."""
    with atomically(target) as scratch:
        shutil.copy2(source, scratch)
        scratch.chmod(scratch.stat().st_mode | stat.S_IWUSR)


def copy_folder(source: Path, target: Path) -> None:
    with folder_atomically(target) as draft:
        shutil.copytree(source, draft)


def keep_model(model: Path, folder: Path) -> None:
    """Put a trained model in its ledger's folder, so that it goes wherever the ledger is copied."""
    shutil.rmtree(folder / MODEL_FOLDER, ignore_errors=True)
    copy_folder(model, folder / MODEL_FOLDER)


def restore_model(ledger: Ledger, out: Path) -> bool:
    """Copy the ledger's model to `out`, and return True, unless some of it did not arrive."""
    kept = ledger.folder / MODEL_FOLDER
    if is_whole := all((kept / name).exists() for name in MODEL_FILES):
        copy_folder(kept, out)
    return is_whole


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` from a thread every few seconds, and once more when the block ends for any reason."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        action()


def _same_ledger(theirs: Ledger, target: Path) -> Ledger:
    """Read `target`, and raise unless it is an earlier or later state of `theirs`."""
    try:
        ours = Ledger.read(target)
    except InputError as error:
        raise Conflict(f"{target} cannot be read ({str(error).rstrip('.')})") from None
    if ours.id != theirs.id:
        raise Conflict(f"{target} is another search of the same name")
    shared = ((run, theirs.runs[name]) for name, run in ours.runs.items() if name in theirs.runs)
    one, other = _decisions(ours), _decisions(theirs)
    if (one - other and other - one) or any((a.spec, a.seed) != (b.spec, b.seed) for a, b in shared):
        raise Conflict(f"{target} began as the same search, but has since gone on differently")
    return ours


def _decisions(ledger: Ledger) -> set[str]:
    """Return all that a job has decided. It only ever adds to these, so a later state holds them all."""
    tested = (
        (n, look.challengers, seed) for n, look in enumerate(ledger.looks) for seed in range(look.seeds)
    )
    return set(map(digest, [*map(vars, ledger.proposals), *ledger.choices.items(), *tested]))


def _progress(ledger: Ledger) -> tuple[int, int, bool]:
    return len(_decisions(ledger)), len(_settled_files(ledger)), bool(ledger.summary.edition)


def _settled_files(ledger: Ledger) -> set[str]:
    return {f"runs/{name}.json" for name, run in ledger.runs.items() if run.settled}
