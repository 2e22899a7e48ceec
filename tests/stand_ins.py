"""Tasks that stand in for training where a test needs a known score or a certain fault."""

import errno
import math
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from freqdiff.training.postprocessing import grid_png
from freqdiff.training.records import Report, derive_seed


def scored(run, fid):
    grid = grid_png(torch.zeros(4, 1, 8, 8, dtype=torch.uint8))
    fid *= math.exp(np.random.default_rng(derive_seed(run.seed, run.spec)).normal(0, 0.002))
    curves = {"loss": [(1, 0.5)], "fid": [(1, fid)], "kid": [(1, fid / 100)]}
    return Report(replace(run, state="complete", step=1, curves=curves), grid)


@dataclass
class Faulty:
    """Does what the run's group says, and leaves a line in `log` for each attempt."""

    log: Path

    def trial(self, run):
        with self.log.open("a") as log:
            print(run.name, os.getpid(), os.environ["OMP_NUM_THREADS"], file=log)
        first_attempt = self.log.read_text().count(run.name) == 1
        yield Report(replace(run, step=1))
        if run.group == "error":
            raise ValueError("no such luck")
        if run.group == "disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if run.group == "memory" or (run.group == "memory once" and first_attempt):
            raise torch.OutOfMemoryError("CUDA out of memory")
        if run.group == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        yield scored(run, 10)
