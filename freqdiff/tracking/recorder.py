"""Keeping a running job's mirror up to date, from a background thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Self

from freqdiff.errors import FreqdiffError
from freqdiff.terminal import console
from freqdiff.tracking.descriptions import Progress
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.mirror import Mirror
from freqdiff.tracking.repair import fill_from_ledgers
from freqdiff.tracking.store import Store, cause_of, quiet_mlflow, refusal, store_errors

PAUSE_SECONDS = 3


class Recorder:
    """Keeps a mirror up to date from a thread, so that a slow or absent server never holds up a search."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        self.behind = ""  # advice for the user while MLflow lags behind the ledger, and otherwise empty
        self.progress: Progress | None = None
        self._is_announced = False
        self._quiet = quiet_mlflow()
        self._mirror: Mirror | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._quiet.__enter__()
        return self

    def follow(self) -> None:
        """Start mirroring in the background, if that has not begun."""
        if not self._thread.ident:
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._close(error)
        finally:
            self._quiet.__exit__(None, None, None)

    def when_caught_up[Value](self, action: Callable[[Mirror], Value]) -> Value | None:
        """Update the mirror and return `action(mirror)`, or None if the server is down or denies access."""

        with self._lock:
            try:
                if not self._mirror:
                    fill_from_ledgers(self.store, running=self.ledger.folder)
                    self._mirror = Mirror(self.store, self.ledger)
                self._mirror.catch_up(self.progress)
                result = action(self._mirror)
            except BaseException as error:
                self._mirror = None  # It is unknown what reached the store, so the next call reads it again.
                if not isinstance(error, store_errors()):
                    raise
                if not self.store.is_server:
                    raise FreqdiffError(
                        f"cannot write the record in {self.store}: {cause_of(error)}"
                    ) from None
                self._fall_behind(error)
                return None
            self.behind = ""
            return result

    def _close(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
        self.progress = None
        if error is None:
            self.when_caught_up(partial(self._end, "finished"))
        elif not self.behind:
            with suppress(Exception):  # A failure here must not hide the original error.
                self.when_caught_up(
                    partial(self._end, "failed" if isinstance(error, Exception) else "killed")
                )
        if self.behind and self.store.is_server:
            console.print(f"The MLflow record is behind: {self.behind} The same command then catches up.")

    def _end(self, state: str, mirror: Mirror) -> None:
        mirror.close(state)
        if self.store.site:
            console.print(f"In MLflow: {self.store.site}/{mirror.overview.route()}")

    def _announce(self, mirror: Mirror) -> None:
        if self.store.site and not self._is_announced:
            console.print(f"Follow it in MLflow: {self.store.site}/{mirror.overview.own_page}")
        self._is_announced = True

    def _follow(self) -> None:
        while not self._stopping.is_set():
            try:
                self.when_caught_up(self._announce)
            except Exception as error:  # The database may only be busy. `_close` raises a lasting fault.
                self._fall_behind(error)
            self._stopping.wait(PAUSE_SECONDS)

    def _fall_behind(self, error: BaseException) -> None:
        if not self.behind:
            cause = (refusal(error) or cause_of(error)).rstrip(".")
            console.print(f"MLflow is not taking the record: {cause}. The work goes on, and nothing is lost.")
        self.behind = refusal(error) or "wait until the server is back."
