"""The workers that share one trial. A team of one talks to nobody."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, size: int) -> Self:
        return cls(dist.get_rank() if size > 1 else 0, size)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.size)

    def mean(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value / self.size

    def gather(self, value: Value) -> list[Value]:
        """Every worker's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
