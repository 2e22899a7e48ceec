"""How many trials run at once, and what each of their workers gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from freqdiff.errors import InputError
from freqdiff.runtime.cluster import AUTO, Node
from freqdiff.settings.sections import RunSettings
from freqdiff.system import usable_cores, usable_memory
from freqdiff.terminal import counted

MOST_CPU_TRIALS_A_NODE = 8  # A job seldom has more runs ready at once.
BYTES_A_WORKER = 2 * 2**30


def this_machine(device: str = "auto") -> Node:
    """Return the cores, GPUs and memory that this process may use. Refuse a GPU that torch cannot run on."""
    import torch

    from freqdiff.training.card import card_problem

    if device != "cpu" and (problem := card_problem()):
        raise InputError(f"{problem} To do without the GPU, pass --set run.device=cpu.")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Node(usable_cores(), gpus, usable_memory())


@dataclass(frozen=True)
class Placement:
    hosts: Sequence[Node]  # the nodes that take trials, with only the cores and GPUs that trials may use
    settings: RunSettings
    address: str | None = None  # the cluster's address, or None for this machine

    @classmethod
    def on(cls, nodes: Sequence[Node], settings: RunSettings, address: str | None = None) -> Self:
        """Place trials on these nodes, or raise InputError if the nodes can never meet the settings."""
        where = "the cluster" if address else "this machine"
        usable = [
            replace(node, cores=min(node.cores, settings.cores or node.cores)) for node in nodes if node.cores
        ]
        with_gpus = [node for node in usable if node.gpus and settings.device != "cpu"]
        if settings.device == "cuda" and not with_gpus:
            raise InputError(
                f"run.device is cuda, but {where} has no GPU and can get none: set run.device=cpu."
            )
        if not usable:
            raise InputError(
                f"{where} offers no CPU to trials and can get none: add a worker, or pass --local."
            )
        placement = cls(with_gpus or [replace(node, gpus=0) for node in usable], settings, address)
        if placement._room < settings.workers:
            unit = "GPU" if with_gpus else "core"
            raise InputError(
                f"--workers {settings.workers} needs a {unit} each, but {where} has {placement._room}."
            )
        return placement

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.hosts)

    @property
    def worker_nodes(self) -> int:
        """Return how many machines the trials fill."""
        return min(
            len(self.hosts), math.ceil(self.slots * self.settings.workers / self._workers_on(self.hosts[0]))
        )

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def slots(self) -> int:
        """Return how many trials run at once."""
        return min(self._room // self.settings.workers, self.settings.parallel or self._room)

    @property
    def threads(self) -> int:
        busy = self.slots * self.settings.workers
        return min(node.cores // min(self._workers_on(node), busy) for node in self.hosts)

    @property
    def trials_per_gpu(self) -> int:
        if self.settings.workers > 1:  # NCCL cannot put two ranks on one GPU.
            return 1
        return min(self.settings.trials_per_gpu, math.ceil((self.settings.parallel or 1e9) / self.gpus))

    @property
    def resources(self) -> dict[str, float]:
        """Return what one worker asks Ray for. The GPU share is rounded down, so that the shares fit."""
        return {"CPU": self.threads} | ({"GPU": 1000 // self.trials_per_gpu / 1000} if self.gpus else {})

    def slots_for(self, runs: int) -> int:
        """Return the slots to start for `runs` at a time. Ray fills each card before it uses the next."""
        return min(self.slots, runs * (self.trials_per_gpu if self.gpus else 1))

    def sharing(self, runs: int) -> int:
        """Return how many trials share the busiest card when `runs` are spread over the cards."""
        return math.ceil(min(runs, self.slots) * self.settings.workers / self.gpus) if self.gpus else 1

    def changed(self, **settings: int) -> Self:
        return replace(self, settings=self.settings.model_copy(update=settings))

    def __str__(self) -> str:
        cluster = "this Ray cluster" if self.address == AUTO else f"the Ray cluster at {self.address}"
        place = f"{cluster}, up to " if self.address else "this machine, "
        cores = sum(node.cores for node in self.hosts)
        text = place + (counted(self.gpus, "GPU") if self.gpus else counted(cores, "CPU core"))
        each = (
            f"up to {self.trials_per_gpu} a GPU" if self.gpus else f"{counted(self.threads, 'thread')} each"
        )
        each_run = f" of {self.settings.workers} workers" if self.settings.workers > 1 else ""
        return f"{text}: {counted(self.slots, 'run')}{each_run} at a time, {each}"

    @property
    def _room(self) -> int:
        return sum(map(self._workers_on, self.hosts))

    def _workers_on(self, node: Node) -> int:
        if node.gpus:
            return min(node.gpus * self.trials_per_gpu, node.cores)
        unasked = max(1, int(min(MOST_CPU_TRIALS_A_NODE, node.memory_bytes / BYTES_A_WORKER)))
        return min(node.cores, (self.settings.parallel or unasked) * self.settings.workers)
