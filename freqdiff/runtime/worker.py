"""What runs in Ray's workers: one trial, in the Tune actor itself or under Ray Train."""

import errno
import gc
import pickle
import traceback
import uuid
from dataclasses import dataclass
from functools import partial
from textwrap import shorten
from typing import Any, Literal

import ray
import torch
from ray import tune
from ray.util.queue import Queue

from freqdiff.processes import collect_garbage_rarely
from freqdiff.training.run import Report, Run


@dataclass(frozen=True)
class Crash:
    """A trial raised an error."""

    message: str
    cause: Literal["gpu_memory", "disk", "other"]


@dataclass(frozen=True)
class Launch:
    """What every trial of one Tune experiment needs. The task is in the object store, once a node."""

    task: ray.ObjectRef
    mailbox: Queue
    launcher: str
    resources: dict[str, float]
    scratch: str


def tune_trial(config: dict[str, Any], launch: Launch) -> None:
    ending = (_under_train if launch.launcher == "train" else _work)(launch, config["run"])
    tune.report({"ending": ending})
    if isinstance(ending, Crash):
        raise RuntimeError(ending.message)  # retires the actor: after a CUDA error its process is of no use


def _work(launch: Launch, run: Run) -> Report | Crash:
    """Progress goes by mailbox, since `tune.report` would make the trial wait for the driver."""
    collect_garbage_rarely()
    try:
        torch.set_num_threads(int(launch.resources["CPU"]))
        for report in ray.get(launch.task).trial(run):
            if report.run.state == "running":
                launch.mailbox.put(pickle.dumps(report))  # as bytes, so the mailbox need not import torch
        return report
    except Exception as error:
        traceback.print_exc()
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        # cuBLAS and cuDNN report a full card as plain RuntimeErrors.
        crowded = isinstance(error, torch.OutOfMemoryError) or any(
            sign in str(error) for sign in ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
        )
        message = shorten(f"{type(error).__name__}: {error}", 300)
        return Crash(message, "disk" if full else "gpu_memory" if crowded else "other")
    finally:
        if torch.cuda.is_initialized():  # a reused actor hands its memory back to the card's other trials
            gc.collect()
            torch.cuda.empty_cache()


def _under_train(launch: Launch, run: Run) -> Report | Crash:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from freqdiff.runtime.lone_worker import LoneWorkerConfig

    scaling = ScalingConfig(
        num_workers=1, use_gpu="GPU" in launch.resources, resources_per_worker=launch.resources
    )
    trainer = TorchTrainer(
        partial(_work, launch, run),
        torch_config=LoneWorkerConfig(),
        scaling_config=scaling,
        run_config=RunConfig(name=f"{run.name}-{uuid.uuid4().hex[:8]}", storage_path=launch.scratch),
    )
    return trainer.fit().return_value
