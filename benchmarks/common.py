"""What several benchmarks share."""

import csv
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import torch

from freqdiff.commands.request import Request
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.system import keep_freed_memory


def quick_request(dataset, settings):
    """Under `quick`, on this machine's CPU."""
    options = {"preset": "quick", "settings": {**settings, "run.device": "cpu"}, "local": True}
    return Request.check(dataset, options)


@contextmanager
def resumed_csv(path, columns, key_columns):
    """Yield a function that appends a row, and the keys of the rows that the file has already."""
    with path.open("a+", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(columns)
        file.seek(0)
        yield writer.writerow, {tuple(row[:key_columns]) for row in csv.reader(file)}


def on_one_core(settings):
    return Placement([Node(1)], settings.run)


def process_pool():
    """Return a pool with a process for each core, each set up as a search's workers are."""
    return ProcessPoolExecutor(this_machine().cores, get_context("spawn"), initializer=as_a_worker)


def as_a_worker():
    torch.set_num_threads(1)
    keep_freed_memory()
