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

from freqdiff.diffusion.process import Clip
from freqdiff.errors import InputError, unknown
from freqdiff.noise.schedule import Schedule

PREDICTIONS = "epsilon", "v_prediction"
RECIPE_KEY = "_freqdiff_recipe"  # in an exported network's config
CLIP_KEYS = (
    "clip_sample",
    "clip_sample_range",
    "thresholding",
    "dynamic_thresholding_ratio",
    "sample_max_value",
)
LEAST_SIGNAL = 2**-24  # a schedule that ends with none would have σ = ∞


def build_unet(config: Mapping[str, Any]) -> UNet2DModel:
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise InputError(f"--unet is a {kind}, but only UNet2DModel trains here: use your own objective.")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise InputError("--unet is class-conditional, and freqdiff has no labels: use your own objective.")
    if config.get("time_embedding_type") == "fourier":
        raise InputError("--unet has a fourier time embedding, which is infinite at timestep 0.")
    return _build(UNet2DModel, config, "--unet")


def build_scheduler(config: Mapping[str, Any]) -> Any:
    """As diffusers builds it, with the defaults of its class. A config that names none is DDPM's."""
    kind = getattr(diffusers, name := str(config.get("_class_name", "DDPMScheduler")), None)
    if not (
        inspect.isclass(kind) and issubclass(kind, diffusers.SchedulerMixin) and _takes(kind, "beta_schedule")
    ):
        raise _no_betas(name)
    if config.get("beta_schedule") == "cosine":
        raise InputError(
            "diffusers calls the cosine schedule squaredcos_cap_v2: write that as beta_schedule."
        )
    if "snr_shift_scale" in config and not _takes(kind, "snr_shift_scale"):
        raise InputError(f"{name} ignores snr_shift_scale: remove it, or name a _class_name that takes it.")
    alike = [other for other in DDPMScheduler._get_compatibles() if _takes(other, "beta_schedule")]
    scheduler = _build(kind, config, "--scheduler", also=alike)
    scheduler.register_to_config(**{key: config[key] for key in CLIP_KEYS if key in config})
    schedule_of(scheduler)
    return scheduler


def prediction_of(scheduler: Any) -> str:
    if (prediction := scheduler.config.get("prediction_type", "epsilon")) not in PREDICTIONS:
        raise unknown("prediction_type", prediction, PREDICTIONS)
    return prediction


def clip_of(scheduler: Any) -> Clip | None:
    """How it keeps x̂_0 in range. A scheduler that does not say clamps to the pixel range."""
    get = scheduler.config.get
    if get("thresholding"):
        return Clip(get("sample_max_value", 1.0), get("dynamic_thresholding_ratio", 0.995))
    return Clip(get("clip_sample_range", 1.0)) if get("clip_sample", True) else None


def schedule_of(scheduler: Any) -> Schedule:
    """The one that its `add_noise` trains with."""
    if not hasattr(scheduler, "alphas_cumprod") or scheduler.config.get("use_flow_sigmas"):
        raise _no_betas(type(scheduler).__name__)
    if scheduler.config.get("timestep_type") == "continuous":
        raise InputError("a continuous timestep_type shows the network log σ, and ours show it t: remove it.")
    alpha_bar, prediction = scheduler.alphas_cumprod.cpu().double(), prediction_of(scheduler)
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


def _no_betas(name: str) -> InputError:
    return InputError(
        f"the scheduler is a {name}, which has no β schedule that diffusers can build: "
        "give one that has, or use your own objective."
    )


def _takes(kind: Any, key: str) -> bool:
    return key in inspect.signature(kind).parameters


def _build(kind: Any, config: Mapping[str, Any], flag: str, also: Sequence[Any] = ()) -> Any:
    known = set(inspect.signature(kind).parameters)
    excused = known.union(*(inspect.signature(other).parameters for other in also), ["_class_name"])
    for key in config.keys() - excused:
        # diffusers ignores what it does not know. Files that it saved hold stale keys, but no near misses.
        if "_class_name" not in config or get_close_matches(key, excused, cutoff=0.85):
            raise unknown(f"key of {flag},", key, sorted(known))
    try:
        return kind(**{key: value for key, value in config.items() if key in known})
    except Exception as error:  # it checks little, so a bad value can fail in any way
        raise InputError(f"diffusers cannot build {flag}: {shorten(str(error), 250)}") from None
