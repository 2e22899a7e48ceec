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
from freqdiff.diffusion.process import Process
from freqdiff.diffusion.recipes import PREDICTING
from freqdiff.diffusion.spectral import Spectral
from freqdiff.errors import InputError
from freqdiff.noise.operator import Operator
from freqdiff.noise.schedule import Schedule
from freqdiff.processes import keep_freed_memory
from freqdiff.settings.sections import Settings
from freqdiff.training.randomness import derive_seed

# diffusers takes seconds to import, and a driver needs it only to check a user's own configs.

Weights = dict[str, np.ndarray]


def new_process(settings: Settings, operator: Operator, spectrum: Spectrum, pictures: bool = True) -> Process:
    schedule, config = schedule_for(settings), settings.own.scheduler_config
    predicting = PREDICTING[config.get("prediction_type", "epsilon")]
    recipe = Spectral() if settings.recipe == "spectral" else predicting
    corrupted = Treatment.of(settings.band, spectrum.mean.shape[1:]).leaves_corruption
    bounded = pictures and config.get("clip_sample", True) and not corrupted
    return Process(
        operator, spectrum, schedule, recipe, settings.band.omitted, bounded, settings.train.as_sampled
    )


def schedule_for(settings: Settings) -> Schedule:
    if not settings.own.scheduler:
        return Schedule.linear()
    from freqdiff.diffusion.configs import build_scheduler, schedule_of

    return schedule_of(build_scheduler(settings.own.scheduler_config))


def new_network(
    settings: Settings, channels: int, device: torch.device, seed: int = 0, start: Weights | None = None
) -> nn.Module:
    from freqdiff.diffusion.configs import build_unet
    from freqdiff.diffusion.lean import lean
    from freqdiff.diffusion.network import Denoiser, standard_unet, zeroed

    keep_freed_memory(device.type)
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


def check_own_model(settings: Settings, shape: tuple[int, ...]) -> None:
    """Refuse now what would otherwise fail in every trial."""
    schedule_for(settings)
    if (config := settings.own.unet_config) is None:
        return
    network: Any = new_network(settings, shape[0], torch.device("cpu"))
    built, needed = network.unet.config, shape[0] * settings.network.unshuffle**2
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
    if (index := path / "model_index.json").is_file():
        process = json.loads(json.loads(index.read_bytes()).get("process") or "{}")
        if process.get("settings", {}).get("recipe") == "spectral":
            raise InputError(
                f"--weights {path} were trained under the spectral recipe, and predict neither ε nor v."
            )
    weights = read_weights(path, settings.own.unet_config or {})
    total = hashlib.sha256()
    for value in weights.values():
        total.update(value.tobytes())
    return weights, total.hexdigest()[:12]
