"""Keeps a copy of the head's ledgers on the user's machine, and gives a new head the ones that it lacks."""

import itertools
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import cache_dir, digest, require_writable
from freqdiff.remote.connection import Head
from freqdiff.remote.jobs import FOLDER, FREQDIFF
from freqdiff.terminal import console, some_of
from freqdiff.tracking.copies import (
    MODEL_FOLDER,
    NOT_COPIED,
    Conflict,
    Listing,
    is_of_model,
    ledgers_in,
    listing,
    merge,
    newer_files,
    repeating,
)
from freqdiff.tracking.store import DEFAULT_HOME
from freqdiff.training.protocol import slug

SECONDS_BETWEEN_COPIES = 5
# These patterns are relative to a home's searches folder.
LEFT_BEHIND = ".*", *(f"/*/{name}" for name in NOT_COPIED)


class Record:
    """A home on the head, and its copy here. Only ledgers travel, and each side fills its own MLflow."""

    def __init__(self, head: Head, home: str | None) -> None:
        self.head, self.on_head = head, re.sub("^~(/|$)", "./", home or DEFAULT_HOME)
        # An absolute path on the head may be out of bounds here.
        is_absolute = Path(self.on_head).is_absolute()
        self.home = (
            Path(DEFAULT_HOME, "from-cluster", slug(self.on_head)) if is_absolute else Path(self.on_head)
        )
        self.places: dict[str, Path] = {}  # each ledger's copy, by its name
        self.fault = ""  # why the last attempt to copy failed, if it did
        # rsync writes only to the cache, so that it can never put an old file over a new one.
        self._cache = cache_dir() / "records" / digest(head.cluster, self.on_head)[:12]
        self._merged: dict[str, Listing] = {}

    def require_room(self) -> None:
        require_writable(self.home, "folder to work in, or --home")

    def send(self, with_models: bool = False) -> None:
        """Give the head the work that it lacks. Models are large, and only `train` needs them."""
        if not (ours := ledgers_in(self.home)):
            return
        with self._downloaded():
            ahead = [folder for folder in ours if self._is_ahead(folder, with_models)]
        if not ahead:
            return
        console.print(f"Sending {some_of([folder.name for folder in ahead])} from {self.home} to the head.")
        incoming = f"{FOLDER}/incoming-{uuid.uuid4().hex}"
        skipped = [*LEFT_BEHIND, *([] if with_models else [f"/*/{MODEL_FOLDER}"])]
        self.head.send([folder.absolute() for folder in ahead], f"{incoming}/searches", skipped)
        status = self.head.run(*FREQDIFF, "receive", "--", incoming, self.on_head).returncode
        self.head.run("rm", "-r", incoming)
        if status:  # Going on would train again what is already paid for.
            raise FreqdiffError(
                f"the head did not take the record in {self.home}: run this again, after `ray up` if the "
                "cluster has an older freqdiff."
            )

    def fetch(self) -> None:
        """Bring the copy up to date. A failure is kept in `fault`, since it is no reason to leave a job."""
        try:
            with self._downloaded():
                for folder in ledgers_in(self._cache):
                    if (files := listing(folder)) != self._merged.get(folder.name):
                        self._keep(folder)
                        self._merged[folder.name] = files
        except (FreqdiffError, OSError) as error:
            self.fault = str(error).rstrip(".")
        else:
            self.fault = ""

    @contextmanager
    def following(self) -> Iterator[None]:
        """Fetch while the block runs and when it ends, and then say where the copy is."""
        try:
            with repeating(self.fetch, SECONDS_BETWEEN_COPIES):
                yield
        finally:
            self.describe()

    def describe(self) -> None:
        if self.fault:
            console.print(
                f"The copy of the record in {self.home} may be behind ({self.fault}). "
                "Run this again before `ray down`."
            )
        elif self.places:
            console.print(
                f"The record so far is copied to {self.home.absolute()}, which outlives `ray down`."
            )

    @contextmanager
    def _downloaded(self) -> Iterator[None]:
        there, here = f"{self.on_head}/searches", self._cache / "searches"
        with FileLock(self._cache / ".lock"):
            try:
                self.head.bring(there, here, LEFT_BEHIND)
            except FreqdiffError:
                if self.head.run("test", "-d", there).returncode != 1:
                    raise
                shutil.rmtree(here, ignore_errors=True)  # This head has no record yet.
            yield

    def _is_ahead(self, folder: Path, with_models: bool) -> bool:
        try:
            newer = newer_files(folder, self._cache / "searches" / folder.name)
        except InputError as error:
            if not isinstance(error, Conflict):  # In a conflict the head keeps its own, and `fetch` says so.
                console.print(f"note: {folder.name} is not sent to the head: {error}")
            return False
        return any(with_models or not is_of_model(name) for name in newer)

    def _keep(self, folder: Path) -> None:
        """Merge a ledger into the home, or into a home of its own if another ledger has its name."""
        aside = (self.home / "set-aside" / str(number) for number in itertools.count(1))
        conflicts = []
        for home in itertools.chain([self.home], aside):
            try:
                merge(folder, place := home / "searches" / folder.name, wins_ties=True)
            except Conflict as conflict:
                conflicts.append(conflict)
            except InputError as error:
                console.print(f"note: {folder.name} is not copied from the head: {error}")
                return
            else:
                if conflicts and self.places.get(folder.name) != place:
                    console.print(f"note: {conflicts[0]}, so the head's is copied to the home {home}.")
                self.places[folder.name] = place
                return


def receive(incoming: Path, home: Path) -> None:
    """On the head: merge the ledgers that `Record.send` brought."""
    for folder in ledgers_in(incoming):
        try:
            merge(folder, home / "searches" / folder.name)
        except Conflict as conflict:
            console.print(f"note: on the head, {conflict}, so it is left as it is.")
