"""Keeps MLflow up to date from a thread, so that a slow or absent server never holds up a search."""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from textwrap import shorten
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeVar

from freqdiff.errors import FreqdiffError
from freqdiff.progress import console
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.store import Store, load_mlflow
from freqdiff.training.protocol import AnyProtocol

if TYPE_CHECKING:
    from freqdiff.tracking.mirror import Mirror

Result = TypeVar("Result")
PAUSE_SECONDS = 3


class Recorder:
    def __init__(self, store: Store, ledger: Ledger, protocol: AnyProtocol) -> None:
        load_mlflow()
        from freqdiff.tracking.mirror import Mirror

        self.store = store
        self.behind = ""  # why the record lags, while it does
        self._connect = lambda: Mirror(store, ledger, protocol)
        self._mirror: Mirror | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        return self

    def follow(self) -> None:
        """Start mirroring in the background, if that has not begun."""
        if not self._thread.ident:
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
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
            console.print(
                "The MLflow record is behind. Run the same command when the server is back: it catches up."
            )

    def when_caught_up(self, action: Callable[["Mirror"], Result]) -> Result | None:
        """Mirror all that is outstanding, then act. None if the server cannot be reached."""
        from mlflow.exceptions import MlflowException
        from requests import RequestException
        from sqlalchemy.exc import SQLAlchemyError

        with self._lock:
            try:
                self._mirror = self._mirror or self._connect()
                self._mirror.catch_up()
                result = action(self._mirror)
            except BaseException as error:
                self._mirror = None  # what reached the store is unknown: read it afresh
                if not isinstance(
                    error, MlflowException | RequestException | SQLAlchemyError | sqlite3.Error
                ):
                    raise
                if not self.store.is_server:
                    raise FreqdiffError(
                        f"cannot write the MLflow record: {shorten(str(error), 200)}"
                    ) from None
                self._fall_behind(error)
                return None
            self.behind = ""
            return result

    def _follow(self) -> None:
        while not self._stopping.is_set():
            try:
                self.when_caught_up(lambda mirror: None)
            except Exception as error:  # a busy database passes; a lasting fault is raised at the end
                self._fall_behind(error)
            self._stopping.wait(PAUSE_SECONDS)

    def _fall_behind(self, error: BaseException) -> None:
        cause = shorten(str(error), 160) or type(error).__name__
        if not self.behind:
            console.print(
                f"MLflow is not taking the record ({cause}). The work goes on, and nothing is lost."
            )
        self.behind = cause
