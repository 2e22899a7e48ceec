"""A user's own torch network, built by the function that `own.network` names."""

import copy
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from freqdiff.diffusion.process import Process
from freqdiff.errors import InputError
from freqdiff.system import as_a_guest
from freqdiff.user_code import UserFunction


class OwnNetwork(nn.Module):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, x: Tensor, t: Tensor, *labels: Tensor) -> Tensor:
        answer = self.module(x.contiguous(), t, *labels)
        if not isinstance(answer, Tensor):
            answer = getattr(answer, "sample", answer)  # diffusers' models wrap their output.
        if not isinstance(answer, Tensor) or answer.shape != x.shape:
            found = tuple(answer.shape) if isinstance(answer, Tensor) else f"a {type(answer).__name__}"
            raise InputError(
                f"the network of {self.name} should return a tensor of its input's shape, "
                f"{tuple(x.shape)}, not {found}."
            )
        return answer


def own_network(code: UserFunction, shape: Sequence[int], classes: int, seed: int) -> OwnNetwork:
    """Call the user's function with the global generators seeded, and put those back afterwards."""
    with as_a_guest():
        function = code.function  # The file runs only once, so its own draws must come before the seeding.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            # The function may return the same object each time, which one trial would train for the next.
            module = copy.deepcopy(function(tuple(shape), classes))
        except (Exception, SystemExit) as error:
            raise InputError(f"{code.failure(error)} (called with {tuple(shape)} and {classes})") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{code} should return a torch.nn.Module, not a {type(module).__name__}.")
    _require_trainable(module, code)
    return OwnNetwork(module, str(code)).train()


def _require_trainable(module: nn.Module, code: UserFunction) -> None:
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    if not trained:
        raise InputError(f"the network of {code} has no parameter to train.")
    for name, weight in trained.items():
        if nn.parameter.is_lazy(weight):
            raise InputError(f"the network of {code} has no size for {name}: call it once, then return it.")
        if weight.dtype != torch.float32:
            raise InputError(
                f"the network of {code} has {name} in {weight.dtype}: keep trained weights in float32. "
                "A GPU computes in half precision by itself."
            )
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"the network of {code} cannot be saved, since its {name} is not a tensor.")


@as_a_guest()
def try_out(network: nn.Module, code: UserFunction, process: Process, last_label: int | None) -> None:
    """Call the network on the CPU as training and then sampling do, and refuse it if it fails."""
    diffusion, timesteps = process.on("cpu"), process.training_timesteps()
    shape = tuple(process.spectrum.mean.shape)

    def predict(x: Tensor, t: Tensor) -> Tensor:
        return network(x, t) if last_label is None else network(x, t, torch.full((len(x),), last_label))

    def loss(t: Tensor) -> Tensor:
        return diffusion.loss(predict, torch.rand(len(t), *shape), torch.randn(len(t), *shape), t)

    try:
        with torch.enable_grad():
            (first := loss(timesteps[[0, -1]])).backward()
        with torch.no_grad():
            network.eval()
            loss(timesteps[:1])
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        given = "x and t" if last_label is None else f"x, t and labels up to {last_label}"
        raise InputError(
            f"{code.failure(error)} (its network was called with {given}, for images of {shape})"
        ) from error
    if not first.isfinite():
        raise InputError(f"the network of {code} returns values that are not finite before any training.")
