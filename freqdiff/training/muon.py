"""Muon (Jordan et al., 2024): momentum, orthogonalised, for a network's weight matrices."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9


class Muon(torch.optim.Optimizer):
    """torch's own takes no convolutions and works in bf16, which most CPUs only emulate."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        by_shape = defaultdict(list)  # equal shapes share their matrix products
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2)
            momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 1 - MOMENTUM)
            update = orthogonalise(gradient.lerp(momentum, MOMENTUM))
            rate = group["lr"] * max(1, update.shape[1] / update.shape[2]) ** 0.5
            torch._foreach_add_(weights, list(update.reshape(-1, *weights[0].shape)), alpha=-rate)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of (N, rows, columns) `matrices` near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
