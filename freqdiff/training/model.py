"""A network with the process it was trained on: what samples, and what `freqdiff train` saves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from freqdiff.data.spectrum import Spectrum, to_pixels
from freqdiff.diffusion.process import Process
from freqdiff.errors import InputError
from freqdiff.files import folder_atomically, read_stamped, stamp, write_json
from freqdiff.noise.forms import OPERATOR_FILE, read_operator, write_operator
from freqdiff.settings.sections import Settings
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Report

FORMAT = "model", 1
MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
SPECTRUM_FILE = "spectrum.safetensors"
PIXELS_A_BATCH = {"cpu": 100 * 32 * 32, "cuda": 1000 * 32 * 32}


class Diverged(ArithmeticError):
    """The loss or the samples are no longer finite."""


def new_network(settings: Settings, channels: int, device: torch.device, seed: int = 0) -> nn.Module:
    from freqdiff.diffusion.network import (
        Denoiser,  # diffusers takes seconds to import; a driver never needs it
    )

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        network = Denoiser(channels, **settings.network.model_dump())
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@cache
def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16(device))


@dataclass(frozen=True)
class Model:
    network: nn.Module
    process: Process
    settings: Settings

    def batches(self, count: int, seed: int, steps: int, share: slice = slice(None)) -> Iterator[Tensor]:
        """`count` uint8 images in all, on the network's device. `share` picks one worker's batches."""
        device = next(self.network.parameters()).device
        shape = self.process.spectrum.mean.shape
        timesteps = self.process.schedule.timesteps(steps)
        size = max(1, PIXELS_A_BATCH[device.type] // shape[1:].numel())

        def predict(x: Tensor, t: Tensor) -> Tensor:
            with mixed_precision(device):
                return self.network(x, t)

        for start in range(0, count, size)[share]:
            generator = torch.Generator(device).manual_seed(derive_seed(seed, "samples", start))
            white = torch.randn(min(size, count - start), *shape, generator=generator, device=device)
            images = self.process.reverse(predict, white, timesteps, self.settings.eval.sampler, generator)
            if not images.isfinite().all():
                raise Diverged("the samples are not finite")
            yield to_pixels(images)

    def weights(self) -> bytes:
        return save({name: value.contiguous() for name, value in self.network.state_dict().items()})

    @classmethod
    def load(cls, folder: Path, settings: Settings, device: torch.device) -> Self:
        """`settings` are the model's own, perhaps with another sampler."""
        try:
            spectrum = Spectrum(**load_file(folder / SPECTRUM_FILE))
            network = new_network(settings, len(spectrum.mean), device)
            network.load_state_dict(load_file(folder / WEIGHTS_FILE))
        except (OSError, SafetensorError, RuntimeError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"the model in {folder} is damaged or incomplete: {cause}") from None
        return cls(network.eval(), Process(read_operator(folder / OPERATOR_FILE), spectrum), settings)


def save_model(folder: Path, ending: Report, spectrum: Spectrum, about: dict[str, Any]) -> None:
    """The folder appears whole or not at all. If it is there already, it must be empty."""
    with folder_atomically(folder) as draft:
        write_operator(ending.run.operator, draft / OPERATOR_FILE)
        write_json(draft / MODEL_FILE, stamp(*FORMAT, about))
        files = {
            WEIGHTS_FILE: ending.weights,
            SPECTRUM_FILE: save(vars(spectrum)),
            "samples.png": ending.samples_png,
        }
        for name, content in files.items():
            assert content is not None
            (draft / name).write_bytes(content)


def read_about(folder: Path) -> dict[str, Any]:
    """A saved model's settings and origin."""
    if not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a model: give the folder that `freqdiff train --out` wrote.")
    return read_stamped(folder / MODEL_FILE, *FORMAT)
