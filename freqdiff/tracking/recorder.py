"""Keeping a running job's mirror up to date, from a background thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Self, TypeVar

from freqdiff.errors import FreqdiffError
from freqdiff.terminal import console
from freqdiff.tracking.descriptions import Progress
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.mirror import Mirror
from freqdiff.tracking.repair import fill_from_ledgers
from freqdiff.tracking.store import Store, cause_of, quiet_mlflow, refusal, store_errors
from freqdiff.tracking.views import run_route

Value = TypeVar("Value")
PAUSE_SECONDS = 3


class Recorder:
    """Keeps a mirror up to date from a thread, so that a slow or absent server never holds up a search."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        self.behind = ""  # advice for the user while MLflow lags behind the ledger, and otherwise empty
        self.progress: Progress | None = None
        self._link = ""  # to the job's page, if a server holds it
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

    def when_caught_up(self, action: Callable[[Mirror], Value]) -> Value | None:
        """Update the mirror and return `action(mirror)`, or None if the server is down or denies access."""

        with self._lock:
            try:
                if not self._mirror:
                    fill_from_ledgers(self.store, running=self.ledger.folder)
                    self._mirror = Mirror(self.store, self.ledger)
                    self._announce(self._mirror)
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
            self.when_caught_up(lambda mirror: mirror.close("finished"))
        elif not self.behind:
            with suppress(Exception):  # A failure here must not hide the original error.
                state = "failed" if isinstance(error, Exception) else "killed"
                self.when_caught_up(lambda mirror: mirror.close(state))
        if self._link and not self.behind:
            console.print(f"In MLflow: {self._link}")
        if self.behind and self.store.is_server:
            console.print(f"The MLflow record is behind: {self.behind} The same command then catches up.")

    def _announce(self, mirror: Mirror) -> None:
        if self.store.site:
            is_news = self._thread.is_alive() and not self._link
            self._link = f"{self.store.site}/{run_route(mirror.experiment_id, mirror.parent_id)}"
            if is_news:
                console.print(f"Follow it in MLflow: {self._link}")

    def _follow(self) -> None:
        while not self._stopping.is_set():
            try:
                self.when_caught_up(lambda mirror: None)
            except Exception as error:  # The database may only be busy. `_close` raises a lasting fault.
                self._fall_behind(error)
            self._stopping.wait(PAUSE_SECONDS)

    def _fall_behind(self, error: BaseException) -> None:
        if not self.behind:
            cause = (refusal(error) or cause_of(error)).rstrip(".")
            console.print(f"MLflow is not taking the record: {cause}. The work goes on, and nothing is lost.")
        self.behind = refusal(error) or "wait until the server is back."
