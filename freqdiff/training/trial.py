"""A trial: train, score along the way, and carry on from a checkpoint if there is one."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.process import Process
from freqdiff.files import atomically
from freqdiff.metrics.scorer import NonFiniteFeatures, Scorer
from freqdiff.settings.sections import Settings
from freqdiff.training.grid import grid_png
from freqdiff.training.model import Diverged
from freqdiff.training.run import Report, Run
from freqdiff.training.trainer import Trainer

CHECKPOINT_VERSION = "1"
LOSS_POINTS = 20
MOST_STEPS_BETWEEN_REPORTS = 250


@dataclass(frozen=True)
class Task:
    """What the runs of one phase share."""

    images: np.ndarray
    spectrum: Spectrum
    scorer: Scorer
    settings: Settings
    sampler_steps: int
    evaluations: int
    device: str
    checkpoints: Path

    def checkpoint(self, run: Run) -> Path:
        return self.checkpoints / run.name / "state.safetensors"

    def trial(self, run: Run) -> "Trial":
        return Trial(self, run)


class Trial:
    """Iterating over a trial runs it. The last report is `complete` or `diverged`."""

    def __init__(self, task: Task, run: Run) -> None:
        self.task = task
        self.run = replace(run, state="running", step=0, seconds=0.0, curves={}, error="")
        self.process = Process(run.operator, task.spectrum)
        self.trainer = Trainer(task.images, self.process, task.settings, run.seed, torch.device(task.device))
        if task.checkpoint(run).exists():
            self._restore()
        self.clock = self.saved_at = time.monotonic()

    def __iter__(self) -> Iterator[Report]:
        try:
            yield from self._train_and_score()
        except (Diverged, NonFiniteFeatures) as error:
            yield Report(replace(self.run, state="diverged", error=f"{error} at step {self.run.step}"))

    def _train_and_score(self) -> Iterator[Report]:
        steps, evaluations = self.task.settings.train.steps, self.task.evaluations
        stride = min(math.ceil(steps / LOSS_POINTS), MOST_STEPS_BETWEEN_REPORTS)
        scored_steps = {math.ceil(steps * (k + 1) / evaluations) for k in range(evaluations)}
        for stop in sorted({*range(stride, steps, stride), *scored_steps}):
            if stop > self.run.step:
                self._train_until(stop)
                yield Report(self.run)
            if stop == self.run.step and stop in scored_steps:
                samples_png = self._score()
                yield Report(replace(self.run, state="complete" if stop == steps else "running"), samples_png)

    def _train_until(self, stop: int) -> None:
        count = stop - self.trainer.steps_done
        loss = float(sum(self.trainer.step() for _ in range(count))) / count
        self.run = replace(self.run, step=stop)
        if not math.isfinite(loss):
            raise Diverged("the loss is not finite")
        self._record({"loss": loss})
        if self.clock - self.saved_at >= self.task.settings.run.checkpoint_seconds:
            self._save()

    def _score(self) -> bytes:
        task, process = self.task, self.process
        samples = self.trainer.average.sample(task.settings.eval.samples, self.run.seed, task.sampler_steps)
        snr = process.schedule.worst_final_snr(task.spectrum.power, process.weights())
        self._record(task.scorer.score(samples) | {"worst_final_snr": snr})
        return grid_png(samples)

    def _record(self, values: dict[str, float]) -> None:
        curves = dict(self.run.curves)
        for name, value in values.items():
            curves[name] = [*curves.get(name, []), (self.run.step, value)]
        before, self.clock = self.clock, time.monotonic()
        self.run = replace(self.run, curves=curves, seconds=self.run.seconds + self.clock - before)

    def _save(self) -> None:
        progress = json.dumps({"curves": self.run.curves, "seconds": self.run.seconds})
        with atomically(self.task.checkpoint(self.run)) as scratch:
            scratch.write_bytes(save(self.trainer.state(), {"version": CHECKPOINT_VERSION, "run": progress}))
        self.saved_at = self.clock

    def _restore(self) -> None:
        path = self.task.checkpoint(self.run)
        self.trainer.restore(load_file(path))
        with safe_open(path, "pt") as checkpoint:
            progress = json.loads(checkpoint.metadata()["run"])
        step = self.trainer.steps_done
        self.run = replace(self.run, step=step, **progress)
        self.clock = time.monotonic()
        self._record({"resumed_at_step": step})
