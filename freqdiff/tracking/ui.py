"""Serving the MLflow UI on loopback, and the links that open its pages."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import is_writable
from freqdiff.system import ending_new_children
from freqdiff.tracking.mirror import fill_from_ledgers
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS, VIEW, Store, quiet_mlflow, store_errors

HOST, USUAL_PORT = "127.0.0.1", 5000
SECONDS_BETWEEN_LOOKS = 3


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
    # A data set gets its experiment when its first run starts.
    runs = runs or {"Experiments": f"{address}/#/experiments{view}"}
    return runs | {"Best operators": f"{address}/#/models{view}"}


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    store: Store
    address: str


@contextmanager
def serving(store: Store, port: int | None) -> Iterator[Server]:
    """Yield the server, once it answers. A home with no record gets an empty one, which jobs then fill."""
    port = free_port(port)
    if is_writable(store.folder) and (not store.exists or store.arrivals()):
        with quiet_mlflow(), store.lock():
            fill_from_ledgers(store)
            store.connect()
    store.require_existing()
    with store.writable() as served, _server(served, port) as server:
        yield server


def new_links(server: Server) -> Iterator[dict[str, str]]:
    """Yield the links, and then each new one, until the server stops. Record ledgers that are copied in."""
    yield (shown := links(server.store, server.address))
    while server.process.poll() is None:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        with quiet_mlflow(), suppress(FreqdiffError, *store_errors()):  # A job may be keeping the store busy.
            if server.store.arrivals():
                fill_from_ledgers(server.store)
            found = links(server.store, server.address)
            if new := {title: link for title, link in found.items() if title not in shown}:
                shown = shown | new
                yield new


@contextmanager
def _server(store: Store, port: int) -> Iterator[Server]:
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
        _wait_for(server, port, log_path)
        yield Server(server, store, f"http://{HOST}:{port}")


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
