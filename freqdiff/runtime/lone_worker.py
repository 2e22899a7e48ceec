"""Ray Train without a process group, whose store listens on every interface even for one worker."""

from dataclasses import dataclass

from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class LoneWorkerConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return Backend
