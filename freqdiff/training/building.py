"""The process and the network that settings describe."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from freqdiff.data.spectrum import Spectrum
from freqdiff.data.treatment import Treatment
from freqdiff.diffusion.process import Clip, Process
from freqdiff.diffusion.recipes import PREDICTING
from freqdiff.diffusion.spectral import Spectral
from freqdiff.errors import InputError
from freqdiff.files import read_json
from freqdiff.noise.operator import Operator, Size
from freqdiff.noise.schedule import Schedule
from freqdiff.settings.own import pipeline_around
from freqdiff.settings.sections import Settings
from freqdiff.training.randomness import derive_seed

# diffusers takes seconds to import, and a driver needs it only to check a user's own configs.

Weights = dict[str, np.ndarray]


def new_process(settings: Settings, operator: Operator, spectrum: Spectrum, pictures: bool = True) -> Process:
    schedule, prediction, clip = read_scheduler(settings)
    recipe = Spectral() if settings.recipe == "spectral" else PREDICTING[prediction]
    corrupted = Treatment.of(settings.band, spectrum.mean.shape[1:]).leaves_corruption
    bounded = pictures and clip is not None and not corrupted
    omitted, as_sampled = settings.band.omitted, settings.train.as_sampled
    return Process(operator, spectrum, schedule, recipe, omitted, bounded, as_sampled, clip or Clip())


def read_scheduler(settings: Settings) -> tuple[Schedule, str, Clip | None]:
    """The schedule, what the network predicts, and how samples are kept in range."""
    if not settings.own.scheduler:
        return Schedule.linear(), "epsilon", Clip()
    from freqdiff.diffusion.configs import build_scheduler, clip_of, prediction_of, schedule_of

    scheduler = build_scheduler(settings.own.scheduler_config)
    if (clip := clip_of(scheduler)) not in (None, Clip()) and settings.band.omit:
        raise InputError(
            "--omit keeps samples in range its own way: drop thresholding and clip_sample_range."
        )
    return schedule_of(scheduler), prediction_of(scheduler), clip


def new_network(
    settings: Settings, channels: int, device: torch.device, seed: int = 0, start: Weights | None = None
) -> nn.Module:
    from freqdiff.diffusion.configs import build_unet
    from freqdiff.diffusion.lean import lean
    from freqdiff.diffusion.network import Denoiser, standard_unet, zeroed

    unshuffle, config = settings.network.unshuffle, settings.own.unet_config
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        if config is None:
            unet = standard_unet(
                channels * unshuffle**2, **settings.network.model_dump(exclude={"unshuffle"})
            )
        else:
            unet = zeroed(build_unet(config), *["conv_out."] * (settings.recipe == "spectral"))
    if start:
        unet.load_state_dict({name: torch.tensor(value) for name, value in start.items()})
    return Denoiser(lean(unet), unshuffle).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def check_own_model(settings: Settings, channels: int | None, size: Size) -> None:
    """Refuse now what would otherwise fail in every trial. `channels` is None while it is unknown."""
    read_scheduler(settings)
    if (config := settings.own.unet_config) is None:
        return
    network: Any = new_network(settings, channels or 1, torch.device("cpu"))
    built, unshuffled = network.unet.config, settings.network.unshuffle**2
    shape = channels or built.in_channels // unshuffled, *size
    needed = shape[0] * unshuffled
    if (built.in_channels, built.out_channels) != (needed, needed):
        raise InputError(
            f"--unet takes {built.in_channels} channels and gives {built.out_channels}, "
            f"but the images have {needed}."
        )
    if settings.recipe == "spectral" and config.get("time_embedding_type") == "learned":
        raise InputError(
            "the spectral recipe gives the network log σ, which a learned time embedding cannot take."
        )
    try:
        with torch.no_grad():
            network(torch.zeros(2, *shape), torch.zeros(2, dtype=torch.long))
    except RuntimeError as error:
        raise InputError(
            f"--unet builds, but cannot run on {shape} images: {str(error).splitlines()[0]}"
        ) from None


def starting_weights(settings: Settings) -> tuple[Weights, str]:
    """Those of `own.weights`, and their fingerprint."""
    from freqdiff.diffusion.configs import read_weights

    path = Path(str(settings.own.weights))
    if _recipe_of(path) == "spectral":
        raise InputError(
            f"--weights {path} were trained under the spectral recipe, and predict neither ε nor v."
        )
    weights = read_weights(path, settings.own.unet_config or {})
    total = hashlib.sha256()
    for value in weights.values():
        total.update(value.tobytes())
    return weights, total.hexdigest()[:12]


def _recipe_of(weights: Path) -> str | None:
    """What freqdiff noted in a network that it exported, or in the pipeline around it."""
    from freqdiff.diffusion.configs import RECIPE_KEY

    if pipeline := pipeline_around(weights):
        process = json.loads(read_json(pipeline / "model_index.json").get("process") or "{}")
        if recipe := process.get("settings", {}).get("recipe"):
            return recipe
    config = (weights if weights.is_dir() else weights.parent) / "config.json"
    return read_json(config).get(RECIPE_KEY) if config.is_file() else None
