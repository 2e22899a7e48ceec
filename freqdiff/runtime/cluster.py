"""A Ray cluster that is already running: finding it, joining it, and what nodes it has or can get."""

import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.head import head_config
from freqdiff.progress import console
from freqdiff.runtime.quiet import keeping_sigterm, logging_to

HEAD = "node:__internal_head__"  # the resource that only a head has
AUTO = "auto"
SECONDS_FOR_OWN_MACHINES_TO_JOIN = 180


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
    """Join as a driver, unless the caller's own program already has."""
    import ray

    with logging_to(log):
        if ray.is_initialized():
            yield
            return
        try:
            _knock(address)
            with keeping_sigterm():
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


def survey(address: str) -> list[Node]:
    """Every node that the cluster has or may start. Workers that scale from zero count as if they were up."""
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
    """A cluster file does not say what one's own machines hold, so they must join before they are counted."""
    deadline = time.monotonic() + SECONDS_FOR_OWN_MACHINES_TO_JOIN
    if len(live_resources()) < count:
        console.print(f"Waiting for the cluster's {count} machines to join.")
    while len(live_resources()) < count and time.monotonic() < deadline:
        time.sleep(1)


def _knock(address: str) -> None:
    """Ray would retry a dead address for many minutes."""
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
