"""Which MLflow store to use, and a quiet connection to it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock

from freqdiff.errors import InputError
from freqdiff.files import atomically
from freqdiff.head import on_head
from freqdiff.tracking.relocation import point_artifacts_at

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_HOME = "freqdiff-runs"
VIEW = "freqdiff"  # names the saved layout of an experiment's runs table
NO_OUTSIDE_REQUESTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own patience with a server that is down is minutes a call. Our record retries by itself.
SHORT_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


@dataclass(frozen=True)
class Store:
    uri: str
    home: Path

    @classmethod
    def of(cls, home: str | Path | None = None, tracking_uri: str | None = None) -> Self:
        """The URI given, else `MLFLOW_TRACKING_URI`, else SQLite under the home."""
        # A head keeps one record, whichever folder a shell or a submitted job happens to start in.
        folder = Path(home or (f"~/{DEFAULT_HOME}" if on_head() else DEFAULT_HOME)).expanduser().absolute()
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if uri and not uri.startswith("databricks") and ("://" not in uri or uri.startswith("file:")):
            raise InputError(f"the tracking URI {uri!r} is a folder: use sqlite:///FILE or http://HOST:PORT.")
        return cls(uri or f"sqlite:///{folder / 'mlflow.db'}", folder)

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix("sqlite:///")) if self.uri.startswith("sqlite:///") else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path | None:
        """Where new experiments keep their files. A server decides that for itself."""
        return None if self.is_server else self.folder / "artifacts"

    def require_existing(self) -> None:
        if self.database and not self.database.is_file():
            raise InputError(
                f"there is no MLflow record at {self.database}: give the --home of a search, "
                "or set MLFLOW_TRACKING_URI to the tracking URI that it printed."
            )

    def lock(self) -> FileLock:
        """For steps that two drivers must not take at once: making the database, and moving an alias."""
        return FileLock(self.folder / ".mlflow.lock")

    def connect(self) -> "MlflowClient":
        if self.database and not self.database.exists():
            # Its migrations take seconds, and a database that was cut short in them never opens again.
            with atomically(self.database) as scratch:
                load_mlflow()(f"sqlite:///{scratch}").search_experiments()
        client = load_mlflow()(self.uri, self.uri)
        if self.database and (self.folder / "artifacts").is_dir():
            point_artifacts_at((self.folder / "artifacts").as_uri(), self.database)
        return client

    @property
    def folder(self) -> Path:
        return self.database.absolute().parent if self.database else self.home


def load_mlflow() -> type["MlflowClient"]:
    """Import MLflow, which reads its switches as it loads."""
    os.environ.update(NO_OUTSIDE_REQUESTS)
    for name, value in (SHORT_PATIENCE | {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}).items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    for name in "mlflow", "alembic":
        logging.getLogger(name).setLevel(logging.ERROR)
    return MlflowClient
