"""A network with its diffusion process: building, checking, sampling, saving and loading."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from freqdiff.data.bands import BandTransform
from freqdiff.data.spectrum import Spectrum
from freqdiff.data.units import Units
from freqdiff.diffusion.batches import images_a_batch, in_parts
from freqdiff.diffusion.process import Clip, Process
from freqdiff.diffusion.recipes import RECIPES, Predictor, Recipe
from freqdiff.errors import Diverged, InputError
from freqdiff.files import folder_atomically, read_json, stamp, unstamped, write_json
from freqdiff.noise.operator import Operator, Size
from freqdiff.noise.schedule import Schedule
from freqdiff.noise.serialization import OPERATOR_FILE, read_operator, write_operator
from freqdiff.settings.sections import (
    Settings,
    pipeline_around,
    with_attention_as_trained,
    with_scheduler_as_ddpm,
)
from freqdiff.training.compilation import NetworkCall
from freqdiff.training.postprocessing import Postprocess
from freqdiff.training.records import Report, derive_seed
from freqdiff.training.stock import stock_sampler

FORMAT = "model", 4
MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
SPECTRUM_FILE = "spectrum.safetensors"

# diffusers is imported inside functions: it is slow to load, and a driver needs it only for users' configs.

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    network: nn.Module
    process: Process
    settings: Settings
    units: Units | None = None  # set only for a saved model whose data is not pictures
    # Only a trial's model is compiled. One use of a saved model would not repay the compilation.
    compiled: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def batch_size(self) -> int:
        return images_a_batch(self.process.spectrum.mean.shape[1:], self.device.type)

    def predictor(self, count: int) -> Predictor:
        """Return the network's call for drawing `count` samples. Less than a full batch is never compiled."""
        part = math.ceil(min(count, self.batch_size) / self.settings.run.micro_batches)
        compiled = self.compiled and count >= self.batch_size
        return in_parts(NetworkCall(self.network, part if compiled else None), part)

    def batches(self, count: int, seed: int, steps: int, share: slice = slice(None)) -> Iterator[Tensor]:
        """Yield `count` samples in batches, on the network's device. `share` picks one worker's batches."""
        device, size, shape = self.device, self.batch_size, self.process.spectrum.mean.shape
        diffusion, timesteps = self.process.on(device), self.process.timesteps(steps)
        predict = self.predictor(count)
        for start in range(0, count, size)[share]:
            generator = torch.Generator(device).manual_seed(derive_seed(seed, "samples", start))
            white = torch.randn(min(size, count - start), *shape, generator=generator, device=device)
            signal = diffusion.reverse(predict, white, timesteps, self.settings.eval.sampler, generator)
            if not signal.isfinite().all():
                raise Diverged("the samples are not finite")
            yield signal

    def images(self, signal: Tensor) -> Tensor:
        """Convert samples to the user's format on the CPU: uint8 pictures, or values in original units."""
        band = self.settings.band
        images = Postprocess(self.units is None, band.omitted, band.refill)(signal).cpu()
        return torch.from_numpy(self.units.restore(images.numpy())) if self.units else images

    def weights(self) -> bytes:
        return save({name: value.contiguous() for name, value in self.network.state_dict().items()})

    @classmethod
    def load(cls, folder: Path, settings: Settings, device: torch.device) -> Self:
        """Load a saved model. `settings` must be those it was saved with, though the sampler may differ."""
        try:
            spectrum = Spectrum(**load_file(folder / SPECTRUM_FILE))
            network = new_network(settings, spectrum.mean.shape, device)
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
    """Write the model's folder atomically. If `folder` already exists, it must be empty."""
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
    """Read a saved model's settings and origin, upgrading older formats."""
    if not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a model: give the folder that `freqdiff train --out` wrote.")
    content = read_json(folder / MODEL_FILE)
    about = unstamped(content, str(folder / MODEL_FILE), *FORMAT)
    if content["version"] < 4:
        about["settings"] = with_scheduler_as_ddpm(about["settings"])
    if isinstance(about.get("settings"), dict):
        about["settings"] = with_attention_as_trained(about["settings"])
    return about


def new_process(settings: Settings, operator: Operator, spectrum: Spectrum, pictures: bool = True) -> Process:
    schedule, recipe, clip = read_scheduler(settings)
    stock = stock_sampler(settings, spectrum.mean.shape[1:], pictures)
    corrupted = BandTransform.of(settings.band, spectrum.mean.shape[1:]).leaves_corruption
    bounded = pictures and clip is not None and not corrupted
    omitted, as_sampled = settings.band.omitted, settings.train.as_sampled
    return Process(operator, spectrum, schedule, recipe, omitted, bounded, as_sampled, clip or Clip(), stock)


