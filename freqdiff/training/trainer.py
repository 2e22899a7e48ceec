"""The optimisation step, the state that a checkpoint holds, and communication between workers."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from freqdiff.data.bands import BandTransform
from freqdiff.diffusion.process import Process
from freqdiff.settings.sections import Settings, TrainSettings
from freqdiff.training.model import Model, Weights, mixed_precision, new_network
from freqdiff.training.muon import Muon
from freqdiff.training.records import derive_seed

MUON_RATE_OVER_ADAMS = 3

Value = TypeVar("Value")


def call_network(network: nn.Module, x: Tensor, t: Tensor) -> Tensor:
    return network(x, t)


class AutocastWrapper(nn.Module):
    """Calls the network under autocast, as a module so that DDP wraps the compiled call, not the reverse."""

    def __init__(self, network: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        with mixed_precision(x.device):
            return self.call(self.network, x, t)


class Trainer:
    """Trains a network and its EMA. `step` reads nothing back from the device, so a GPU never waits."""

    def __init__(
        self,
        images: np.ndarray,
        process: Process,
        settings: Settings,
        seed: int,
        device: torch.device,
        start: Weights | None = None,
    ) -> None:
        self.steps_done = 0
        self.distributed = DistributedContext.of(settings.run.workers)
        self.settings, self.seed, self.device = settings.train, seed, device
        self.images = _resident(images, device)
        self.transform = BandTransform.of(settings.band, images.shape[2:], device)
        self.diffusion = process.on(device)
        self.timesteps = process.training_timesteps().to(device)
        self.generator = torch.Generator(device)
        self.epoch, self.order = -1, torch.empty(0)

        self.network = new_network(settings, images.shape[1], device, seed, start)
        self.has_dropout = any(isinstance(m, nn.Dropout) and m.p for m in self.network.modules())
        self.ema = Model(copy.deepcopy(self.network).requires_grad_(False).eval(), process, settings)
        self.weights = list(self.network.parameters())
        self.ema_weights = list(self.ema.network.parameters())
        self.optimizers = _optimizers(self.weights, self.settings)
        # The operator and recipe act outside the compiled call, so all operators share one compilation.
        self.compiled = device.type == "cuda" and settings.run.compile
        self.wrapped: nn.Module = AutocastWrapper(
            self.network, _compiled_call() if self.compiled else call_network
        )
        if self.compiled:
            torch.backends.cudnn.benchmark = True
        if self.distributed.world_size > 1:
            # DDP optimisation would split the compiled graph at every gradient bucket.
            torch._dynamo.config.optimize_ddp = False
            self.wrapped = DistributedDataParallel(self.wrapped)

    def step(self) -> Tensor:
        """Train on one batch and return its loss."""
        if self.has_dropout:  # Dropout takes no generator, so the global one is seeded.
            torch.manual_seed(derive_seed(self.seed, "dropout", self.steps_done, self.distributed.rank))
        if self.compiled:  # The call below imports the whole compiler, so eager runs skip it.
            torch.compiler.cudagraph_mark_step_begin()
        loss = self.diffusion.loss(self.wrapped, *self._draw_batch())
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * lr_multiplier(self.steps_done, self.settings)
            optimizer.step()
            optimizer.zero_grad()
        # The EMA decay starts low, or a short run's EMA would mostly hold the random initial weights.
        decay = min(self.settings.ema, (1 + self.steps_done) / (10 + self.steps_done))
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_weights, self.weights, 1 - decay)  # type: ignore[arg-type]
        self.steps_done += 1
        return loss.detach()

    def _draw_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        chosen = self._choose_images()
        generator = self.generator.manual_seed(derive_seed(self.seed, "step", self.steps_done))
        batch, choices, device = self.settings.batch, len(self.timesteps), self.device
        white = torch.randn(batch, *self.images.shape[1:], generator=generator, device=device)
        # Draw one t from each equal slice of its distribution, which steadies a small batch's gradient.
        offsets = torch.randint(choices, (batch,), generator=generator, device=device)
        t = self.timesteps[(torch.arange(batch, device=device) * choices + offsets) // batch]
        # Every worker draws the whole batch and keeps its share, so draws do not depend on the worker count.
        chosen, white, t = (values[self.distributed.share] for values in (chosen, white, t))
        return self.transform(self.images[chosen], chosen), white, t

    def _choose_images(self) -> Tensor:
        """Return the batch's indices from shuffled epochs, so a short run sees all images about equally."""
        count, batch = len(self.images), self.settings.batch
        epoch, position = divmod(self.steps_done, max(1, count // batch))
        if epoch != self.epoch:
            generator = self.generator.manual_seed(derive_seed(self.seed, "epoch", epoch))
            order = torch.randperm(max(count, batch), generator=generator, device=self.device)
            self.epoch, self.order = epoch, order % count
        return self.order[position * batch : (position + 1) * batch]

    def state(self) -> dict[str, Tensor]:
        tensors = {"steps_done": torch.tensor(self.steps_done)}
        tensors |= self.network.state_dict(prefix="network/")
        tensors |= self.ema.network.state_dict(prefix="average/")
        for number, optimizer in enumerate(self.optimizers):
            for index, values in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{index}/{name}": value for name, value in values.items()}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.steps_done = int(tensors["steps_done"])
        self.network.load_state_dict(under("network/"))
        self.ema.network.load_state_dict(under("average/"))
        for number, optimizer in enumerate(self.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in under(f"optimizer{number}/").items():
                index, name = key.split("/")
                weight = weights[int(index)]
                # Fused Adam reads raw memory, so its moments must be channels-last like their weights.
                like_weight = value.shape == weight.shape
                state[int(index)][name] = torch.empty_like(weight).copy_(value) if like_weight else value
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def lr_multiplier(step: int, settings: TrainSettings) -> float:
    """Return the learning-rate factor: a linear warm-up, a plateau, and a linear cool-down."""
    rising = (step + 1) / max(1, settings.warmup * settings.steps)
    falling = (settings.steps - step) / max(1, settings.cooldown * settings.steps)
    return min(rising, 1, falling)


def _optimizers(weights: list[nn.Parameter], settings: TrainSettings) -> list[torch.optim.Optimizer]:
    adam = partial(torch.optim.Adam, lr=settings.lr, betas=(0.9, 0.99), fused=True)
    if settings.optimizer == "adam":
        return [adam(weights)]
    matrices = Muon([w for w in weights if w.ndim > 1], MUON_RATE_OVER_ADAMS * settings.lr)
    return [adam([w for w in weights if w.ndim == 1]), matrices]


def _resident(images: np.ndarray, device: torch.device) -> Tensor:
    """Put the images on the device unconverted. On a CPU this is the node's shared, read-only copy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(images).to(device)


@cache
def _compiled_call() -> Callable[..., Tensor]:
    """Compile forward and backward as CUDA graphs. Trials share the work through Inductor's disk cache."""
    return torch.compile(call_network, mode="reduce-overhead", fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, world_size: int) -> Self:
        return cls(dist.get_rank() if world_size > 1 else 0, world_size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.world_size)

    def mean(self, value: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(value)
        return value / self.world_size

    def gather(self, value: Value) -> list[Value]:
        """Return every worker's value, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values
