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

from freqdiff.data.spectrum import Spectrum
from freqdiff.data.units import Units
from freqdiff.diffusion.process import Process
from freqdiff.errors import Diverged, InputError
from freqdiff.files import folder_atomically, read_json, stamp, unstamped, write_json
from freqdiff.noise.forms import OPERATOR_FILE, read_operator, write_operator
from freqdiff.noise.operator import Operator
from freqdiff.settings.own import with_scheduler_as_ddpm
from freqdiff.settings.sections import Settings
from freqdiff.training.building import new_network, new_process
from freqdiff.training.randomness import derive_seed
from freqdiff.training.reading import Finish
from freqdiff.training.run import Report

FORMAT = "model", 4
MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
SPECTRUM_FILE = "spectrum.safetensors"
PIXELS_A_BATCH = {"cpu": 100 * 32 * 32, "cuda": 1000 * 32 * 32}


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
    units: Units | None = None  # of a saved model whose data is not pictures

    def batches(self, count: int, seed: int, steps: int, share: slice = slice(None)) -> Iterator[Tensor]:
        """`count` signals in all, on the network's device. `share` picks one worker's batches."""
        device = next(self.network.parameters()).device
        shape = self.process.spectrum.mean.shape
        diffusion, timesteps = self.process.on(device), self.process.timesteps(steps)
        size = max(1, PIXELS_A_BATCH.get(device.type, PIXELS_A_BATCH["cpu"]) // shape[1:].numel())

        def predict(x: Tensor, t: Tensor) -> Tensor:
            with mixed_precision(device):
                return self.network(x, t)

        for start in range(0, count, size)[share]:
            generator = torch.Generator(device).manual_seed(derive_seed(seed, "samples", start))
            white = torch.randn(min(size, count - start), *shape, generator=generator, device=device)
            signal = diffusion.reverse(predict, white, timesteps, self.settings.eval.sampler, generator)
            if not signal.isfinite().all():
                raise Diverged("the samples are not finite")
            yield signal

    def images(self, signal: Tensor) -> Tensor:
        """What users get, on the CPU: uint8 pictures, or values in their original units."""
        band = self.settings.band
        images = Finish(self.units is None, band.omitted, band.refill)(signal).cpu()
        return torch.from_numpy(self.units.restore(images.numpy())) if self.units else images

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
        return cls.of(network, read_operator(folder / OPERATOR_FILE), spectrum, settings, read_about(folder))

    @classmethod
    def of(
        cls,
        network: nn.Module,
        operator: Operator,
        spectrum: Spectrum,
        settings: Settings,
        about: dict[str, Any],
    ) -> Self:
        units = Units.from_json(about["units"]) if about.get("units") else None
        return cls(network.eval(), new_process(settings, operator, spectrum, units is None), settings, units)


def save_model(
    folder: Path, ending: Report, operator: Operator, spectrum: Spectrum, about: dict[str, Any]
) -> None:
    """The folder appears whole or not at all. If it is there already, it must be empty."""
    with folder_atomically(folder) as draft:
        write_operator(operator, draft / OPERATOR_FILE)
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
    content = read_json(folder / MODEL_FILE)
    about = unstamped(content, str(folder / MODEL_FILE), *FORMAT)
    if content["version"] < 4:
        about["settings"] = with_scheduler_as_ddpm(about["settings"])
    return about
