"""Keeps MLflow up to date from a thread, so that a slow or absent server never holds up a search."""

import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeVar

from freqdiff.errors import FreqdiffError
from freqdiff.progress import console
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.store import Store, cause_of, quiet_mlflow, refusal, store_errors

if TYPE_CHECKING:
    from freqdiff.tracking.mirror import Mirror

Result = TypeVar("Result")
PAUSE_SECONDS = 3


class Recorder:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        self.behind = ""  # what to do about it, while the record lags
        self._quiet = quiet_mlflow()
        self._mirror: Mirror | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._quiet.__enter__()
        import freqdiff.tracking.mirror  # noqa: F401 (two threads that import at once can deadlock)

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

    def when_caught_up(self, action: Callable[["Mirror"], Result]) -> Result | None:
        """Mirror all that is outstanding, then act. None if the server cannot be reached, or refuses us."""
        from freqdiff.tracking.mirror import Mirror, rebuild_if_empty

        with self._lock:
            try:
                if not self._mirror:
                    rebuild_if_empty(self.store)
                    self._mirror = Mirror(self.store, self.ledger)
                self._mirror.catch_up()
                result = action(self._mirror)
            except BaseException as error:
                self._mirror = None  # what reached the store is unknown: read it afresh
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
        if error is None:
            self.when_caught_up(lambda mirror: mirror.close("FINISHED"))
        elif not self.behind:
            with suppress(Exception):  # the first error is the one to report
                status = "FAILED" if isinstance(error, Exception) else "KILLED"
                self.when_caught_up(lambda mirror: mirror.close(status))
        if self.behind and self.store.is_server:
            console.print(f"The MLflow record is behind: {self.behind} The same command then catches up.")

    def _follow(self) -> None:
        while not self._stopping.is_set():
            try:
                self.when_caught_up(lambda mirror: None)
            except Exception as error:  # a busy database passes; a lasting fault is raised at the end
                self._fall_behind(error)
            self._stopping.wait(PAUSE_SECONDS)

    def _fall_behind(self, error: BaseException) -> None:
        if not self.behind:
            cause = (refusal(error) or cause_of(error)).rstrip(".")
            console.print(f"MLflow is not taking the record: {cause}. The work goes on, and nothing is lost.")
        self.behind = refusal(error) or "wait until the server is back."
