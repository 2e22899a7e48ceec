"""What runs in Ray's workers: one trial, in the Tune actor itself or under Ray Train."""

import errno
import pickle
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from textwrap import shorten
from typing import Any, Literal, Self

import ray
from ray import tune
from ray.util.queue import Queue

from freqdiff.processes import collect_garbage_rarely
from freqdiff.training.run import Report, Run

# cuBLAS and cuDNN report a full card as plain RuntimeErrors.
GPU_MEMORY_SIGNS = "OutOfMemoryError: CUDA", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"
LOST_PEER_SIGNS = "closed by peer", "reset by peer", "NCCL"


@dataclass(frozen=True)
class Crash:
    """A trial raised an error."""

    message: str
    cause: Literal["gpu_memory", "disk", "other"]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        message = shorten(f"{type(error).__name__}: {error}", 300)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(message, "disk")
        return cls(message, "gpu_memory" if any(sign in message for sign in GPU_MEMORY_SIGNS) else "other")


@dataclass(frozen=True)
class Launch:
    """What every trial of one Tune experiment needs. The task is in the object store, once a node."""

    task: ray.ObjectRef
    mailbox: Queue
    uses_train: bool
    workers: int
    resources: dict[str, float]
    scratch: str
    on_cluster: bool


def tune_trial(config: dict[str, Any], launch: Launch) -> None:
    ending = (_under_train if launch.uses_train else _inline)(launch, config["run"])
    tune.report({"ending": ending})
    if isinstance(ending, Crash):
        raise RuntimeError(ending.message)  # retires the actor: after a CUDA error its process is of no use


def _work(launch: Launch, run: Run) -> Report:
    """Progress goes by mailbox, since `tune.report` would make the trial wait for the driver."""
    collect_garbage_rarely()
    for report in ray.get(launch.task).trial(run):
        if report.run.state == "running":
            launch.mailbox.put(pickle.dumps(report))  # as bytes, so the mailbox need not import our code
    return report


def _inline(launch: Launch, run: Run) -> Report | Crash:
    try:
        return _one_thread().submit(_work, launch, run).result()
    except Exception as error:
        traceback.print_exc()
        return Crash.of(error)


@cache
def _one_thread() -> ThreadPoolExecutor:
    """A reused actor gives each trial a new thread, but torch keeps its CUDA graphs with the first."""
    return ThreadPoolExecutor(1)


def _under_train(launch: Launch, run: Run) -> Report | Crash:
    from ray.train import RunConfig, ScalingConfig, WorkerGroupError
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.train.v2._internal.exceptions import RayTrainError

    from freqdiff.runtime.loopback_backend import LoopbackConfig

    name, use_gpu = f"{run.name}-{uuid.uuid4().hex[:8]}", "GPU" in launch.resources
    private = LoopbackConfig("nccl" if use_gpu else "gloo", meeting_file=f"{launch.scratch}/{name}.meeting")
    trainer = TorchTrainer(
        partial(_work, launch, run),
        torch_config=TorchConfig() if launch.on_cluster and launch.workers > 1 else private,
        scaling_config=ScalingConfig(
            num_workers=launch.workers, use_gpu=use_gpu, resources_per_worker=launch.resources
        ),
        run_config=RunConfig(name=name, storage_path=launch.scratch),
    )
    try:
        return trainer.fit().return_value
    except WorkerGroupError as error:
        for failure in error.worker_failures.values():
            if not isinstance(failure, RayTrainError) and not any(s in str(failure) for s in LOST_PEER_SIGNS):
                return Crash.of(failure)
        raise  # a worker died: the driver gives the run another attempt
