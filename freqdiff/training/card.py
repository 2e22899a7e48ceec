"""Checks before a search: whether the card can run this torch, and whether compiled code is right on it."""

import ctypes
import gc
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from textwrap import shorten

import torch
from torch import Tensor

from freqdiff.training.graph import WARM_UP_STEPS
from freqdiff.training.precision import half_precision
from freqdiff.training.trainer import Trainer

DRIVER_LIBRARY = "libcuda.so.1"
DEVICE_FILES = Path("/dev")
NO_DEVICE, STUB_LIBRARY = 100, 34  # errors of cuInit
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # attributes of cuDeviceGetAttribute
BUILDS = "https://pytorch.org/get-started"

# torch, the CUDA runtime and driver, Triton, cuBLAS, cuDNN, cuSOLVER and cuFFT each have their own words.
OUT_OF_MEMORY = re.compile(r"CUDA\b.{0,20}out of memory|CU[A-Z_]+_ALLOC(ATION)?_FAILED")
HALF_TOLERANCE, FLOAT32_TOLERANCE = 0.15, 1e-3  # relative errors; bf16 keeps 8 bits
SAFE_LOSS_SCALE = 2.0**12


class CompilerFailed(RuntimeError):
    """Compiled code fails on this card, or disagrees with eager code."""


