"""The optimisation step, the state that a checkpoint holds, and communication between workers."""

import copy
import math
import warnings
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from freqdiff.data.bands import BandTransform
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.recipes import Predictor
from freqdiff.settings.sections import Settings, TrainSettings
from freqdiff.training.blueprint import PLAIN, Blueprint
from freqdiff.training.compilation import BACKENDS, NetworkCall
from freqdiff.training.graph import StepGraph
from freqdiff.training.model import Model, new_network
from freqdiff.training.muon import Muon, matrices_of
from freqdiff.training.precision import LossScaler
from freqdiff.training.records import derive_seed

MUON_RATE_OVER_ADAMS = 3

Rate = float | Tensor


class Trainer:
    """Trains a network and its EMA. `step` reads nothing back from the device, so a GPU never waits."""

    def __init__(
        self,
        images: np.ndarray,
        process: Process,
        settings: Settings,
        seed: int,
        device: torch.device,
        blueprint: Blueprint = PLAIN,
        labels: np.ndarray | None = None,
    ) -> None:
        self.steps_done, self.blueprint = 0, blueprint
        self.distributed = DistributedContext.of(settings.run.workers)
        self.settings, self.seed, self.device = settings.train, seed, device
        self.images = _resident(images, device)
        self.labels = None if labels is None else _resident(labels, device)
        self.transform = BandTransform.of(settings.band, images.shape[2:], device)
        self.diffusion = process.on(device)
        self.timesteps = process.training_timesteps().to(device)
        self.generator = torch.Generator(device)
        self.epoch, self.order = -1, torch.empty(0)

        self.micro_batches = settings.run.micro_batches
        self.compiled = settings.run.compile and device.type in BACKENDS
        self.network = new_network(settings, images.shape[1:], device, seed, blueprint)
        # A user's network may draw random numbers anywhere, and may leave parameters unused.
        own = blueprint.code is not None
        self.has_dropout = own or any(isinstance(m, nn.Dropout) and m.p for m in self.network.modules())
        average = copy.deepcopy(self.network).requires_grad_(False).eval()
        self.ema = Model(average, process, settings, classes=blueprint.classes, compiled=self.compiled)
        trained = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        self.weights = list(trained.values())
        self.ema_weights = [weight for name, weight in average.named_parameters() if name in trained]
        saved = self.network.state_dict()
        self.buffer_names = [name for name, _ in self.network.named_buffers() if name in saved]
        self.scaler = LossScaler(device) if LossScaler.needed_on(device) else None

        largest_part = math.ceil(self.settings.batch / self.distributed.world_size / self.micro_batches)
        self.wrapped: nn.Module = NetworkCall(self.network, largest_part if self.compiled else None)
        if self.compiled:
            torch.backends.cudnn.benchmark = True
        if self.distributed.world_size > 1:
            self.wrapped = DistributedDataParallel(self.wrapped, find_unused_parameters=own)
        # Several workers go without a graph: if one failed to capture DDP's exchanges, the rest would hang.
        graphed = self.compiled and device.type == "cuda" and self.distributed.world_size == 1
        self.graph = StepGraph() if graphed else None
        self.optimizers = _optimizers(self.weights, matrices_of(self.network), self.settings, graphed)

    def step(self) -> Tensor:
        """Train on one batch and return its loss. The clipped gradients stay on the weights."""
        if self.has_dropout:
            # Dropout takes no generator, so the global one is seeded. A replay reads it too.
            torch.manual_seed(derive_seed(self.seed, "dropout", self.steps_done, self.distributed.rank))
        # The EMA decay starts low, or a short run's EMA would mostly hold the random initial weights.
        age = self.blueprint.steps_trained + self.steps_done
        decay = min(self.settings.ema, (1 + age) / (10 + age))
        batch, rates = self._draw_batch(), (lr_multiplier(self.steps_done, self.settings), 1 - decay)
        if self.graph:
            # A graph would keep a Python number at its value during the capture.
            on_device = (torch.full((), float(rate), device=self.device) for rate in rates)
            loss = self.graph(self._update, *on_device, *batch)
        else:
            loss = self._update(*rates, *batch)
        self.steps_done += 1
        return loss

    def share_buffers(self) -> None:
        """Give each worker's EMA the main worker's buffers, so that all sample the model that is saved."""
        if self.distributed.world_size > 1:
            for name in self.buffer_names:
                dist.broadcast(self.ema.network.get_buffer(name), 0)

    def _update(self, lr_factor: Rate, ema_rate: Rate, *batch: Tensor) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss = self._accumulate_gradients(*batch)
        if self.scaler:
            self.scaler.unscale(self.weights)
        norm = nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        if self.scaler:
            overflowed = ~norm.isfinite()
            loss = self.scaler.update(overflowed, loss)
            for optimizer in self.optimizers:
                optimizer.found_inf = overflowed.float()  # type: ignore[attr-defined]
        for optimizer in self.optimizers:
            lr = optimizer.defaults["lr"] * lr_factor
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        _move_towards(self.ema_weights, self.weights, ema_rate)
        for name in self.buffer_names:  # Buffers are counts, constants or running averages already.
            self.ema.network.get_buffer(name).copy_(self.network.get_buffer(name).detach())
        return loss

    def _accumulate_gradients(self, *batch: Tensor) -> Tensor:
        """Sum the gradients of the micro-batches, each weighted by its size, and return the mean loss."""
        size = len(batch[0])
        parts = list(zip(*(v.tensor_split(min(self.micro_batches, size)) for v in batch), strict=True))
        total = torch.zeros((), device=self.device)
        for clean, white, t, *labels in parts:
            # Workers exchange gradients only once, with the last part.
            defers = isinstance(self.wrapped, DistributedDataParallel) and clean is not parts[-1][0]
            with self.wrapped.no_sync() if defers else nullcontext():  # type: ignore[operator]
                loss = self.diffusion.loss(self._predictor(*labels), clean, white, t) * (len(t) / size)
                (loss * self.scaler.scale if self.scaler else loss).backward()
            total += loss.detach()
        return total

    def _predictor(self, *labels: Tensor) -> Predictor:
        return lambda x, t: self.wrapped(x, t, *labels)

    def _draw_batch(self) -> list[Tensor]:
        """Return this worker's clean images, white noise and timesteps, and its labels if there are any."""
        chosen = self._choose_images()
        generator = self.generator.manual_seed(derive_seed(self.seed, "step", self.steps_done))
        batch, choices, device = self.settings.batch, len(self.timesteps), self.device
        white = torch.randn(batch, *self.images.shape[1:], generator=generator, device=device)
        # Draw one t from each equal slice of its distribution, which steadies a small batch's gradient.
        offsets = torch.randint(choices, (batch,), generator=generator, device=device)
        t = self.timesteps[(torch.arange(batch, device=device) * choices + offsets) // batch]
        # Every worker draws the whole batch and keeps its share, so draws do not depend on the worker count.
        share = self.distributed.share
        chosen, white, t = chosen[share], white[share], t[share]

        def coins(chance: float) -> Tensor:
            return torch.rand(batch, generator=generator, device=device)[share] < chance

        clean = self.transform(self.images[chosen], chosen)
        if self.settings.flip:
            clean = torch.where(coins(0.5)[:, None, None, None], clean.flip(-1), clean)
        if self.labels is None or self.blueprint.classes is None:
            return [clean, white, t]
        dropped = coins(self.settings.label_dropout)
        return [clean, white, t, self.labels[chosen].masked_fill(dropped, self.blueprint.classes.null)]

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
        tensors |= self.scaler.state_dict(prefix="scaler/") if self.scaler else {}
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
        if self.scaler and under("scaler/"):  # A trial may resume on another kind of card.
            self.scaler.load_state_dict(under("scaler/"))
        if self.graph:  # The old graph would go on using the optimiser state that is replaced below.
            self.graph = StepGraph()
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


@torch.no_grad()
def _move_towards(averages: list[Any], weights: list[Any], rate: Rate) -> None:
    if not isinstance(rate, Tensor):
        torch._foreach_lerp_(averages, weights, rate)
        return
    # With a tensor as its rate, `_foreach_lerp_` would launch one kernel for each weight.
    changes = torch._foreach_sub(weights, averages)
    torch._foreach_mul_(changes, rate)
    torch._foreach_add_(averages, changes)


def _optimizers(
    weights: list[nn.Parameter], matrices: set[Tensor], settings: TrainSettings, capturable: bool
) -> list[torch.optim.Optimizer]:
    if capturable:  # Adam would warn of the steps that come before the capture.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    adam = partial(torch.optim.Adam, lr=settings.lr, betas=(0.9, 0.99), fused=True, capturable=capturable)
    if settings.optimizer == "adam":
        return [adam(weights)]
    rest, muons = [w for w in weights if w not in matrices], [w for w in weights if w in matrices]
    optimizers: list[torch.optim.Optimizer] = [adam(rest)] if rest else []
    return optimizers + ([Muon(muons, MUON_RATE_OVER_ADAMS * settings.lr)] if muons else [])


def _resident(images: np.ndarray, device: torch.device) -> Tensor:
    """Put the images on the device unconverted. On a CPU this is the node's shared, read-only copy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(images).to(device)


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

    def gather[Value](self, value: Value) -> list[Value]:
        """Return every worker's value, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values
