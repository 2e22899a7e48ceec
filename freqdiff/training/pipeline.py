"""A trained model as a diffusers pipeline, which samples in the way that the model was scored."""

import inspect
import json
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    ImagePipelineOutput,
    SchedulerMixin,
    UNet2DModel,
)
from safetensors.torch import load, save

from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.diffusers_compat import (
    CLIP_KEYS,
    RECIPE_KEY,
    WITHOUT_BETAS,
    build_scheduler,
    clip_of,
    prediction_of,
)
from freqdiff.diffusion.process import Clip
from freqdiff.diffusion.stock import STOCK
from freqdiff.diffusion.unet import Denoiser
from freqdiff.errors import InputError
from freqdiff.files import folder_atomically, read_json, require_empty, stamp, unstamped
from freqdiff.noise.serialization import OPERATOR_FILE, operator_from_json, operator_json, write_operator
from freqdiff.settings.presets import override
from freqdiff.settings.sections import OWN_TARGET, Settings, with_scheduler_as_ddpm
from freqdiff.training.model import Model
from freqdiff.training.postprocessing import viewable

FORMAT = "pipeline", 4
LOADER = '''"""Load this folder with DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)."""

import freqdiff


class FreqdiffPipeline(freqdiff.ShapedNoisePipeline):
    pass
'''
# Each freqdiff sampler maps to the diffusers scheduler and options that select it.
SCHEDULERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "ddpm": (DDPMScheduler, {}),
    "ddim": (DDIMScheduler, {}),
    "dpm_solver": (DPMSolverMultistepScheduler, {"algorithm_type": "dpmsolver++", "solver_order": 2}),
    "sde_dpm_solver": (DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++", "solver_order": 2}),
}
OWN_SPACINGS = "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"


class ShapedNoisePipeline(DiffusionPipeline):
    """A pipeline that is called like `DDPMPipeline`, but samples with shaped noise instead of white noise.

    A scheduler with βs selects the sampler. No scheduler's steps are run, since they would add white noise.
    """

    def __init__(self, unet: UNet2DModel, scheduler: SchedulerMixin, process: str = "") -> None:
        """`process` is JSON, and part of the config so that `save_pretrained` keeps it."""
        super().__init__()
        content = json.loads(process or "{}")
        about = unstamped(content, "the pipeline's process", *FORMAT)
        if content["version"] < 3:
            about["settings"] = with_scheduler_as_ddpm(about["settings"])
            # These older formats were saved with a DDPMScheduler, whatever their sampler.
            if type(scheduler) is DDPMScheduler:
                scheduler = _scheduler_for(_settings(about))
        _mark_recipe(unet, _settings(about))
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(process=json.dumps(stamp(*FORMAT, about)))

    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        label: str | int | None = None,
        guidance_scale: float | None = None,
    ) -> Any:
        """Sample images. `np` and `pt` give pictures on [0, 1], and other data in its original units."""
        model = self._model({} if guidance_scale is None else {"eval.guidance": guidance_scale})
        if model.units and output_type == "pil":
            raise InputError('this model draws values, not pictures: pass output_type="np" or "pt".')
        if isinstance(generator, list):
            raise InputError("give this pipeline one generator for the batch, not one for each image.")
        seed = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
        steps = num_inference_steps or model.settings.eval.confirmation_steps
        images = torch.cat(list(map(model.images, model.batches(batch_size, int(seed), steps, label=label))))
        if output_type == "pil":
            result: Any = viewable(images)
        else:
            result = images if model.units else images / 255
            result = result if output_type == "pt" else result.permute(0, 2, 3, 1).numpy()
        return ImagePipelineOutput(images=result) if return_dict else (result,)

    @classmethod
    def load_config(cls, *arguments: Any, **options: Any) -> Any:
        """Name this class in the config, so that its `from_pretrained` need not run the folder's code."""
        return super().load_config(*arguments, **options) | {"_class_name": cls.__name__}

    def save_config(self, save_directory: Any, **options: Any) -> None:
        """Write the config, loader and operator. The config names a custom class to bar stock pipelines."""
        super().save_config(save_directory, **options)
        index = Path(save_directory, self.config_name)
        index.write_text(
            json.dumps(read_json(index) | {"_class_name": ["pipeline", "FreqdiffPipeline"]}, indent=2)
        )
        index.with_name("pipeline.py").write_text(LOADER)
        operator = operator_from_json(json.loads(self.config.process)["operator"])
        write_operator(operator, index.with_name(OPERATOR_FILE))

    def _model(self, changes: dict[str, float]) -> Model:
        """Build the model anew for each call, since users may replace the scheduler or the network."""
        about = json.loads(self.config.process)
        if _scheduler_selects_sampler(settings := override(_settings(about), changes)):
            settings = override(settings, {"eval.sampler": _sampler_of(self.scheduler)})
            _require_same_training(self.scheduler, trained := _scheduler_for(settings))
        else:
            _require_unchanged(self.scheduler, trained := _scheduler_for(settings))
        network = Denoiser(self.unet, settings.network.unshuffle)
        spectrum = Spectrum(**load(b64decode(about["spectrum"])))
        model = Model.of(network, operator_from_json(about["operator"]), spectrum, settings, about)
        if (clip := clip_of(self.scheduler)) == clip_of(trained):
            return model
        bounded = clip is not None and model.units is None
        return replace(model, process=replace(model.process, bounded=bounded, clip=clip or Clip()))


