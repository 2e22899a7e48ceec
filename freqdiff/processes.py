"""Processes: ours are quick to start and gone when we end, and a user's is left as it was."""

import ctypes
import gc
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in MiB.
MALLOC_OPTIONS = {-1: 256, -2: 64, -3: 32}


def collect_garbage_rarely() -> None:
    """At Python's usual pace, collection takes a quarter of the time of importing torch and its kin."""
    gc.set_threshold(100_000)


def keep_freed_memory() -> None:
    """Or glibc hands each step's activations back to the kernel, and page faults take a sixth of the time.

    It cannot be undone, so it is never called in a user's own process.
    """
    if sys.platform == "linux":
        for option, mebibytes in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


@contextmanager
def as_a_guest() -> Iterator[None]:
    """Give torch's global settings and the global generators back to the program that called us."""
    import numpy as np
    import torch

    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    python_state, numpy_state = random.getstate(), np.random.get_state()  # Ray draws from these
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
    """Set these for the block. Other variables are left alone, since another thread may be setting them."""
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
