"""Users' diffusers U-Nets and schedulers: building them from configs, loading weights, and sampling."""

import inspect
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from textwrap import shorten
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.models.model_loading_utils import load_state_dict
from torch import Tensor

from freqdiff.data.bands import to_pixels
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.batches import images_a_batch, in_parts
from freqdiff.diffusion.process import Clip, Process, white_noise
from freqdiff.diffusion.recipes import EDM, RECIPES, Flow, Recipe
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.errors import Diverged, InputError, unknown
from freqdiff.noise.operator import Operator
from freqdiff.noise.schedule import LEAST_SIGNAL, Schedule

PREDICTIONS = "epsilon", "v_prediction"
RECIPE_KEY = "_freqdiff_recipe"  # This config key marks an exported network whose recipe is not `ddpm`.
# These schedulers have no βs, and each belongs to one recipe.
WITHOUT_BETAS = {
    "FlowMatchEulerDiscreteScheduler": "flow",
    "FlowMatchHeunDiscreteScheduler": "flow",
    "EDMEulerScheduler": "edm",
    "EDMDPMSolverMultistepScheduler": "edm",
}
CLIP_KEYS = (
    "clip_sample",
    "clip_sample_range",
    "thresholding",
    "dynamic_thresholding_ratio",
    "sample_max_value",
)
PIXELS_IN_A_SAMPLER = 10_000 * 32 * 32  # A sampler needs far less memory for an image than a network does.


def build_unet(config: Mapping[str, Any]) -> UNet2DModel:
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise InputError(f"--unet is a {kind}, but only UNet2DModel trains here: use your own objective.")
    if config.get("time_embedding_type") == "fourier":
        raise InputError("--unet has a fourier time embedding, which is infinite at timestep 0.")
    return _build(UNet2DModel, config, "--unet")


def build_scheduler(config: Mapping[str, Any], recipe: str = "ddpm") -> Any:
    """Build the scheduler that `config` names, or else the recipe's own, with that class's defaults."""
    usual = RECIPES[recipe].scheduler
    kind = getattr(diffusers, name := str(config.get("_class_name", usual)), None)
    is_scheduler = inspect.isclass(kind) and issubclass(kind, diffusers.SchedulerMixin)
    if config.get("use_flow_sigmas") or not (
        is_scheduler and (name in WITHOUT_BETAS or _takes(kind, "beta_schedule"))
    ):
        raise _no_betas(name)
    if RECIPES[fitting := _recipe_name(kind)].scheduler != usual:
        raise InputError(
            f"the scheduler's class, {name}, does not fit the {recipe} recipe: "
            f"use --recipe {fitting}, or a scheduler such as {usual}."
        )
    if config.get("beta_schedule") == "cosine":
        raise InputError(
            "diffusers calls the cosine schedule squaredcos_cap_v2: write that as beta_schedule."
        )
    if "snr_shift_scale" in config and not _takes(kind, "snr_shift_scale"):
        raise InputError(f"{name} ignores snr_shift_scale: remove it, or name a _class_name that takes it.")
    alike = [other for other in DDPMScheduler._get_compatibles() if _takes(other, "beta_schedule")]
    scheduler = _build(kind, config, "--scheduler", also=[] if name in WITHOUT_BETAS else alike)
    scheduler.register_to_config(**{key: config[key] for key in CLIP_KEYS if key in config})
    schedule_of(scheduler)
    return scheduler


def recipe_of(scheduler: Any, name: str | None = None) -> Recipe:
    """Return the recipe of this name, or else the scheduler's own, with the options that it sets."""
    kind = RECIPES[name or _recipe_name(type(scheduler))]
    if kind is Flow:
        return Flow(last_timestep=scheduler.config.num_train_timesteps)
    if kind is EDM:
        return EDM(prediction_of(scheduler), scheduler.config.sigma_data)
    return kind(prediction_of(scheduler))


def prediction_of(scheduler: Any) -> str:
    if (prediction := scheduler.config.get("prediction_type", "epsilon")) not in PREDICTIONS:
        raise unknown("prediction_type", prediction, PREDICTIONS)
    return prediction


def clip_of(scheduler: Any) -> Clip | None:
    """Return how the scheduler clips x̂_0, or None if it does not. The default is the pixel range."""
    get = scheduler.config.get
    if get("thresholding"):
        return Clip(get("sample_max_value", 1.0), get("dynamic_thresholding_ratio", 0.995))
    return Clip(get("clip_sample_range", 1.0)) if get("clip_sample", True) else None


def schedule_of(scheduler: Any) -> Schedule:
    """Return the schedule that the scheduler's `add_noise` or `scale_noise` applies in training."""
    read = {"ddpm": _beta_schedule, "edm": _edm_schedule, "flow": _flow_schedule}
    return read[_recipe_name(type(scheduler))](scheduler)


def _flow_schedule(scheduler: Any) -> Schedule:
    config = scheduler.config
    if config.get("use_dynamic_shifting"):
        raise InputError("use_dynamic_shifting leaves the shift to a pipeline: turn it off, and set shift.")
    if config.get("invert_sigmas"):
        raise InputError("invert_sigmas puts the noise at t = 0, and the flow recipe at t = 1: turn it off.")
    if not (config.num_train_timesteps > 1 and config.shift > 0):
        raise InputError("the scheduler needs at least 2 timesteps, and a shift above 0.")
    return Schedule.flow(config.num_train_timesteps, config.shift)


