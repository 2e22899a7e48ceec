"""This process and its machine: memory tuning, restoring global state, resource limits, head detection."""

import ctypes
import gc
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in MiB.
MALLOC_OPTIONS = {-1: 256, -2: 64, -3: 32}

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The file that holds the memory limit, by controller name: "" in cgroup v2 and "memory" in v1.
MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def collect_garbage_rarely() -> None:
    """Collect garbage less often. By default, collection takes a quarter of the time of heavy imports."""
    gc.set_threshold(100_000)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's freed activations to the kernel.

    Page faults otherwise take a sixth of the time. The change cannot be undone, so it is never made in a
    user's own process.
    """
    if sys.platform == "linux":
        for option, mebibytes in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


@contextmanager
def as_a_guest() -> Iterator[None]:
    """Restore torch's global settings and the global random generators for the calling program on exit."""
    import numpy as np
    import torch

    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    # Ray draws from both of these global generators.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the block. The rest are not restored, since another thread may be setting them."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def ending_new_children(first: Callable[[], None] = lambda: None) -> Iterator[None]:
    """On exit, call `first`, then kill the child processes that the block started and their descendants."""
    earlier = set(psutil.Process().children())
    try:
        yield
    finally:
        # List the descendants before `first` runs, because they cannot be found once their parent exits.
        started = [child for child in psutil.Process().children() if child not in earlier]
        family = _with_descendants(started)
        try:
            first()
        finally:
            family = _with_descendants(family)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=10)


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    family = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    return list(dict.fromkeys(family))


def usable_cores(physical: bool = True) -> int:
    import joblib  # joblib respects CPU affinity and a container's quota.

    return int(min(joblib.cpu_count(only_physical_cores=physical), _slurm_cores()))


def usable_memory() -> float:
    """Return the bytes of memory that the machine, Slurm (which counts in MiB) and cgroups all allow."""
    granted = min(_slurm("MEM_PER_NODE"), _slurm("MEM_PER_CPU") * _slurm_cores()) * 2**20
    return min(psutil.virtual_memory().total, granted, *_cgroup_limits())


def _slurm_cores() -> float:
    return min(_slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE"))


def _slurm(name: str) -> float:
    """Return the limit in `SLURM_<name>`, or infinity if it is unset or 0, which Slurm uses for no limit."""
    return int(os.environ.get(f"SLURM_{name}") or 0) or math.inf


def _cgroup_limits() -> list[int]:
    """Return the memory limits of this process's control group and of every group above it."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if name := MEMORY_LIMITS.get(controller):
            below_root = Path(group.lstrip("/"))
            files += [CGROUPS / controller / folder / name for folder in [below_root, *below_root.parents]]
    return [int(limit) for file in files if file.exists() and (limit := file.read_text().strip()) != "max"]


def head_config() -> dict[str, Any] | None:
    """Return the cluster config that `ray up` leaves on the head, with node resources filled in, or None."""
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    if not path.is_file():
        return None
    from ruamel.yaml import YAML

    config = YAML(typ="safe").load(path)
    return config if isinstance(config, dict) and "head_node_type" in config else None


def without_secrets(uri: str) -> str:
    """Return a tracking URI without its login and its query, or nothing if they cannot be told apart."""
    scheme, separator, rest = uri.partition("://")
    if scheme == "sqlite":  # A file has no login, and its path may hold an @.
        return uri
    place, *query = re.split("[?#]", rest, maxsplit=1)
    return "" if "@" in "".join(query) else scheme + separator + place.rpartition("@")[2]


def on_head() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or head_config() is not None
