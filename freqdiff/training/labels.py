"""The classes of a conditional model, the labels that its samples get, and classifier-free guidance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from textwrap import shorten
from typing import Any, Self

import torch
from torch import Tensor

from freqdiff.diffusion.recipes import Predictor
from freqdiff.errors import InputError
from freqdiff.training.records import derive_seed


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    counts: tuple[int, ...]  # how many training images each class has

    @property
    def null(self) -> int:
        """Return the label that stands for no class. As in DiT, it follows the last class."""
        return len(self.names)

    def label_of(self, name: str | int) -> int:
        trained = [each for each, count in zip(self.names, self.counts, strict=True) if count]
        if str(name) not in trained:
            known = shorten(", ".join(trained), 200)
            raise InputError(f"this model has no class {str(name)!r}: its classes are {known}.")
        return self.names.index(str(name))

    def draw(self, count: int, seed: int) -> Tensor:
        """Return `count` shuffled labels, with each class within one label of its share of the images."""
        generator, total = torch.Generator().manual_seed(derive_seed(seed, "labels")), sum(self.counts)
        places = (torch.arange(count) * total + torch.randint(total, (), generator=generator)) // count
        labels = torch.searchsorted(torch.tensor(self.counts).cumsum(0), places, right=True)
        return labels[torch.randperm(count, generator=generator)]

    def as_json(self) -> dict[str, Any]:
        return {"names": list(self.names), "counts": list(self.counts)}

    @classmethod
    def from_json(cls, content: Mapping[str, Any] | None) -> Self | None:
        return cls(tuple(content["names"]), tuple(content["counts"])) if content else None


def guided(network: Callable[..., Tensor], labels: Tensor, null: int, scale: float) -> Predictor:
    """Classifier-free guidance (Ho and Salimans, 2022): extrapolate from no label to each image's own.

    Every recipe's x̂_0 is affine in the network's output, so guiding the output guides x̂_0 alike.
    """
    nulls = torch.full_like(labels, null)

    def predict(x: Tensor, t: Tensor) -> Tensor:
        if scale in (0, 1):
            return network(x, t, labels if scale else nulls)
        # Two calls, unlike one of twice the batch, need neither more memory nor another compilation.
        return network(x, t, nulls).to(x.dtype).lerp(network(x, t, labels).to(x.dtype), scale)

    return predict