def _edm_schedule(scheduler: Any) -> Schedule:
    config = scheduler.config
    numbers = all(isinstance(config[key], int | float) for key in ("sigma_min", "sigma_max", "sigma_data"))
    if not (numbers and 0 < config.sigma_min < config.sigma_max and config.sigma_data > 0):
        raise InputError("the scheduler needs 0 < sigma_min < sigma_max, and a sigma_data above 0.")
    return Schedule.edm(config.sigma_min, config.sigma_max)


def _beta_schedule(scheduler: Any) -> Schedule:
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
    """Read a weights file or diffusers folder as NumPy arrays, which reach workers without a copy."""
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


def _recipe_name(kind: Any) -> str:
    return next((WITHOUT_BETAS[c.__name__] for c in kind.__mro__ if c.__name__ in WITHOUT_BETAS), "ddpm")


def _no_betas(name: str) -> InputError:
    return InputError(
        f"the scheduler is a {name}, which has no β schedule that diffusers can build: give one that has, "
        f"a {Flow.scheduler} with --recipe flow, or an {EDM.scheduler} with --recipe edm."
    )


def _takes(kind: Any, key: str) -> bool:
    return key in inspect.signature(kind).parameters


def _build(kind: Any, config: Mapping[str, Any], flag: str, also: Sequence[Any] = ()) -> Any:
    known = set(inspect.signature(kind).parameters)
    excused = known.union(*(inspect.signature(other).parameters for other in also), ["_class_name"])
    for key in config.keys() - excused:
        # diffusers silently ignores unknown keys. A config that it saved (one with a `_class_name`) may hold
        # stale keys, so there only likely typos are refused.
        if "_class_name" not in config or get_close_matches(key, excused, cutoff=0.85):
            raise unknown(f"key of {flag},", key, sorted(known))
    try:
        return kind(**{key: value for key, value in config.items() if key in known})
    except Exception as error:  # diffusers validates little, so a bad value can raise anything.
        raise InputError(f"diffusers cannot build {flag}: {shorten(str(error), 250)}") from None


def sample_unet(
    unet: Any,
    scheduler: Any,
    operator: Operator,
    images: Tensor,
    n: int,
    *,
    sampler: str = "dpm_solver",
    steps: int = 40,
    generator: torch.Generator | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Sample `n` images from a `UNet2DModel` that was trained under `operator`'s noise.

    A diffusers pipeline would start from white noise and add more of it. `scheduler` is the one used in
    training: one with βs, a flow-matching one or EDM's. `images` are the training images, whose mean and
    spectrum give the right start. For uint8 images, the network is assumed to work on [−1, 1] and the samples
    are uint8. Float images must be on the scale that the network trained on, and the samples are floats on
    that scale.

    The network sees `batch_size` images at a time, which does not change the noise that is drawn.
    `generator` may be on the CPU while the network is on a card.
    """
    if (trained := getattr(unet, "config", {}).get(RECIPE_KEY)) not in (None, _recipe_name(type(scheduler))):
        raise InputError(
            f"this network was trained under the {trained} recipe: sample it through its pipeline."
        )
    schedule, clip = schedule_of(scheduler), clip_of(scheduler)
    if sampler not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    if not 2 <= steps <= len(schedule.alpha_bar):
        raise InputError(f"steps should be from 2 to {len(schedule.alpha_bar)}, not {steps}.")
    for name, value in ("n", n), ("batch_size", batch_size):
        if value is not None and value < 1:
            raise InputError(f"{name} should be at least 1, not {value}.")
    spectrum, recipe = Spectrum.of_users(images), recipe_of(scheduler)
    operator = operator.fixed_at((images.shape[2], images.shape[3]), spectrum.power)
    pictures = images.dtype in (torch.uint8, np.uint8)
    clips = scheduler.config.get("clip_sample") or scheduler.config.get("thresholding")
    bounded = pictures or bool(clips and -1 <= images.min() <= images.max() <= 1)
    process = Process(operator, spectrum, schedule, recipe, bounded=bounded, clip=clip or Clip())
    device, (channels, height, width) = unet.device, images.shape[1:]
    diffusion, timesteps = process.on(device), process.timesteps(steps)
    predict = in_parts(
        lambda x, t: unet(x.to(unet.dtype), t).sample,
        batch_size or images_a_batch((height, width), device.type),
    )
    at_once, batches, was_training = max(1, PIXELS_IN_A_SAMPLER // (height * width)), [], unet.training
    try:
        unet.eval()
        for start in range(0, n, at_once):
            white = white_noise((min(at_once, n - start), channels, height, width), generator, device)
            samples = diffusion.reverse(predict, white, timesteps, sampler, generator)
            if not samples.isfinite().all():
                raise Diverged("the U-Net's samples are not finite: its training has diverged.")
            batches.append(to_pixels(samples) if pictures else samples)
    finally:
        unet.train(was_training)
    return torch.cat(batches)
