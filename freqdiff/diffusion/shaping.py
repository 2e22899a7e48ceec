"""Making a user's diffusers pipeline or scheduler draw an operator's noise.

Schedulers combine noise, samples and the network's output with scalar coefficients. Filtering every draw is
therefore all that they need in order to sample a model that was trained on filtered noise.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import wraps
from typing import Any

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import Tensor
from torch.overrides import TorchFunctionMode

from freqdiff.errors import InputError
from freqdiff.noise.grid import filtered, half_plane
from freqdiff.noise.operator import Operator

BROWNIAN_SCHEDULERS = {"DPMSolverSDEScheduler", "CosineDPMSolverMultistepScheduler"}
ENCODED_INPUTS = "image", "video"

Method = Callable[..., Any]


def with_noise[Target](target: Target, operator: Operator) -> Target:
    """Return a copy of a diffusers pipeline or scheduler that draws `operator`'s noise in place of white.

    A pipeline's copy shares its networks, and shapes both its start and the noise that its steps add, with
    whichever scheduler it has when it is called. A scheduler's copy shapes the noise that `step` adds, so
    start your own loop from `operator.noise_like`. `target` itself is left as it was.
    """
    if not isinstance(operator, Operator):
        raise InputError(f"with_noise takes an operator, not {operator!r}: use freqdiff.load_operator.")
    if operator.amplitudes(*(operator.size or (64, 64))).high is not None:
        raise InputError(
            f"{operator} varies with time, which a scheduler's steps cannot follow: use freqdiff.sample_unet."
        )
    if isinstance(target, SchedulerMixin):
        _check_scheduler(target)
        return _overriding(deepcopy(target), step=_shaping(_stock_class(target).step, operator))
    if isinstance(target, DiffusionPipeline):
        return _pipeline_with_noise(target, operator)
    raise InputError(f"with_noise takes a diffusers pipeline or scheduler, not a {type(target).__name__}.")


class _ShapedDraws(TorchFunctionMode):
    """Filters this thread's normal draws while it is active. diffusers has no hook for its noise."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.operator, self.draws = operator, 0

    def __torch_function__(
        self, func: Method, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.randn, torch.randn_like):
            return result
        if result.ndim < 4:
            raise InputError(
                f"this pipeline or scheduler draws noise of shape {tuple(result.shape)}, "
                "but an operator can shape only (N, C, H, W) images."
            )
        self.draws += 1
        # FFTs do not support bf16, and support fp16 only at some sizes.
        white = result.to(torch.promote_types(result.dtype, torch.float32))
        weights = half_plane(self.operator.amplitudes(*white.shape[-2:]).low)
        return filtered(white, weights.to(white.dtype).to(white.device)).to(result.dtype)


def _pipeline_with_noise(pipeline: Any, operator: Operator) -> Any:
    kind = _stock_class(pipeline)
    if "process" in pipeline.config:
        raise InputError("this pipeline is freqdiff's own, and already samples with its operator's noise.")
    _check_scheduler(getattr(pipeline, "scheduler", None))
    # Where it can, only the start and the steps are shaped, so an encoder's own draws stay white.
    prepares = hasattr(kind, "prepare_latents")
    parameters = inspect.signature(kind.prepare_latents if prepares else kind.__call__).parameters
    if any(name.endswith(ENCODED_INPUTS) for name in parameters):
        raise InputError(
            f"{kind.__name__} starts from an image, and its encoder's noise cannot be told from the rest: "
            "pass its scheduler to with_noise, and write the loop yourself."
        )

    @wraps(kind.__call__)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        # The scheduler is swapped only for the call, since users replace it and share it between pipelines.
        _check_scheduler(own := self.scheduler)
        vars(self)["scheduler"] = with_noise(own, operator) if prepares else _overriding(deepcopy(own))
        try:
            return (kind.__call__ if prepares else _shaping(kind.__call__, operator))(
                self, *arguments, **options
            )
        finally:
            vars(self)["scheduler"] = own

    start = {"prepare_latents": _shaping_the_start(kind.prepare_latents, operator)} if prepares else {}
    return _overriding(copy(pipeline), __call__=call, **start)


def _shaping(method: Method, operator: Operator) -> Method:
    @wraps(method)  # Pipelines read a step's signature to see whether it takes `eta` and `generator`.
    def shaped(*arguments: Any, **options: Any) -> Any:
        with _ShapedDraws(operator):
            return method(*arguments, **options)

    return shaped


def _shaping_the_start(prepare_latents: Method, operator: Operator) -> Method:
    @wraps(prepare_latents)
    def shaped(self: Any, *arguments: Any, **options: Any) -> Any:
        with _ShapedDraws(operator) as mode:
            latents = prepare_latents(self, *arguments, **options)
        if not mode.draws and not any(isinstance(given, Tensor) for given in (*arguments, *options.values())):
            raise InputError(
                f"{type(self).__name__} does not start from torch.randn: pass it shaped latents=."
            )
        return latents

    return shaped


def _check_scheduler(scheduler: Any) -> None:
    if not isinstance(scheduler, SchedulerMixin):
        raise InputError("with_noise needs a pipeline that has a diffusers scheduler.")
    if BROWNIAN_SCHEDULERS & {kind.__name__ for kind in type(scheduler).__mro__}:
        raise InputError(
            f"{type(scheduler).__name__} takes its noise from a Brownian tree: "
            "use DPMSolverMultistepScheduler with algorithm_type sde-dpmsolver++."
        )
    if str(scheduler.config.get("variance_type")).startswith("learned"):
        raise InputError(
            "a learned variance scales each pixel's noise, which undoes its shape: use fixed_small."
        )


def _overriding(instance: Any, **methods: Method) -> Any:
    """Give `instance` a class of its own, with these methods in place of any from an earlier `with_noise`."""
    kind = _stock_class(instance)
    # diffusers saves a class by its name and module, so what is saved loads as the stock class.
    instance.__class__ = type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "_stock": kind, **methods}
    )
    return instance


def _stock_class(instance: Any) -> Any:
    return vars(type(instance)).get("_stock", type(instance))
