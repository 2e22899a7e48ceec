"""Calling a network, eagerly or compiled. All the trials of a process share one compilation."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from freqdiff.training.precision import mixed_precision

# A CPU has no entry, because compiling costs a minute there and gains nothing.
BACKENDS: dict[str, Any] = {"cuda": "inductor"}
# Each network and batch size that a long-lived worker meets is one compilation, and dynamo fails after 8.
MOST_COMPILATIONS = 256


class NetworkCall(nn.Module):
    """Calls the network under autocast, as a module so that DDP wraps the compiled call, not the reverse.

    With `compiled_batch`, the call is compiled for that many images, and smaller batches are padded to it.
    The operator and the recipe act outside this call, so they never cause another compilation.
    """

    def __init__(self, network: nn.Module, compiled_batch: int | None = None) -> None:
        super().__init__()
        self.network, self.compiled_batch = network, compiled_batch

    def forward(self, x: Tensor, *conditions: Tensor) -> Tensor:
        """`conditions` are the images' times, and then their labels if the network takes any."""
        with mixed_precision(x.device):
            if self.compiled_batch is None:
                return self.network(x, *conditions)
            call = _compiled_call(BACKENDS[x.device.type])
            # DDP optimisation would split the compiled graph at every gradient bucket.
            with torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS, optimize_ddp=False):
                answer = call(self.network, *(_padded(v, self.compiled_batch) for v in (x, *conditions)))
            return answer[: len(x)]


def _padded(batch: Tensor, length: int) -> Tensor:
    """Copy `batch` into `length` rows. A full batch is copied too, since other strides would recompile."""
    padded = batch.new_zeros(length, *batch.shape[1:])
    padded[: len(batch)] = batch
    return padded


def _call(network: nn.Module, *inputs: Tensor) -> Tensor:
    return network(*inputs)


@cache
def _compiled_call(backend: Any) -> Callable[..., Tensor]:
    # The compiler's own CUDA graphs stay off. They cannot be nested in the step's, nor accumulate gradients.
    return torch.compile(_call, backend=backend, fullgraph=True, dynamic=False)
