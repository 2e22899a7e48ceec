"""Ray Train without its own process group, whose store listens on every interface even for one worker."""

from dataclasses import dataclass
from typing import Any

import ray.train
import torch.distributed
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


class _FileRendezvous(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: "LoopbackConfig") -> None:
        if len(worker_group) > 1:
            worker_group.execute(_meet, backend_config.backend, backend_config.meeting_file)


@dataclass
class LoopbackConfig(TorchConfig):
    """One worker needs no group. Several on one machine find each other through a file."""

    meeting_file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous


def _meet(backend: str, meeting_file: str) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.distributed.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=size)
