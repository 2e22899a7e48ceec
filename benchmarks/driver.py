"""The driver's own speed: the real search, with Tune, Train, Optuna and MLflow, on stand-in trials.

python -m benchmarks.driver slots     # how busy 16 logical GPUs stay with trials of 20 s
python -m benchmarks.driver trials    # what a trial and a resume cost after 50 and after 500 trials
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

import freqdiff
from benchmarks.stand_in import Waiting
from freqdiff.runtime.cluster import Node
from freqdiff.system import collect_garbage_rarely
from freqdiff.terminal import console
from freqdiff.training.postprocessing import grid_png
from freqdiff.training.records import Run


@contextmanager
def stand_ins(seconds: float, machine: Node) -> Iterator[None]:
    task = Waiting(seconds, grid_png(torch.zeros(64, 1, 32, 32, dtype=torch.uint8)))
    with (
        patch("freqdiff.commands.request.this_machine", return_value=machine),
        patch("freqdiff.commands.request.Prepared.task", return_value=task),
        patch("freqdiff.commands.forecast.Forecast.pace", None),  # There is no network or card to probe.
    ):
        yield


def search(home: str, trials: int) -> list[Run]:
    settings = {"confirm.seeds": 0, "run.trials_per_gpu": 1}
    result = freqdiff.search(
        "mnist-5k", "power_law", trials=trials, preset="quick", home=home, settings=settings
    )
    return list(result.trials)


def slots(home: str, count: int = 16, seconds: float = 20, rounds: int = 4) -> None:
    with stand_ins(seconds, Node(count, gpus=count)):
        runs = search(home, rounds * count)
    starts, ends = (np.array([run.final(name) for run in runs]) for name in ("start", "end"))
    # From when the last slot's process is up, until no trial is left to start.
    first, last = np.sort(starts)[count - 1], starts.max()
    busy = (ends.clip(first, last) - starts.clip(first, last)).sum() / (count * (last - first))
    print(f"{count} slots were {100 * busy:.1f} % busy over {last - first:.0f} s")
    print(f"starting their processes took {first - starts.min():.0f} s before that")


def trials(home: str) -> None:
    with stand_ins(0, Node(2)):
        for count in 50, 100, 500:
            starts = sorted(run.final("start") for run in search(home, count))
            began = time.monotonic()
            search(home, count)
            resume = time.monotonic() - began
            print(
                f"{count} trials: {(starts[-1] - starts[-31]) / 30:.2f} s a trial, {resume:.2f} s to resume"
            )


if __name__ == "__main__":
    collect_garbage_rarely()
    console.quiet = True
    with tempfile.TemporaryDirectory() as folder:
        {"slots": slots, "trials": trials}[sys.argv[1]](folder)