def read_scheduler(settings: Settings) -> tuple[Schedule, Recipe, Clip | None]:
    """Return the noise schedule, the recipe with the scheduler's options, and how samples are clipped."""
    if not settings.own.scheduler:
        recipe = RECIPES[settings.recipe]()
        return recipe.schedule(), recipe, Clip()
    from freqdiff.diffusion.diffusers_compat import build_scheduler, clip_of, recipe_of, schedule_of

    scheduler = build_scheduler(settings.own.scheduler_config, settings.recipe)
    if (clip := clip_of(scheduler)) not in (None, Clip()) and settings.band.omit:
        raise InputError(
            "--omit keeps samples in range its own way: drop thresholding and clip_sample_range."
        )
    return schedule_of(scheduler), recipe_of(scheduler, settings.recipe), clip


def new_network(
    settings: Settings,
    shape: Sequence[int],
    device: torch.device,
    seed: int = 0,
    start: Weights | None = None,
) -> nn.Module:
    """Build the network for images of `shape`, which is (C, H, W)."""
    from freqdiff.diffusion.diffusers_compat import build_unet
    from freqdiff.diffusion.unet import Denoiser, standard_unet, with_fast_blocks, zeroed

    channels, height, width = shape
    options, config = settings.network.at((height, width)), settings.own.unet_config
    unshuffle = options.pop("unshuffle")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        if config is None:
            unet = standard_unet(channels * unshuffle**2, **options)
        else:
            unet = build_unet(config) if settings.stock_network else zeroed(build_unet(config), "conv_out.")
    if start:
        unet.load_state_dict({name: torch.tensor(value) for name, value in start.items()})
    return Denoiser(with_fast_blocks(unet), unshuffle).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def check_own_model(settings: Settings, channels: int | None, size: Size) -> None:
    """Reject a U-Net or scheduler that would fail in every trial. `channels` is None if not yet known."""
    read_scheduler(settings)
    if (config := settings.own.unet_config) is None:
        return
    network: Any = new_network(settings, (channels or 1, *size), torch.device("cpu"))
    built, unshuffled = network.unet.config, settings.network.unshuffle**2
    shape = channels or built.in_channels // unshuffled, *size
    needed = shape[0] * unshuffled
    if (built.in_channels, built.out_channels) != (needed, needed):
        raise InputError(
            f"--unet takes {built.in_channels} channels and gives {built.out_channels}, "
            f"but the images have {needed}."
        )
    if RECIPES[settings.recipe].continuous and config.get("time_embedding_type") == "learned":
        raise InputError(
            f"the {settings.recipe} recipe needs continuous time, which a learned embedding cannot take."
        )
    try:
        with torch.no_grad():
            network(torch.zeros(2, *shape), torch.zeros(2, dtype=torch.long))
    except RuntimeError as error:
        raise InputError(
            f"--unet builds, but cannot run on {shape} images: {str(error).splitlines()[0]}"
        ) from None


def starting_weights(settings: Settings) -> tuple[Weights, str]:
    """Return the weights that `own.weights` names, and their fingerprint."""
    from freqdiff.diffusion.diffusers_compat import read_weights

    path = Path(str(settings.own.weights))
    if (recipe := _recipe_of(path)) and recipe != settings.recipe:
        raise InputError(
            f"--weights {path} were trained under the {recipe} recipe, and do not fit {settings.recipe}."
        )
    weights = read_weights(path, settings.own.unet_config or {})
    total = hashlib.sha256()
    for value in weights.values():
        total.update(value.tobytes())
    return weights, total.hexdigest()[:12]


def _recipe_of(weights: Path) -> str | None:
    """Return the recipe that freqdiff recorded in an exported network or its pipeline, if any."""
    from freqdiff.diffusion.diffusers_compat import RECIPE_KEY

    if pipeline := pipeline_around(weights):
        process = json.loads(read_json(pipeline / "model_index.json").get("process") or "{}")
        if recipe := process.get("settings", {}).get("recipe"):
            return recipe
    config = (weights if weights.is_dir() else weights.parent) / "config.json"
    return read_json(config).get(RECIPE_KEY) if config.is_file() else None
