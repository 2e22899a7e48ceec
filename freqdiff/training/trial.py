"""A trial: train, score along the way, and carry on from a checkpoint if there is one."""

import gc
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from safetensors.torch import load, save

from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.process import Process
from freqdiff.files import stamp
from freqdiff.metrics.scorer import NonFiniteFeatures, Scorer
from freqdiff.settings.sections import Settings
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.grid import grid_png
from freqdiff.training.model import Diverged
from freqdiff.training.run import Report, Run
from freqdiff.training.trainer import Trainer

CHECKPOINT_FORMAT = "checkpoint", 1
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
    threads: int
    checkpoints: Checkpoints

    def trial(self, run: Run) -> Iterator[Report]:
        """The first worker's reports. Any others yield only their last."""
        torch.set_num_threads(self.threads)
        try:
            yield from Trial(self, run)
            if self.checkpoints.root is None:  # out of the driver's reach
                self.checkpoints.delete(run.name)
        finally:
            if torch.cuda.is_initialized():  # a reused actor hands its memory back to the card's other trials
                gc.collect()
                torch.cuda.empty_cache()


class Trial:
    """Iterating over a trial runs it. The last report is `complete` or `diverged`."""

    def __init__(self, task: Task, run: Run) -> None:
        self.task = task
        self.run = replace(run, state="running", step=0, seconds=0.0, curves={}, error="")
        self.process = Process(run.operator, task.spectrum)
        self.trainer = Trainer(task.images, self.process, task.settings, run.seed, torch.device(task.device))
        self.team = self.trainer.team
        self.clock = self.saved_at = time.monotonic()
        # The first worker's checkpoint goes to all, since they may share no disk.
        if saved := self.team.gather(task.checkpoints.read(run.name) if self.team.leads else None)[0]:
            self._restore(saved)

    def __iter__(self) -> Iterator[Report]:
        try:
            yield from (r for r in self._train_and_score() if self.team.leads or r.run.state != "running")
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
                if stop < steps:
                    yield Report(self.run, samples_png)
        weights = self.trainer.average.weights() if self.run.role == "train" else None
        yield Report(replace(self.run, state="complete"), samples_png, weights)

    def _train_until(self, stop: int) -> None:
        count = stop - self.trainer.steps_done
        total = sum((self.trainer.step() for _ in range(count)), torch.zeros((), device=self.trainer.device))
        loss = float(self.team.mean(total)) / count
        self.run = replace(self.run, step=stop)
        if not math.isfinite(loss):
            raise Diverged("the loss is not finite")
        self._record({"loss": loss})
        if self.team.leads and self.clock - self.saved_at >= self.task.settings.run.checkpoint_seconds:
            self._save()

    def _score(self) -> bytes:
        shares = self.team.gather(self._sample_own_share())
        if None in shares:
            raise Diverged("the samples are not finite")
        batches = [batch for turn in zip_longest(*shares) for batch in turn if batch]  # type: ignore[arg-type]
        samples, features = (torch.cat(parts).to(self.trainer.device) for parts in zip(*batches, strict=True))
        snr = self.process.schedule.worst_final_snr(self.task.spectrum.power, self.process.weights())
        self._record(self.task.scorer.score(samples, features) | {"worst_final_snr": snr})
        return grid_png(samples)

    def _sample_own_share(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """(Images, features) batches, or None: raising here would leave the other workers waiting."""
        task = self.task
        drawn = self.trainer.average.batches(
            task.settings.eval.samples, self.run.seed, task.sampler_steps, self.team.share
        )
        try:
            return [(batch.cpu(), task.scorer.network.features(batch, batch.device).cpu()) for batch in drawn]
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
        self.task.checkpoints.write(self.run.name, save(self.trainer.state() | {"progress": as_tensor}))
        self.saved_at = self.clock

    def _restore(self, saved: bytes) -> None:
        tensors = load(saved)
        progress = json.loads(tensors["progress"].numpy().tobytes())
        self.trainer.restore(tensors)
        step = self.trainer.steps_done
        self.run = replace(self.run, step=step, curves=progress["curves"], seconds=progress["seconds"])
        self._record({"resumed_at_step": step})
