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
from tempfile import TemporaryDirectory

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import is_writable
from freqdiff.system import ending_new_children
from freqdiff.tracking.mirror import our_experiments
from freqdiff.tracking.repair import fill_from_ledgers, refresh
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS, Store, quiet_mlflow, store_errors
from freqdiff.tracking.views import ALL_RUNS, CLASSIC, Leader, model_route, view_route

HOST, USUAL_PORT = "127.0.0.1", 5000
SECONDS_BETWEEN_LOOKS = 3
APP = "freqdiff_ui"


def links(store: Store, address: str) -> dict[str, str]:
    """Return links by title. Each experiment's first link opens its latest decision, and ranks the trials."""
    with store.reading() as client:
        experiments = our_experiments(client)
    routes = {}
    for found in experiments:
        if leader := Leader.of(found.tags):
            routes[leader.name] = leader.route
        routes[f"Runs on {found.name}"] = view_route(found.experiment_id, ALL_RUNS)
    # A data set gets its experiment when its first run starts.
    routes = (routes or {"Experiments": f"#/experiments?{CLASSIC}"}) | {"Best operators": model_route()}
    return {title: f"{address}/{route}" for title, route in routes.items()}


def server_links(store: Store) -> dict[str, str]:
    """Return the links to a tracking server's own UI."""
    with store.reading():
        refresh(store)
    return links(store, store.site or store.uri)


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
    with store.writable() as served:
        with served.reading():
            refresh(served)
        with _server(served, port) as server:
            yield server


def new_links(server: Server) -> Iterator[dict[str, str]]:
    """Yield the links, and then each new one, until the server stops. Follow copied and killed jobs."""
    yield (shown := links(server.store, server.address))
    while server.process.poll() is None:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        with quiet_mlflow(), suppress(FreqdiffError, *store_errors()):  # A job may be keeping the store busy.
            if server.store.arrivals():
                fill_from_ledgers(server.store)
            refresh(server.store, running_only=True)
            found = links(server.store, server.address)
            if new := {title: link for title, link in found.items() if link != shown.get(title)}:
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
        "--app-name",
        APP,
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
    log_path = store.folder / "ui.log"
    with _path_with_app() as path, ending_new_children(), log_path.open("wb") as log:
        environment = os.environ | NO_OUTSIDE_REQUESTS
        environment |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONPATH": path}
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        _wait_for(server, port, log_path)
        yield Server(server, store, f"http://{HOST}:{port}")


@contextmanager
def _path_with_app() -> Iterator[str]:
    """Yield a PYTHONPATH that declares our app. A checkout's installed entry points may be out of date."""
    with TemporaryDirectory(prefix="freqdiff-") as scratch:
        (declaration := Path(scratch, f"{APP}-0.dist-info")).mkdir()
        (declaration / "entry_points.txt").write_text(
            f"[mlflow.app]\n{APP} = freqdiff.tracking.server:create_app\n"
        )
        yield os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))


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
