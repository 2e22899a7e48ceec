"""Tasks that stand in for training where a test needs a known score or a certain fault."""

import errno
import math
import os
import signal
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from freqdiff.runtime.pool import Pool
from freqdiff.settings.sections import RunSettings
from freqdiff.training.postprocessing import grid_png
from freqdiff.training.probe import Pace
from freqdiff.training.records import Report, derive_seed
from tests.servers import wait_until

BLANK = Image.new("L", (8, 8))
PACE = Pace(set_up=0, step=1, sampler_step=0, features=0)  # of a task that stands in for training


def without_ray(monkeypatch, task=None, drawn=False):
    """Make jobs run their trials in this process, and return a list that gathers those runs.

    With a `task` in place of training, figures are built but saved blank unless they are to be `drawn`.
    Rendering them would take most of the time.
    """
    done = []
    if task and not drawn:
        monkeypatch.setattr(Figure, "savefig", lambda _, file, format, **__: BLANK.save(file, format))

    class Recording(Pool):
        def _attempt(self, real, runs, *rest):
            return super()._attempt(task or real, (done.append(run) or run for run in runs), *rest)

        def _call(self, function, copies):
            return [PACE] if task else super()._call(function, copies)

    for module in "training_job", "train":
        monkeypatch.setattr(f"freqdiff.commands.{module}.RayPool", Recording)
    return done


def scored(run, fid):
    grid = grid_png(torch.zeros(4, 1, 8, 8, dtype=torch.uint8))
    fid *= math.exp(np.random.default_rng(derive_seed(run.seed, run.spec)).normal(0, 0.002))
    curves = {"loss": [(1, 0.5)], "fid": [(1, fid)], "kid": [(1, fid / 100)]}
    return Report(replace(run, state="complete", step=1, curves=curves), grid)


@dataclass
class Faulty:
    """Does what the run's group says, and leaves a line in `log` for each attempt."""

    log: Path
    settings: RunSettings

    def trial(self, run):
        in_train = threading.current_thread().name.startswith("TrainingThread")
        with self.log.open("a") as log:
            print(run.name, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") or "-", in_train, file=log)
        first_attempt = self.log.read_text().count(run.name) == 1
        yield Report(replace(run, step=1))
        if run.group == "error":
            raise ValueError("no such luck")
        if run.group == "disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if run.group == "memory once" and first_attempt:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if run.group == "large" and self.settings.micro_batches < 4:
            raise RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")
        if run.group == "compiler" and self.settings.compile:
            from torch._dynamo.exc import TorchDynamoException

            raise TorchDynamoException("no C compiler")
        if run.group == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if run.group == "meet":
            wait_until(lambda: len(self.log.read_text().splitlines()) >= 2)
        yield scored(run, 10)
