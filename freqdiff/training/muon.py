"""Muon (Jordan et al., 2024): momentum, orthogonalised, for a network's weight matrices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

MOMENTUM = 0.8
LINEAR_MAPS = nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention


def matrices_of(network: nn.Module) -> set[Tensor]:
    """Return the weights that Muon suits. The rows of an embedding are unrelated, so it is not one."""

    def weights_of(kinds: type | tuple[type, ...]) -> set[Tensor]:
        layers = (layer for layer in network.modules() if isinstance(layer, kinds))
        return {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1}

    return weights_of(LINEAR_MAPS) - weights_of(nn.Embedding)


class Muon(torch.optim.Optimizer):
    """Muon that also takes convolutions. torch's version does not, and uses bf16, which most CPUs emulate."""

    # As for torch's fused Adam, a loss scaler sets this on the device: 1 skips the step, and 0 takes it.
    found_inf: Tensor | None = None

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        by_shape = defaultdict(list)  # Weights of equal shape are batched into one matrix product.
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        directions = []
        for group in self.param_groups:
            weights = group["params"]
            # A weight that the network did not use has no gradient.
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            gradient = torch.stack(gradients).flatten(2)
            state = self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            if self.found_inf is None:
                state["momentum"].lerp_(gradient, 1 - MOMENTUM)
            else:
                gradient.masked_fill_(self.found_inf.bool(), 0)
                state["momentum"].lerp_(gradient, (1 - MOMENTUM) * (1 - self.found_inf))
            directions.append(gradient.lerp_(state["momentum"], MOMENTUM))
        for group, update in zip(self.param_groups, orthogonalise(directions), strict=True):
            weights = group["params"]
            rate = group["lr"] * max(1, update.shape[1] / update.shape[2]) ** 0.5
            if self.found_inf is not None:
                rate = rate * (1 - self.found_inf)
            if isinstance(rate, Tensor):  # As `alpha`, a rate on the device would be read back.
                update, rate = update * rate, 1
            torch._foreach_add_(weights, update.reshape(-1, *weights[0].shape).unbind(), alpha=-rate)


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Push the singular values of each (N, rows, columns) stack near 1."""
    tall = [stack.shape[1] > stack.shape[2] for stack in stacks]
    wide = [stack.mT if turned else stack for stack, turned in zip(stacks, tall, strict=True)]
    for rows in {stack.shape[1] for stack in wide}:
        alike = [index for index, stack in enumerate(wide) if stack.shape[1] == rows]
        grams = [torch.bmm(wide[index], wide[index].mT) for index in alike]
        factors = _whitening(torch.cat(grams)).split([len(gram) for gram in grams])
        for index, factor in zip(alike, factors, strict=True):
            wide[index] = torch.bmm(factor, wide[index])
    return [stack.mT if turned else stack for stack, turned in zip(wide, tall, strict=True)]


def _whitening(gram: Tensor) -> Tensor:
    """Return Q such that QX is X after five Newton-Schulz steps, from only the much smaller `gram` = XXᵀ."""
    norm = gram.diagonal(dim1=1, dim2=2).sum(1).sqrt().view(-1, 1, 1) + 1e-7
    identity = torch.eye(gram.shape[1], device=gram.device)
    gram, factor = gram / norm**2, identity / norm
    for _ in range(5):
        step = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445)
        gram, factor = step.bmm(gram).bmm(step), step.bmm(factor)
    return factor
