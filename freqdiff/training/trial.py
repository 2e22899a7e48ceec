"""A trial, which trains and scores one model, with its checkpoints and the task that trials share."""

import gc
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from freqdiff.data.spectrum import Spectrum
from freqdiff.errors import Diverged
from freqdiff.files import stamp
from freqdiff.metrics.scorer import Scorer
from freqdiff.settings.searchable import with_searched
from freqdiff.settings.sections import Settings
from freqdiff.training.blueprint import Blueprint
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.model import as_safetensors, new_process
from freqdiff.training.postprocessing import GRID_IMAGES, Postprocess, grid_png
from freqdiff.training.records import Report, Run
from freqdiff.training.trainer import Trainer

CHECKPOINT_FORMAT = "checkpoint", 1
LOSS_POINTS = 20
MOST_STEPS_BETWEEN_REPORTS = 250


@dataclass(frozen=True)
class Evaluator:
    """One way to score a model's samples."""

    postprocess: Postprocess
    scorer: Scorer

    def describe(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and their features on the CPU, so that workers can exchange them."""
        images = self.postprocess(signal)
        return images.cpu(), self.scorer.network.features(images, images.device).cpu()


@dataclass(frozen=True)
class Task:
    """What the runs of one phase share."""

    images: np.ndarray
    labels: np.ndarray | None
    spectrum: Spectrum
    evaluators: Mapping[str, Evaluator]  # by the prefix of their curves' names, "" for the main one
    shown: Postprocess
    settings: Settings
    blueprint: Blueprint
    sampler_steps: int
    evaluations: int
    device: str
    threads: int
    checkpoints: Checkpoints

    def trial(self, run: Run) -> Iterator[Report]:
        """Train `run` and yield its reports. Workers other than the main one yield only the last."""
        torch.set_num_threads(self.threads)
        try:
            # Dropout draws from the global generators, and `train` may run in a user's own process.
            with torch.random.fork_rng(
                devices=[torch.cuda.current_device()] if self.device == "cuda" else []
            ):
                yield from Trial(self, run)
            if self.checkpoints.root is None:  # The driver cannot reach this node's temporary folder.
                self.checkpoints.delete(run.name)
        finally:
            if torch.cuda.is_initialized():  # A reused actor must free its memory for the GPU's other trials.
                gc.collect()
                torch.cuda.empty_cache()


class Trial:
    """Iterating over a trial runs it. The last report is `complete` or `diverged`."""

    def __init__(self, task: Task, run: Run) -> None:
        self.task = task = replace(task, settings=with_searched(task.settings, dict(run.operator.settings)))
        self.run = replace(run, state="running", step=0, seconds=0.0, curves={}, error="")
        self.process = new_process(task.settings, run.operator, task.spectrum, task.shown.pictures)
        device = torch.device(task.device)
        self.trainer = Trainer(
            task.images, self.process, task.settings, run.seed, device, task.blueprint, task.labels
        )
        self.distributed = self.trainer.distributed
        self.clock = self.saved_at = time.monotonic()
        # The main worker sends its checkpoint to the others, since they may not share its disk.
        if saved := self.distributed.gather(
            task.checkpoints.read(run.name) if self.distributed.is_main else None
        )[0]:
            with suppress(SafetensorError):  # If the checkpoint is damaged, the trial starts from step 0.
                self._restore(saved)

    def __iter__(self) -> Iterator[Report]:
        try:
            yield from (
                r for r in self._train_and_score() if self.distributed.is_main or r.run.state != "running"
            )
        except Diverged as error:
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
                if stop < steps:
                    yield Report(self.run, samples_png)
        weights = self.trainer.ema.weights() if self.run.role == "train" else None
        yield Report(replace(self.run, state="complete"), samples_png, weights)

    def _train_until(self, stop: int) -> None:
        count = stop - self.trainer.steps_done
        total = sum((self.trainer.step() for _ in range(count)), torch.zeros((), device=self.trainer.device))
        loss = float(self.distributed.mean(total)) / count
        self.run = replace(self.run, step=stop)
        if not math.isfinite(loss):
            raise Diverged("the loss is not finite")
        self._record({"loss": loss})
        if (
            self.distributed.is_main
            and self.clock - self.saved_at >= self.task.settings.run.checkpoint_seconds
        ):
            self._save()

    def _score(self) -> bytes:
        self.trainer.share_buffers()
        shares = self.distributed.gather(self._sample_own_share())
        if None in shares:
            raise Diverged("the samples are not finite")
        batches = [batch for turn in zip_longest(*shares) for batch in turn if batch]  # type: ignore[arg-type]
        values = {"worst_final_snr": self.process.worst_final_snr()}
        for prefix, evaluator in self.task.evaluators.items():
            columns = zip(*(described[prefix] for _, described in batches), strict=True)
            images, features = (torch.cat(column).to(self.trainer.device) for column in columns)
            values |= {
                prefix + name: value for name, value in evaluator.scorer.score(images, features).items()
            }
        self._record(values)
        first = torch.cat([signal for signal, _ in batches[:GRID_IMAGES]])[:GRID_IMAGES]
        return grid_png(self.task.shown(first), self.task.shown.pictures)

    def _sample_own_share(self) -> list[tuple[torch.Tensor, dict[str, tuple[torch.Tensor, ...]]]] | None:
        """Return each batch's first signals and each evaluator's images and features, for this worker.

        Return None if sampling diverges, because raising would leave the other workers waiting.
        """
        task = self.task
        drawn = self.trainer.ema.batches(
            task.settings.eval.samples, self.run.seed, task.sampler_steps, self.distributed.share
        )
        try:
            return [
                (
                    signal[:GRID_IMAGES].to("cpu", copy=True),
                    {prefix: evaluator.describe(signal) for prefix, evaluator in task.evaluators.items()},
                )
                for signal in drawn
            ]
        except Diverged:
            return None

    def _record(self, values: dict[str, float]) -> None:
        curves = dict(self.run.curves)
        for name, value in values.items():
            curves[name] = [*curves.get(name, []), (self.run.step, value)]
        before, self.clock = self.clock, time.monotonic()
        self.run = replace(self.run, curves=curves, seconds=self.run.seconds + self.clock - before)

    def _save(self) -> None:
        progress = stamp(*CHECKPOINT_FORMAT, {"curves": self.run.curves, "seconds": self.run.seconds})
        as_tensor = torch.frombuffer(bytearray(json.dumps(progress).encode()), dtype=torch.uint8)
        state = as_safetensors(self.trainer.state() | {"progress": as_tensor})
        self.task.checkpoints.write(self.run.name, state)
        self.saved_at = self.clock

    def _restore(self, saved: bytes) -> None:
        tensors = load(saved)
        progress = json.loads(tensors["progress"].numpy().tobytes())
        self.trainer.restore(tensors)
        step = self.trainer.steps_done
        self.run = replace(self.run, step=step, curves=progress["curves"], seconds=progress["seconds"])
        self._record({"resumed_at_step": step})
