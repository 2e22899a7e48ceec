"""Choosing, checking and connecting to an MLflow store, and repairing its paths after a move."""

import logging
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, Self
from urllib.parse import quote, unquote

from filelock import BaseFileLock, FileLock

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import atomically, is_writable
from freqdiff.system import environment, on_head, without_secrets

DEFAULT_HOME = "freqdiff-runs"
COPY_VARIABLE = "FREQDIFF_COPY"  # On a head, this names the home on the user's machine that copies its own.
NO_OUTSIDE_REQUESTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
UNLESS_SET = {
    # By default MLflow retries a dead server for minutes on each call. `Recorder` does its own retries.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    # A pooled connection would outlive a database that is deleted or replaced under a running notebook.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
CREDENTIALS = "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"

BESIDE_TAG = "freqdiff.artifacts_beside_database"
ARRIVED = ".arrived"  # marks a ledger that was copied from elsewhere, until MLflow has caught up with it


@dataclass(frozen=True)
class Store:
    uri: str
    home: Path
    stands_for: str = ""  # the URI at which users will find this store's record, if that is not `uri`

    @classmethod
    def of(cls, home: str | Path | None = None, tracking_uri: str | None = None) -> Self:
        """Return the store at `tracking_uri`, else at `MLFLOW_TRACKING_URI`, else SQLite in the home."""
        # On a cluster's head, all shells and submitted jobs share one home, wherever they start.
        folder = Path(home or (f"~/{DEFAULT_HOME}" if on_head() else DEFAULT_HOME)).expanduser().absolute()
        usual = os.environ.get("MLFLOW_TRACKING_URI", "")
        # The text that loads an operator names its store without the login, which only the environment has.
        uri = tracking_uri if tracking_uri and tracking_uri != without_secrets(usual) else usual
        if uri and not uri.startswith("databricks") and ("://" not in uri or uri.startswith("file:")):
            raise InputError(f"the tracking URI {uri!r} is a folder: use sqlite:///FILE or http://HOST:PORT.")
        if uri:
            return cls(uri, folder)
        copy = os.environ.get(COPY_VARIABLE)
        return cls.within(folder, stands_for=cls.within(Path(copy)).uri if copy else "")

    @classmethod
    def within(cls, home: Path, stands_for: str = "") -> Self:
        return cls(_sqlite_uri(home / "mlflow.db"), home, stands_for)

    @property
    def address(self) -> str:
        """Return the URI to give to users, which is right in any folder."""
        is_relative = self.database and not self.database.is_absolute()
        return self.stands_for or (
            _sqlite_uri(self.folder / self.database.name) if self.database and is_relative else self.uri
        )

    @property
    def database(self) -> Path | None:
        if not self.uri.startswith("sqlite:///"):
            return None
        return Path(unquote(self.uri.removeprefix("sqlite:///").partition("?")[0]))

    @property
    def folder(self) -> Path:
        return self.database.absolute().parent if self.database else self.home

    @property
    def is_in_home(self) -> bool:
        return bool(self.database) and self.folder == self.home

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def site(self) -> str:
        """Return the address of a server's UI, or nothing if there is no such server."""
        return without_secrets(self.uri).rstrip("/") if self.uri.startswith("http") else ""

    @property
    def artifacts(self) -> Path | None:
        """Return the folder for new experiments' files, or None for a server, which chooses its own."""
        return None if self.is_server else self.folder / "artifacts"

    @property
    def exists(self) -> bool:
        return not self.database or (self.database.is_file() and self.database.stat().st_size > 0)

    def searches(self) -> list[Path]:
        """Return the folders of the ledgers that this store can be repaired from."""
        return sorted({folder for root in (self.home, self.folder) for folder in root.glob("searches/*/")})

    def arrivals(self) -> list[Path]:
        """Return the folders of the copied ledgers that this store has yet to catch up with."""
        return sorted(mark.parent for mark in self.home.glob(f"searches/*/{ARRIVED}"))

    def require_existing(self) -> None:
        if not self.exists:
            raise InputError(
                f"there is no MLflow record at {self.database}: give the --home of a search, "
                "or set MLFLOW_TRACKING_URI to the tracking URI that it printed."
            )

    def require_intact(self) -> None:
        """Refuse a damaged database. MLflow would retry it for a minute, and then not name the file."""
        if not (self.database and self.exists):
            return
        try:
            with closing(sqlite3.connect(self.database, timeout=30)) as connection:
                connection.execute("SELECT count(*) FROM sqlite_master")
                (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
            if self.database.stat().st_size % page_bytes:
                raise sqlite3.DatabaseError("it ends in the middle of a page")
        except sqlite3.OperationalError:
            return  # A database that is busy or cannot be opened is not damaged.
        except sqlite3.DatabaseError as error:
            raise FreqdiffError(
                f"{self.database} is damaged ({error}): move it away, and run this again to rebuild it "
                "from the searches' ledgers."
            ) from None

    def lock(self) -> BaseFileLock:
        """Return the lock that keeps two drivers from creating the database or moving an alias at once."""
        return FileLock(self.folder / ".mlflow.lock", is_singleton=True)

    def connect(self) -> Any:
        self.require_intact()
        with quiet_mlflow():
            from mlflow import MlflowClient

            if self.database and not self.exists:
                # Migrating takes seconds, and a database that is interrupted part-way never opens again.
                with atomically(self.database) as scratch:
                    MlflowClient(_sqlite_uri(scratch)).search_experiments()
            client = MlflowClient(self.uri, self.uri)
        if self.database and any((self.folder / name).is_dir() for name in ("artifacts", "searches")):
            point_artifacts_at((self.folder / "artifacts").as_uri(), self.database)
        return client

    @contextmanager
    def writable(self) -> Iterator["Store"]:
        """Yield this store, or a copy if it is read-only, since a moved home needs its paths rewritten."""
        if not self.database or (is_writable(self.folder) and os.access(self.database, os.W_OK)):
            yield self
            return
        self.require_intact()
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copyfile(self.database, Path(scratch, "mlflow.db"))
            Path(scratch, "artifacts").symlink_to(self.folder / "artifacts")
            yield Store(_sqlite_uri(Path(scratch, "mlflow.db")), self.home, self.address)

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Yield a client for a store that must already exist. Store errors are raised as FreqdiffError."""
        self.require_existing()
        with quiet_mlflow(), self.writable() as store:
            try:
                yield store.connect()
            except store_errors() as error:
                raise FreqdiffError(refusal(error) or f"cannot read {self}: {cause_of(error)}") from None

    def __str__(self) -> str:
        """Name the store without showing a server's URI, which may hold a password."""
        return str(self.database or "the MLflow store")


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Import MLflow, silenced and with no outside requests. Restore the environment and loggers on exit."""
    unset = {name: value for name, value in UNLESS_SET.items() if name not in os.environ}
    with environment(NO_OUTSIDE_REQUESTS | unset), ExitStack() as undo:
        import mlflow  # noqa: F401 (importing MLflow reads these variables and sets its loggers' levels)

        for logger in map(logging.getLogger, ["mlflow", "alembic"]):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)  # MLflow logs a traceback for each error that it raises.
        yield


def make_default_database() -> None:
    """Create the database that a user's own MLflow calls use. Two trials creating it at once can crash."""
    with quiet_mlflow():
        import mlflow

        if not (store := Store(mlflow.get_tracking_uri(), Path.cwd())).exists:
            store.connect()


def store_errors() -> tuple[type[Exception], ...]:
    from mlflow.exceptions import MlflowException
    from requests import RequestException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, RequestException, SQLAlchemyError, sqlite3.Error


def cause_of(error: BaseException) -> str:
    return shorten(str(error), 200) or type(error).__name__


def refusal(error: Any) -> str | None:
    """Return advice for the user if the server denied access (401 or 403), and otherwise None."""
    if hasattr(error, "get_http_status_code"):
        status = error.get_http_status_code()
    else:
        status = getattr(getattr(error, "response", None), "status_code", None)
    if status not in (401, 403):
        return None
    hosts = " If it wants no login, start it with this host name in --allowed-hosts." if status == 403 else ""
    return f"the MLflow server refused us ({status}): set {CREDENTIALS}, for a user who may use it.{hosts}"


def unless_missing(get: Callable[..., Any], *arguments: str) -> Any:
    """Return `get(*arguments)`, or None if the store has no such run or model."""
    from mlflow.exceptions import MlflowException

    try:
        return get(*arguments)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def linked_to(run_id: str, markdown: str) -> str:
    """Return `markdown` with its picture links pointing at this run's artifacts."""
    return re.sub(r"(?<=get-artifact\?run_uuid=)\w*", run_id, markdown)


def _sqlite_uri(path: Path) -> str:
    # MLflow creates the URI's parent folder without unquoting it. Quoting the slashes too avoids a stray one.
    return "sqlite:///" + (quote(str(path), safe="") if re.search("[?%]", str(path)) else str(path))


def point_artifacts_at(root: str, database: Path) -> None:
    """Rewrite the artifact paths of freqdiff's own experiments, and of their runs, to start at `root`."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        moved = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments "
            "JOIN experiment_tags USING (experiment_id) WHERE key = ? AND artifact_location != ?",
            (BESIDE_TAG, root),
        )
        for experiment, old in moved.fetchall():
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (root, experiment)
            )
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || substr(artifact_uri, ?) WHERE experiment_id = ?",
                (root, len(old) + 1, experiment),
            )