def export_model(model: Model, out: Path) -> None:
    require_empty(out)
    network: Any = model.network
    unet, size = network.unet.to(memory_format=torch.contiguous_format), model.process.spectrum.mean.shape[1:]
    unet.register_to_config(sample_size=[side // network.unshuffle for side in size])
    # No stock pipeline guides a UNet2DModel by its labels.
    is_plain = model.process.stock and not model.classes
    pipeline = _plain_pipeline(model, unet) if is_plain else _shaped_pipeline(model, unet)
    with folder_atomically(out) as draft:
        pipeline.save_pretrained(draft)
        write_operator(model.process.operator, draft / OPERATOR_FILE)


def _plain_pipeline(model: Model, unet: UNet2DModel) -> DiffusionPipeline:
    stock, (height, width) = model.process.stock, unet.config.sample_size
    assert stock
    if height == width:  # Not every pipeline takes a pair of sides.
        unet.register_to_config(sample_size=height)
    _mark_recipe(unet, model.settings)
    pipeline = getattr(diffusers, stock.pipeline)(unet, stock.scheduler)
    # diffusers keeps no step count in a pipeline, and ignores a private key.
    pipeline.register_to_config(_num_inference_steps=model.settings.eval.confirmation_steps)
    return pipeline


def _shaped_pipeline(model: Model, unet: UNet2DModel) -> DiffusionPipeline:
    process = {
        "operator": operator_json(model.process.operator),
        "settings": model.settings.model_dump(mode="json", exclude={"run"}),
        "units": model.units and model.units.as_json(),
        "classes": model.classes and model.classes.as_json(),
        "spectrum": b64encode(save(vars(model.process.spectrum))).decode(),
    }
    return ShapedNoisePipeline(unet, _scheduler_for(model.settings), json.dumps(stamp(*FORMAT, process)))


def _mark_recipe(unet: UNet2DModel, settings: Settings) -> None:
    """Keep a network that leaves its pipeline from being taken for one that predicts ε."""
    if settings.recipe != "ddpm":
        unet.register_to_config(**{RECIPE_KEY: settings.recipe})


def _scheduler_selects_sampler(settings: Settings) -> bool:
    return settings.recipe not in WITHOUT_BETAS.values() and settings.eval.sampler != STOCK


def _settings(about: dict[str, Any]) -> Settings:
    return Settings.checked(about["settings"], "the pipeline's settings")


def _scheduler_for(settings: Settings) -> Any:
    """Return the diffusers scheduler for the model's sampler, with the schedule that it was trained on."""
    trained = build_scheduler(settings.own.scheduler_config, settings.recipe)
    if not _scheduler_selects_sampler(settings):
        return trained
    kind, options = SCHEDULERS[settings.eval.sampler]
    alpha_bar = trained.alphas_cumprod.double()
    betas = 1 - alpha_bar / torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
    scheduler = kind(
        num_train_timesteps=len(betas),
        trained_betas=betas.tolist() if settings.own.scheduler else None,
        prediction_type=prediction_of(trained) if settings.stock_network else OWN_TARGET + settings.recipe,
        **options,
    )
    clipping = {"clip_sample": True} | {
        key: trained.config[key] for key in CLIP_KEYS if key in trained.config
    }
    # The clipping keys must not be listed as defaults, or `from_config` would drop them.
    defaults = [key for key in scheduler.config.get("_use_default_values", []) if key not in clipping]
    scheduler.register_to_config(**clipping, _use_default_values=defaults)
    return scheduler


def _sampler_of(scheduler: Any) -> str:
    config = scheduler.config
    for sampler, (kind, options) in SCHEDULERS.items():
        if type(scheduler) is kind and all(config[key] == value for key, value in options.items()):
            if spacing := next(filter(config.get, OWN_SPACINGS), None):
                raise InputError(f"this pipeline spaces its steps evenly in log σ: turn {spacing} off.")
            return sampler
    raise InputError(
        f"this {type(scheduler).__name__} cannot sample with shaped noise: use DDPMScheduler, DDIMScheduler, "
        "or DPMSolverMultistepScheduler of order 2 with dpmsolver++ or sde-dpmsolver++."
    )


def _require_unchanged(scheduler: Any, trained: Any) -> None:
    keys = inspect.signature(kind := type(trained)).parameters
    if type(scheduler) is not kind or any(scheduler.config[key] != trained.config[key] for key in keys):
        raise InputError(
            f"this pipeline's {kind.__name__} records how it was trained, and cannot be changed: "
            "for another scheduler, build a stock pipeline and pass it to freqdiff.with_noise."
        )


def _require_same_training(scheduler: Any, trained: Any) -> None:
    theirs, ours = scheduler.alphas_cumprod.cpu().float(), trained.alphas_cumprod
    same_schedule = theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-3, atol=1e-7)
    if not same_schedule or scheduler.config.prediction_type != trained.config.prediction_type:
        raise InputError(
            "this scheduler's βs or prediction_type are not those that the network was trained with: "
            "make it with from_config(pipeline.scheduler.config)."
        )
