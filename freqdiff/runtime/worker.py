"""What runs in a Ray Train worker: one trial after another, until the dispatcher has no more."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch.distributed
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from freqdiff.runtime.crash import Crash
from freqdiff.system import keep_freed_memory
from freqdiff.training.card import card_problem
from freqdiff.training.records import Report


def serve(dispatcher: Any, slot: str) -> None:
    """Train's loop. It stays on one thread, as CUDA graphs require."""
    keep_freed_memory()
    context, gpus = ray.train.get_context(), ray.get_gpu_ids()
    rank, alone = context.get_world_rank(), context.get_world_size() == 1
    card = f"{ray.get_runtime_context().get_node_id()} {gpus}" if gpus else slot
    problem = card_problem() if gpus else None
    while work := ray.get(dispatcher.take.remote(slot, rank, card)):
        [task], run = work
        try:
            ending = Crash(problem, "card") if problem else _perform(dispatcher, task, run)
        except Exception as error:
            traceback.print_exc()
            # After an error, a CUDA context may be unusable, and the other workers may wait for this one.
            last = bool(gpus) or not alone
            ray.get(dispatcher.finish.remote(slot, pickle.dumps(Crash.of(error)), last))
            if last:
                raise
        else:
            if rank == 0:
                ray.get(dispatcher.finish.remote(slot, pickle.dumps(ending), False))


def _perform(dispatcher: Any, shared: ray.ObjectRef, pickled_run: bytes | None) -> Any:
    """Return a trial's last report, or what a function returns."""
    workdir, task = ray.get(shared)
    if pickled_run is None:
        with workdir.entered(send=lambda file: None):
            return task()
    run = pickle.loads(pickled_run)

    def post(report: Report) -> None:
        ray.get(dispatcher.report.remote(pickle.dumps(report)))

    with workdir.entered(lambda file: post(Report(run, file=file))):
        for report in task.trial(run):
            if report.run.state == "running":
                post(report)
    return report


def process_group(on_gpus: bool, meeting_file: str | None) -> TorchConfig:
    """Return how a slot's workers find each other: through a file on one machine, or else Train's way."""
    backend = "nccl" if on_gpus else "gloo"
    return LoopbackConfig(backend, meeting_file=meeting_file) if meeting_file else TorchConfig(backend)


class _FileRendezvous(Backend):
    """Replaces Ray Train's process group, whose store listens on every interface."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: "LoopbackConfig") -> None:
        worker_group.execute(_meet, backend_config.backend, backend_config.meeting_file)


@dataclass
class LoopbackConfig(TorchConfig):
    meeting_file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous


def _meet(backend: str, meeting_file: str) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.distributed.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=size)
