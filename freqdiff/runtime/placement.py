"""How many trials run at once, and what each one gets."""

import math
from dataclasses import dataclass, replace
from typing import Self

import joblib
import psutil
import torch

from freqdiff.errors import InputError
from freqdiff.settings.sections import RunSettings

MOST_CPU_TRIALS = 8  # with more at once, most trials are chosen before any result is known
BYTES_A_TRIAL = 2 * 2**30


def choose_device(wanted: str) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("run.device is cuda, but torch sees no GPU here: set run.device=cpu.")
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def usable_cores(settings: RunSettings) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    return min(settings.cores or math.inf, joblib.cpu_count(only_physical_cores=True))


@dataclass(frozen=True)
class Placement:
    cores: int
    gpus: int
    slots: int

    @classmethod
    def on_this_machine(cls, settings: RunSettings) -> Self:
        gpus = torch.cuda.device_count() if choose_device(settings.device) == "cuda" else 0
        return cls.sharing(usable_cores(settings), gpus, psutil.virtual_memory().total, settings)

    @classmethod
    def sharing(cls, cores: int, gpus: int, memory_bytes: int, settings: RunSettings) -> Self:
        wanted = settings.parallel or min(MOST_CPU_TRIALS, max(1, memory_bytes // BYTES_A_TRIAL))
        if gpus:
            wanted = min(settings.parallel or math.inf, gpus * settings.trials_per_gpu)
        return cls(cores, gpus, min(wanted, cores))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def threads(self) -> int:
        return self.cores // self.slots

    @property
    def trials_per_gpu(self) -> int:
        return math.ceil(self.slots / self.gpus) if self.gpus else 0

    @property
    def resources(self) -> dict[str, float]:
        """What one trial asks Ray for. The GPU share is rounded down, so that the shares fit."""
        return {"CPU": self.threads} | ({"GPU": 1000 // self.trials_per_gpu / 1000} if self.gpus else {})

    def with_fewer_trials_per_gpu(self) -> Self | None:
        if self.trials_per_gpu <= 1:
            return None
        return replace(self, slots=self.gpus * (self.trials_per_gpu - 1))

    def __str__(self) -> str:
        if self.gpus:
            return (
                f"{self.gpus} GPU{'s' * (self.gpus > 1)}, {self.slots} at a time, {self.trials_per_gpu} a GPU"
            )
        return f"CPU, {self.slots} at a time, {self.threads} of {self.cores} cores each"
