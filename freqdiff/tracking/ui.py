"""Serving the MLflow UI on loopback, and the links that open its pages."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import is_writable
from freqdiff.system import ending_new_children
from freqdiff.tracking.mirror import rebuild_if_empty
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS, VIEW, Store, quiet_mlflow

HOST, USUAL_PORT = "127.0.0.1", 5000


def links(store: Store, address: str) -> dict[str, str]:
    """Return links by title, newest experiment first. `workflowType` keeps the UI off its GenAI view."""
    with store.reading() as client:
        experiments = client.search_experiments()
    view = "?workflowType=machine_learning"
    table = f"{view}&viewStateShareKey={VIEW}"
    runs = {
        f"Runs on {found.name}": f"{address}/#/experiments/{found.experiment_id}/runs{table}"
        for found in experiments
        if f"mlflow.sharedViewState.{VIEW}" in found.tags
    }
    return runs | {"Best operators": f"{address}/#/models{view}"}


@contextmanager
def serving(store: Store, port: int | None) -> Iterator[tuple[subprocess.Popen[bytes], dict[str, str]]]:
    """Yield the server, once it answers, and its links."""
    if not store.exists and store.searches() and is_writable(store.folder):
        with quiet_mlflow():
            rebuild_if_empty(store)
    store.require_existing()
    with store.writable() as served, _server(served, free_port(port)) as found:
        yield found


@contextmanager
def _server(store: Store, port: int) -> Iterator[tuple[subprocess.Popen[bytes], dict[str, str]]]:
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--backend-store-uri",
        store.uri,
        "--no-serve-artifacts",
    ]
    command += [
        "--default-artifact-root",
        str(store.artifacts),
        "--host",
        HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    environment = os.environ | NO_OUTSIDE_REQUESTS | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log_path = store.folder / "ui.log"
    with ending_new_children(), log_path.open("wb") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        found = links(store, f"http://{HOST}:{port}")
        _wait_for(server, port, log_path)
        yield server, found


def free_port(wanted: int | None) -> int:
    try:
        with socket.create_server((HOST, USUAL_PORT if wanted is None else wanted)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        if wanted is None:
            return free_port(0)
        raise InputError(
            f"cannot listen on port {wanted} ({error.strerror}): choose another --port."
        ) from None


def _wait_for(server: subprocess.Popen[bytes], port: int, log: Path) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise FreqdiffError(f"the MLflow server stopped as it started: see {log}.")
