"""The cores and memory that this process may use, within its container and its Slurm job."""

import math
import os
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: versions 2 and 1


def usable_cores(physical: bool = True) -> int:
    import joblib  # which knows of affinity and of a container's quota

    return int(min(joblib.cpu_count(only_physical_cores=physical), _slurm_cores()))


def usable_memory() -> float:
    """In bytes. Slurm counts in mebibytes."""
    granted = min(_slurm("MEM_PER_NODE"), _slurm("MEM_PER_CPU") * _slurm_cores()) * 2**20
    return min(psutil.virtual_memory().total, granted, *_cgroup_limits())


def _slurm_cores() -> float:
    return min(_slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE"))


def _slurm(name: str) -> float:
    """Slurm writes 0 for no limit."""
    return int(os.environ.get(f"SLURM_{name}") or 0) or math.inf


def _cgroup_limits() -> list[int]:
    """Those of this process's control group, and of every group above it."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if name := MEMORY_LIMITS.get(controller):
            below_root = Path(group.lstrip("/"))
            files += [CGROUPS / controller / folder / name for folder in [below_root, *below_root.parents]]
    return [int(limit) for file in files if file.exists() and (limit := file.read_text().strip()) != "max"]