def card_problem() -> str | None:
    """Return why this machine's NVIDIA card cannot run this torch, or None if it can or there is none.

    It asks the driver, which sees cards that torch does not, and creates no CUDA context.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or torch.version.hip:
        return None
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    if error := driver.cuInit(0):
        if error in (NO_DEVICE, STUB_LIBRARY) or not any(DEVICE_FILES.glob("nvidia[0-9]*")):
            return None
        return f"the NVIDIA driver does not start (CUDA error {error}): reboot, or reinstall the driver."
    if not (cards := list(_visible_cards(driver))):
        return None
    name, build = cards[0][0], f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{build} is built without CUDA and cannot use the {name}: install a CUDA build from {BUILDS}."
    # Kernels come before the driver, since a newer driver does not help a card that has none.
    for name, capability in cards:
        if not _has_kernels(capability):
            hide = ", or hide that card with CUDA_VISIBLE_DEVICES" if len(cards) > 1 else ""
            return (
                f"{build} has no kernels for the {name} (compute capability {capability / 10}): "
                f"install a build that has from {BUILDS} (CUDA 12.6 for older cards){hide}."
            )
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same cause, without a remedy.
        if torch.cuda.is_available():
            return None
    supported, needed = _ask(driver.cuDriverGetVersion) // 1000, int(torch.version.cuda.split(".")[0])
    if supported < needed:
        return (
            f"{build} needs CUDA {needed}, but the driver of the {name} supports only CUDA {supported}: "
            f"update the NVIDIA driver, or install a build for CUDA {supported} from {BUILDS}."
        )
    return f"{build} cannot start CUDA on the {name}: update the NVIDIA driver, or reinstall torch."


def _visible_cards(driver: ctypes.CDLL) -> Iterator[tuple[str, int]]:
    """Yield each card's name and compute capability, as 75 for 7.5."""
    for number in range(_ask(driver.cuDeviceGetCount)):
        card, name = _ask(driver.cuDeviceGet, number), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), card)
        major, minor = (
            _ask(driver.cuDeviceGetAttribute, part, card) for part in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        yield name.value.decode(), 10 * major + minor


def _ask(function: Callable[..., int], *arguments: int) -> int:
    answer = ctypes.c_int()
    function(ctypes.byref(answer), *arguments)
    return answer.value


def _has_kernels(capability: int) -> bool:
    """A binary (sm) runs on later cards of its major version, and PTX (compute) on all later cards."""
    # Some releases list nothing while CUDA is unavailable.
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        int(target) <= capability and (kind == "compute" or int(target) // 10 == capability // 10)
        for kind, target in built
    )


def compile_problem(new_trainer: Callable[[bool], Trainer]) -> str | None:
    """Return why training or sampling cannot be compiled, or None if both agree with eager code.

    `new_trainer(compile)` builds trainers that are otherwise equal. Running out of memory raises.
    A failed graph capture can leave CUDA unusable, so after a problem, go on in a new process.
    """
    try:
        trainer = new_trainer(True)
        if trainer.has_dropout:
            # Compiled dropout draws other masks, so it must only run. The comparison goes without it.
            _last_step(trainer)
            trainer = _without_dropout(new_trainer(True))
        before, compiled = _last_step(trainer)
        sampling_error = _sampling_error(trainer)
    except Exception as error:  # The compiler, Triton and the driver raise errors of many kinds.
        if is_out_of_memory(error):
            raise
        return f"compilation failed ({_cause(error)})"
    del trainer
    _free_memory()

    trainer = _without_dropout(new_trainer(False))
    trainer.micro_batches *= 2  # Eager code needs more memory, which must not decide how trials are sized.
    if _finite(compiled):
        trainer.restore(before)
        trainer.step()
        eager = _gradients(trainer)
    else:  # The compiled steps may have spoilt the state, so the eager trainer takes its own.
        _, eager = _last_step(trainer)
    tolerance = HALF_TOLERANCE if half_precision(trainer.device) else FLOAT32_TOLERANCE
    del trainer
    _free_memory()

    if not _finite(eager):
        return None  # Settings that diverge by themselves say nothing about the compiler.
    errors = {"gradients": _largest_error(compiled, eager), "sampler's outputs": sampling_error}
    for what, difference in errors.items():
        if not math.isfinite(difference):
            return f"the compiled {what} are not finite"
        if difference > tolerance:
            return f"the compiled {what} differ from eager ones by {difference:.1%}"
    return None


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or one that led to it, says that the card is full."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(error.__cause__ or error.__context__)


def _last_step(trainer: Trainer) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Train until a graph is replayed on new inputs. Return the state before that step, and its gradients."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight, average in zip(trainer.weights, trainer.ema_weights, strict=True):
            # A layer that starts at zero blocks the gradient of every layer before it.
            if weight.ndim > 1 and not weight.any():
                weight.copy_(torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5 / 2)
                average.copy_(weight)
    if trainer.scaler:
        trainer.scaler.scale.fill_(SAFE_LOSS_SCALE)
    for _ in range(WARM_UP_STEPS + 1):
        trainer.step()
    before = {name: value.to("cpu", copy=True) for name, value in trainer.state().items()}
    trainer.step()
    return before, _gradients(trainer)


def _gradients(trainer: Trainer) -> list[Tensor]:
    return [torch.zeros(w.shape) if w.grad is None else w.grad.cpu() for w in trainer.weights]


def _finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _sampling_error(trainer: Trainer) -> float:
    """Compare the compiled network with the eager one, on the inputs that the sampler gives it."""
    model, compiled, eager = trainer.ema, [], []
    labels = model.labels(4, 0)

    def predict(x: Tensor, t: Tensor) -> Tensor:
        compiled.append(model.predictor(model.batch_size, labels)(x, t).float().cpu())
        eager.append((answer := model.predictor(1, labels)(x, t)).float().cpu())
        return answer

    white = torch.randn(4, *model.process.spectrum.mean.shape, generator=torch.Generator().manual_seed(0))
    trainer.diffusion.reverse(predict, white.to(trainer.device), model.process.timesteps(2), "ddim")
    return _largest_error(compiled, eager)


def _largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error of any tensor, so that one wrong layer is not lost among the rest."""
    errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, expected, strict=True)])
    norms = torch.stack([tensor.norm() for tensor in expected])
    # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
    return float((errors / norms.clamp(min=float(norms.mean()) / 2 + 1e-30)).max())


def _without_dropout(trainer: Trainer) -> Trainer:
    if trainer.has_dropout:
        trainer.network.eval()
    return trainer


def _cause(error: Exception) -> str:
    inner = getattr(error, "inner_exception", error)  # dynamo wraps the errors of its backend.
    first_line = next(iter(str(inner).strip().splitlines()), "")
    return shorten(f"{type(inner).__name__}: {first_line}", 200)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
