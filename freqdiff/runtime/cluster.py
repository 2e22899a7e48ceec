"""Starting a private Ray for one command, or surveying and joining a cluster, with Ray's logs in a file."""

import io
import logging
import math
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.runtime.ray_compat import HEAD, kept_to_loopback
from freqdiff.system import ending_new_children, environment, head_config, patched
from freqdiff.terminal import console

AUTO = "auto"
SECONDS_FOR_OWN_MACHINES_TO_JOIN = 180

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes the node's address 127.0.0.1.
    "RAY_AUTH_MODE": "token",  # Every user of the machine can reach loopback.
    "RAY_enable_metrics_collection": "0",  # Nothing reads Ray's metrics.
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}
MOST_SCRATCH_BYTES = 26  # This leaves room in a socket's path for the names that Ray adds.
_TOKEN = secrets.token_hex(32)  # Ray reads the token only once in each process.


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int = 0
    memory_bytes: float = math.inf

    @classmethod
    def with_resources(cls, resources: dict[str, float]) -> Self:
        return cls(
            int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), resources.get("memory", math.inf)
        )


def cluster_address() -> str | None:
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    address = os.environ.get("RAY_ADDRESS") or (AUTO if head_config() else None)
    return None if address == "local" else address


@contextmanager
def joined(address: str, log: Path) -> Iterator[None]:
    """Join the cluster as a driver, unless the caller's program has already joined it."""
    import ray

    with logging_to(log):
        if ray.is_initialized():
            yield
            return
        try:
            _knock(address)
            with keeping_hooks():
                ray.init(address=address, log_to_driver=False)
        except (OSError, ray.exceptions.AuthenticationError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise FreqdiffError(
                f"cannot join the Ray cluster at {address}: {cause}. --local does without it."
            ) from None
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def releasing_reservations() -> Iterator[None]:
    """On exit, remove the placement groups that this program made in the block.

    Ray keeps those of a killed Train job until the program ends, which may be long after for a user's own.
    """
    import ray
    from ray.util.placement_group import PlacementGroup

    job, earlier = ray.get_runtime_context().get_job_id(), set(ray.util.placement_group_table())
    try:
        yield
    finally:
        for group in ray.util.placement_group_table().keys() - earlier:
            if group.endswith(job):
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


def survey(address: str) -> list[Node]:
    """Return every node that the cluster has or may start, including workers that are not up yet."""
    config = head_config() or {"available_node_types": {}}
    types = [
        kind for name, kind in config["available_node_types"].items() if name != config["head_node_type"]
    ]
    with joined(address, Path(os.devnull)):
        if types and all("CPU" in kind.get("resources", {}) for kind in types):
            head = [Node.with_resources(node) for node in live_resources() if HEAD in node]
            workers = [
                Node.with_resources(kind["resources"]) for kind in types for _ in range(kind["max_workers"])
            ]
            return head + sorted(workers, key=lambda node: -node.gpus)[: config.get("max_workers")]
        _wait_for_nodes(
            1 + sum(kind.get("min_workers", 0) for kind in config["available_node_types"].values())
        )
        return [Node.with_resources(node) for node in live_resources()]


def live_resources() -> list[dict[str, Any]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _wait_for_nodes(count: int) -> None:
    """Wait for `count` nodes to join. A cluster file does not list the resources of users' own machines."""
    deadline = time.monotonic() + SECONDS_FOR_OWN_MACHINES_TO_JOIN
    if len(live_resources()) < count:
        console.print(f"Waiting for the cluster's {count} machines to join.")
    while len(live_resources()) < count and time.monotonic() < deadline:
        time.sleep(1)


def _knock(address: str) -> None:
    """Check that the address is valid and answers. Ray would retry a dead one for many minutes."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, but a search must run on a node of the cluster: "
            "use `ray job submit`, set it to the head's HOST:PORT on such a node, or pass --local."
        )
    if address != AUTO:
        parts = urlsplit(f"//{address}")
        if not address.rpartition(":")[2].isdecimal():
            raise InputError(f"RAY_ADDRESS is {address}: write HOST:PORT or auto.")
        socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()


@contextmanager
def local_ray(machine: Node, threads: int, log: Path) -> Iterator[None]:
    variables = PRIVATE | {"RAY_AUTH_TOKEN": _TOKEN, "OMP_NUM_THREADS": str(threads)}
    with environment(variables), _scratch() as scratch:
        import ray

        if ray.is_initialized():
            raise InputError(
                "this program has called ray.init(): drop local=True to use that Ray, or shut it down."
            )
        try:
            with kept_to_loopback(Path(scratch)), logging_to(log), ending_new_children(first=ray.shutdown):
                with keeping_hooks():
                    ray.init(
                        address="local",
                        num_cpus=machine.cores,
                        num_gpus=machine.gpus,
                        include_dashboard=False,
                        log_to_driver=False,
                        _temp_dir=scratch,
                    )
                yield
        finally:
            _keep_worker_logs(Path(scratch), log)


def scratch_root() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or "/tmp").expanduser().absolute()


@contextmanager
def _scratch() -> Iterator[str]:
    """Yield a folder under RAY_TMPDIR, by a short link if needed: a socket's path must fit in 107 bytes."""
    temporary = partial(tempfile.TemporaryDirectory, prefix="freqdiff-", ignore_cleanup_errors=True)
    scratch_root().mkdir(parents=True, exist_ok=True)
    with temporary(dir=scratch_root()) as folder:
        if len(os.fsencode(folder)) <= MOST_SCRATCH_BYTES:
            yield folder
            return
        with temporary(dir="/tmp") as short:
            (link := Path(short, "ray")).symlink_to(folder)
            yield str(link)


def _keep_worker_logs(scratch: Path, log: Path) -> None:
    with suppress(OSError), log.open("ab") as kept:
        for path in sorted(
            [*scratch.glob("session_latest/logs/*.err"), *scratch.glob("session_latest/logs/worker-*.out")]
        ):
            kept.write(f"--- {path.name}\n".encode())
            with path.open("rb") as source:
                shutil.copyfileobj(source, kept)


@contextmanager
def keeping_hooks() -> Iterator[None]:
    """Restore the SIGTERM handler and Python's debugger afterwards, because `ray.init` installs its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send Ray's output to `path`. Write errors are ignored, so that they never hide a full disk's error."""
    handler = logging.FileHandler(path, encoding="utf-8")
    # Tune warns that its result files are missing, although freqdiff turned them off.
    handler.addFilter(lambda record: not record.name.endswith("experiment_analysis"))
    printed = io.StringIO()  # Ray prints its nodes' warnings to stdout.
    try:
        with (
            patched(logging.getLogger("ray"), "handlers", [handler]),
            patched(logging, "raiseExceptions", False),
            redirect_stdout(printed),
        ):
            yield
    finally:
        with suppress(OSError), closing(handler), path.open("a", encoding="utf-8") as log:
            log.write(printed.getvalue())
