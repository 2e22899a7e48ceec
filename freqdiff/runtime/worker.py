"""What runs in Ray's workers: one trial, in the Tune actor itself or under Ray Train."""

import os
import pickle
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import ray
import ray.train
import torch.distributed
from ray import tune
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue

from freqdiff.runtime.pool import Crash, Workdir
from freqdiff.system import collect_garbage_rarely, keep_freed_memory
from freqdiff.training.records import Report, Run


@dataclass(frozen=True)
class Launch:
    """What every trial of a Tune experiment needs. Ray's object store keeps one copy of the task a node."""

    task: ray.ObjectRef
    mailbox: Queue
    uses_train: bool
    workers: int
    resources: dict[str, float]
    scratch: str
    on_cluster: bool
    workdir: Workdir


def tune_trial(config: dict[str, Any], launch: Launch) -> None:
    ending = (_under_train if launch.uses_train else _inline)(launch, config["run"])
    tune.report({"ending": ending})
    if isinstance(ending, Crash):
        # Raising retires the actor, whose process is unusable after a CUDA error.
        raise RuntimeError(ending.message)


def _work(launch: Launch, run: Run) -> Report:
    """Run the trial and return its last report. Progress goes by mailbox, since `tune.report` blocks."""
    collect_garbage_rarely()
    keep_freed_memory()

    def post(report: Report) -> None:
        launch.mailbox.put(pickle.dumps(report))  # Sending bytes spares the mailbox from importing freqdiff.

    with launch.workdir.entered(lambda file: post(Report(run, file=file))):
        for report in ray.get(launch.task).trial(run):
            if report.run.state == "running":
                post(report)
    return report


def _inline(launch: Launch, run: Run) -> Report | Crash:
    try:
        return _one_thread().submit(_work, launch, run).result()
    except Exception as error:
        traceback.print_exc()
        return Crash.of(error)


@cache
def _one_thread() -> ThreadPoolExecutor:
    """Return the one thread for all trials. Tune gives each a new one, but CUDA graphs stay in the first."""
    return ThreadPoolExecutor(1)


def _under_train(launch: Launch, run: Run) -> Report | Crash:
    name, use_gpu = f"{run.name}-{uuid.uuid4().hex[:8]}", "GPU" in launch.resources
    private = LoopbackConfig("nccl" if use_gpu else "gloo", meeting_file=f"{launch.scratch}/{name}.meeting")
    # Train would retry a failed start for ever. The driver counts attempts and limits the wait instead.
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(30 * 24 * 3600)
    trainer = TorchTrainer(
        partial(_work, launch, run),
        torch_config=TorchConfig() if launch.on_cluster and launch.workers > 1 else private,
        scaling_config=ScalingConfig(
            num_workers=launch.workers, use_gpu=use_gpu, resources_per_worker=launch.resources
        ),
        run_config=RunConfig(
            name=name, storage_path=launch.scratch, failure_config=FailureConfig(controller_failure_limit=0)
        ),
    )
    try:
        return trainer.fit().return_value
    except TrainingFailedError as error:
        traceback.print_exc()
        failures = error.worker_failures.values() if isinstance(error, WorkerGroupError) else []
        # When one worker raises, the others report a lost peer. The raised error is the real cause.
        return min(map(Crash.of, failures or [error]), key=lambda crash: crash.cause == "lost")


class _FileRendezvous(Backend):
    """Replaces Ray Train's process group, whose store listens on every interface even for one worker."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: "LoopbackConfig") -> None:
        if len(worker_group) > 1:
            worker_group.execute(_meet, backend_config.backend, backend_config.meeting_file)


@dataclass
class LoopbackConfig(TorchConfig):
    """Makes several workers on one machine meet through a file. A single worker gets no process group."""

    meeting_file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous


def _meet(backend: str, meeting_file: str) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.distributed.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=size)
