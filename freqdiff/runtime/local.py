"""A private Ray for one command: on loopback, silent, and gone afterwards."""

import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

from freqdiff.errors import InputError
from freqdiff.processes import ending_new_children
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.quiet import keeping_sigterm, logging_to

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: the node's address is 127.0.0.1
    "RAY_AUTH_MODE": "token",  # loopback is shared with every user of the machine
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process a trial, for a warning that never comes here
    "RAY_enable_metrics_collection": "0",  # nothing reads them
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}
MOST_SCRATCH_BYTES = 26  # which leaves room for the names that Ray adds
_TOKEN = secrets.token_hex(32)  # Ray reads it once a process


@contextmanager
def local_ray(placement: Placement, uses_train: bool, log: Path) -> Iterator[None]:
    environment = PRIVATE | {"RAY_AUTH_TOKEN": _TOKEN, "OMP_NUM_THREADS": str(placement.threads)}
    with patch.dict(os.environ, environment), _scratch() as scratch:
        import ray

        if ray.is_initialized():
            raise InputError(
                "this program has called ray.init(): drop local=True to use that Ray, or shut it down."
            )
        try:
            with (
                # Ray reads that switch as it is imported, which may have been earlier.
                patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                logging_to(log),
                ending_new_children(first=ray.shutdown),
            ):
                with _only_needed_daemons(uses_train), _no_cloud_probe(Path(scratch)), keeping_sigterm():
                    ray.init(
                        address="local",
                        num_cpus=placement.hosts[0].cores,
                        num_gpus=placement.gpus,
                        # Without the dashboard, Train cannot free the resources of a trial that was killed.
                        include_dashboard=uses_train,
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
    """A folder under RAY_TMPDIR, reached through a short link: a socket's path must fit in 107 bytes."""
    temporary = partial(tempfile.TemporaryDirectory, prefix="freqdiff-", ignore_cleanup_errors=True)
    scratch_root().mkdir(parents=True, exist_ok=True)
    with temporary(dir=scratch_root()) as folder:
        if len(os.fsencode(folder)) <= MOST_SCRATCH_BYTES:
            yield folder
            return
        with temporary(dir="/tmp") as short:
            (link := Path(short, "ray")).symlink_to(folder)
            yield str(link)


def _only_needed_daemons(uses_train: bool) -> Any:
    """Each costs a second or two to start, and ray.init has no switch for them. Ray starts the dashboard's
    process, and waits for it, even when there is to be no dashboard."""
    idle = ["start_monitor", "start_log_monitor", *["start_api_server"] * (not uses_train)]
    return patch.multiple("ray._private.node.Node", **dict.fromkeys(idle, DEFAULT))


@contextmanager
def _no_cloud_probe(scratch: Path) -> Iterator[None]:
    """Ray's dashboard process asks the cloud metadata addresses where it is, even with usage stats off,
    unless its home holds a cluster file. So that one process gets a home that does."""
    from ray._private import services

    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    start = services.start_ray_process

    def start_with_home(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == "dashboard":
            home = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
            options["env_updates"] = (options.get("env_updates") or {}) | home
        return start(command, process_type, *arguments, **options)

    with patch.object(services, "start_ray_process", start_with_home):
        yield


def _keep_worker_logs(scratch: Path, log: Path) -> None:
    with suppress(OSError), log.open("ab") as kept:
        for path in sorted(
            [*scratch.glob("session_latest/logs/*.err"), *scratch.glob("session_latest/logs/worker-*.out")]
        ):
            kept.write(f"--- {path.name}\n".encode())
            with path.open("rb") as source:
                shutil.copyfileobj(source, kept)
