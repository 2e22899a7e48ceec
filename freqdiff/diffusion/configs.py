"""Users' diffusers configs, checked and built."""

import inspect
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from textwrap import shorten
from typing import Any

import diffusers
import numpy as np
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.models.model_loading_utils import load_state_dict

from freqdiff.errors import InputError, unknown
from freqdiff.noise.schedule import Schedule

PREDICTIONS = "epsilon", "v_prediction"
LEAST_SIGNAL = 2**-24  # a schedule that ends with none would have σ = ∞


def build_unet(config: Mapping[str, Any]) -> UNet2DModel:
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise InputError(f"--unet is a {kind}, but only UNet2DModel trains here: use your own objective.")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise InputError("--unet is class-conditional, and freqdiff has no labels: use your own objective.")
    if config.get("time_embedding_type") == "fourier":
        raise InputError("--unet has a fourier time embedding, which is infinite at timestep 0.")
    return _build(UNet2DModel, config, "--unet")


def build_scheduler(config: Mapping[str, Any]) -> DDPMScheduler:
    """Any scheduler that is defined by its βs trains as DDPM's does."""
    kind = getattr(diffusers, str(config.get("_class_name", "DDPMScheduler")), None)
    if not inspect.isclass(kind) or "beta_schedule" not in inspect.signature(kind).parameters:
        raise InputError(f"--scheduler is a {config['_class_name']}, which has no β schedule.")
    if config.get("beta_schedule") == "cosine":
        raise InputError(
            "diffusers calls the cosine schedule squaredcos_cap_v2: write that as beta_schedule."
        )
    scheduler = _build(DDPMScheduler, config, "--scheduler", also=[kind, *DDPMScheduler._get_compatibles()])
    schedule_of(scheduler)
    return scheduler


def schedule_of(scheduler: Any) -> Schedule:
    if (prediction := scheduler.config.prediction_type) not in PREDICTIONS:
        raise unknown("prediction_type", prediction, PREDICTIONS)
    alpha_bar = scheduler.alphas_cumprod.cpu().double()
    if prediction == "epsilon" and not alpha_bar[-1] > 0:
        raise InputError("the scheduler leaves no signal at T, where ε says nothing: predict v instead.")
    if not (
        len(alpha_bar) > 1 and 0 < alpha_bar[0] < 1 and (alpha_bar.diff() <= 0).all() and alpha_bar[-1] >= 0
    ):
        raise InputError("the scheduler needs at least 2 timesteps, each with β above 0 and at most 1.")
    return Schedule(alpha_bar.clamp(min=LEAST_SIGNAL * (prediction != "epsilon")))


def read_weights(path: Path, config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From a file, or a folder that diffusers saved. Arrays travel to the workers without a copy."""
    if not path.exists():
        raise InputError(f"--weights {path} does not exist.")
    try:
        if path.is_dir():
            folder = path / "unet" if (path / "unet").is_dir() else path
            state = UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False).state_dict()
        else:
            state = load_state_dict(str(path))
        (unet := build_unet(config)).load_state_dict(state)
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"--weights {path} do not load into this network: {shorten(str(error), 250)}"
        ) from None
    return {name: value.numpy() for name, value in unet.state_dict().items()}


def _build(kind: Any, config: Mapping[str, Any], flag: str, also: Sequence[Any] = ()) -> Any:
    known = set(inspect.signature(kind).parameters)
    excused = known.union(*(inspect.signature(other).parameters for other in also), ["_class_name"])
    for key in config.keys() - excused:
        # diffusers ignores what it does not know. Files that it saved hold stale keys, but no near misses.
        if "_class_name" not in config or get_close_matches(key, known, cutoff=0.85):
            raise unknown(f"key of {flag},", key, sorted(known))
    try:
        return kind(**{key: value for key, value in config.items() if key in known})
    except Exception as error:  # it checks little, so a bad value can fail in any way
        raise InputError(f"diffusers cannot build {flag}: {shorten(str(error), 250)}") from None
