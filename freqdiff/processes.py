"""The processes that freqdiff owns: quick to start, and gone when it ends."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in MiB.
MALLOC_OPTIONS = {-1: 256, -2: 64, -3: 32}


def collect_garbage_rarely() -> None:
    """At Python's usual pace, collection takes a quarter of the time of importing torch and its kin."""
    gc.set_threshold(100_000)


def keep_freed_memory(device: str) -> None:
    """Or glibc hands each step's activations back to the kernel, and page faults take a sixth of the time."""
    if device == "cpu" and sys.platform == "linux":
        for option, mebibytes in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


@contextmanager
def ending_new_children(first: Callable[[], None] = lambda: None) -> Iterator[None]:
    """On leaving, call `first`, then kill whatever descends from a child that the block started."""
    earlier = set(psutil.Process().children())
    try:
        yield
    finally:
        # Listed beforehand: once a parent has gone, its children are no longer ours to find.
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
