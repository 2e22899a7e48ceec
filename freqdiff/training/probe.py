"""The probe: a few real steps and a small evaluation, which show what a job's runs will need."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

import numpy as np
import torch

from freqdiff.data.spectrum import Spectrum
from freqdiff.errors import Diverged
from freqdiff.metrics.extractors import Extractor
from freqdiff.noise.families import White
from freqdiff.settings.presets import override
from freqdiff.settings.sections import Settings
from freqdiff.training.blueprint import Blueprint
from freqdiff.training.card import CompilerFailed, compile_problem
from freqdiff.training.graph import WARM_UP_STEPS
from freqdiff.training.model import new_process
from freqdiff.training.trainer import DistributedContext, Trainer

PROBE_IMAGES = 256
UNTIMED_STEPS = {"cpu": 1, "cuda": WARM_UP_STEPS + 1}  # On a GPU, these compile and capture the graph.
TIMED_SECONDS = 1.0
SAMPLER_STEPS = 3
# On a CPU, a batch that takes this long is large enough to scale from, and a whole one might take minutes.
LONG_ENOUGH_SECONDS = 0.25
CONTEXT_BYTES = 2**30  # what CUDA and its libraries hold in each process, outside torch's allocator
USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Pace:
    """The seconds that each part of a run takes, and how many runs a card can hold."""

    set_up: float  # for building the network and optimiser
    step: float
    sampler_step: float  # for one image, with both of the network's calls under guidance
    features: float  # for one image
    trials_that_fit: int | None = None  # on one card

    @classmethod
    def mean(cls, paces: Sequence[Self]) -> Self:
        times = "set_up", "step", "sampler_step", "features"
        return replace(paces[0], **{name: fmean(getattr(pace, name) for pace in paces) for name in times})  # type: ignore[arg-type]

    def run_seconds(self, settings: Settings, split: str) -> float:
        scoring, tested = settings.eval, split == "test"
        image = self.sampler_step * (scoring.confirmation_steps if tested else scoring.steps) + self.features
        evaluations = 1 if tested else settings.run.evaluations
        evaluating = evaluations * scoring.samples * image / settings.run.workers
        return self.set_up + settings.train.steps * self.step + evaluating


@dataclass(frozen=True)
class Probe:
    images: np.ndarray  # the first few of the set
    labels: np.ndarray | None
    set_bytes: int  # the size of the whole set, which a trial keeps on its card
    spectrum: Spectrum
    extractor: Extractor
    settings: Settings
    blueprint: Blueprint
    device: str
    threads: int

    def __call__(self) -> Pace:
        torch.set_num_threads(self.threads)
        try:
            with torch.random.fork_rng(
                devices=[torch.cuda.current_device()] if self.device == "cuda" else []
            ):
                return self._on_a_card() if self.device == "cuda" else self._timed()
        finally:
            _free_gpu_memory()

    def _on_a_card(self) -> Pace:
        if self.settings.run.compile:
            # Workers check alone, so that one whose compiler fails leaves no other waiting for its gradients.
            alone = {"run.workers": 1, "train.batch": self.settings.train.batch // self.settings.run.workers}
            if problem := compile_problem(lambda compiled: self._trainer(alone | {"run.compile": compiled})):
                raise CompilerFailed(problem)
        _free_gpu_memory()
        torch.cuda.reset_peak_memory_stats()
        pace = self._timed()
        # An evaluation keeps all of its samples on the card, beside the whole set.
        images = self.set_bytes + self.settings.eval.samples * self.images[0].nbytes
        needed = torch.cuda.max_memory_reserved() + images + CONTEXT_BYTES
        room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() + CONTEXT_BYTES
        return replace(pace, trials_that_fit=max(1, int(USABLE_MEMORY * room / needed)))

    def _timed(self) -> Pace:
        train, workers = self.settings.train, self.settings.run.workers
        step = train.batch / workers * self._an_image(self._step_seconds, train.batch // workers)
        _free_gpu_memory()
        trainers: list[Trainer] = []
        set_up = self._seconds(lambda: trainers.append(self._trainer({})))
        # The trainer stays alive through the evaluation, as a trial's does, so that the peak memory is real.
        self._steps(trainers[0], UNTIMED_STEPS["cuda"] if self.device == "cuda" else 0)

        def sample(count: int) -> None:
            with suppress(Diverged):
                list(trainers[0].ema.batches(count, 0, SAMPLER_STEPS))

        def describe(count: int) -> None:
            self.extractor.features(self.images[:count], torch.device(self.device))

        samples = self.settings.eval.samples
        batch = min(samples, trainers[0].ema.batch_size)
        sampling = self._an_image(partial(self._warm_seconds, sample), batch)
        features = self._an_image(partial(self._warm_seconds, describe), min(samples, len(self.images)))
        self._score_a_few()
        return Pace(set_up, step, sampling / SAMPLER_STEPS, features)

    def _score_a_few(self) -> None:
        """Try the device's linear algebra, which would otherwise first run at the end of a trial."""
        from freqdiff.metrics.distances import fid

        features = torch.randn(2, 16, 8, dtype=torch.float64, device=self.device)
        fid(*features)

    def _an_image(self, seconds_for: Callable[[int], float], batch: int) -> float:
        """Return the seconds for one image of a batch. On a CPU, the batch grows only until it is slow."""
        count = batch if self.device == "cuda" else min(batch, 4)
        while (seconds := seconds_for(count)) < LONG_ENOUGH_SECONDS and count < batch:
            count = min(4 * count, batch)
        return seconds / count

    def _step_seconds(self, share: int) -> float:
        trainer = self._trainer({"train.batch": share * self.settings.run.workers})
        self._steps(trainer, UNTIMED_STEPS[self.device])
        first = self._seconds(trainer.step)
        if share * self.settings.run.workers < self.settings.train.batch:
            return first
        more = int(min(TIMED_SECONDS / first, self.settings.train.steps / 20))
        return self._seconds(partial(self._steps, trainer, more)) / more if more else first

    def _warm_seconds(self, work: Callable[[int], None], count: int) -> float:
        work(count if self.device == "cuda" else 1)
        return self._seconds(partial(work, count))

    def _seconds(self, work: Callable[[], object]) -> float:
        """Time `work`. All workers get the slowest one's time, so that they make the same choices."""
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        started = time.perf_counter()
        work()
        wait()
        return max(self._distributed.gather(time.perf_counter() - started))

    @staticmethod
    def _steps(trainer: Trainer, count: int) -> None:
        for _ in range(count):
            trainer.step()

    def _trainer(self, changes: dict[str, int]) -> Trainer:
        settings = override(self.settings, changes)
        process = new_process(settings, White(), self.spectrum, self.images.dtype == np.uint8)
        device = torch.device(self.device)
        return Trainer(self.images, process, settings, 0, device, self.blueprint, self.labels)

    @property
    def _distributed(self) -> DistributedContext:
        return DistributedContext.of(self.settings.run.workers)


def _free_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
