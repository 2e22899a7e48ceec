"""Drawing images from a saved model, and exporting the model as a diffusers pipeline."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tifffile
import torch
from torch import Tensor

from freqdiff.commands.saved import saved_settings
from freqdiff.errors import Diverged, FreqdiffError, InputError
from freqdiff.files import folder_atomically, require_empty
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.options import Location
from freqdiff.settings.presets import flatten, override
from freqdiff.terminal import progress_bar
from freqdiff.training.model import Model, read_about
from freqdiff.training.postprocessing import viewable

SAMPLING_SETTINGS = "eval.sampler", "eval.steps", "eval.guidance", "band.refill", "run.device", "run.cores"

Label = str | int | None


def sample_batches(
    folder: Location,
    count: int,
    seed: int,
    changes: Mapping[str, Any] | None,
    label: Label = None,
    network: str | None = None,
) -> Iterator[Tensor]:
    """Return batches of uint8 pictures, or of values in their original units."""
    if count < 1:
        raise InputError(f"the number of samples should be at least 1, not {count}.")
    folder = Path(folder).expanduser()
    changes = flatten(changes or {}) | ({"own.network": network} if network else {})
    settings = override(saved_settings(folder, changes), changes)
    for key in changes.keys() - {*SAMPLING_SETTINGS, "own.network"}:
        raise InputError(f"{key} has no effect on sampling, which takes {', '.join(SAMPLING_SETTINGS)}.")
    placement = Placement.on([this_machine()], settings.run).changed(parallel=1)
    torch.set_num_threads(placement.threads)
    model = Model.load(folder, settings, torch.device(placement.device))
    model.labels(1, seed, label)  # This refuses a label before any output is begun.
    if label is not None and not settings.eval.guidance:
        raise InputError("eval.guidance=0 ignores the label: raise it to 1 or more, or drop the label.")
    return map(model.images, draw(model, count, seed, label))


def save_samples(
    folder: Location,
    count: int,
    seed: int,
    changes: Mapping[str, Any] | None,
    out: Path,
    label: Label = None,
    network: str | None = None,
) -> None:
    """Write samples to `out`: pictures as PNGs, and values as float TIFFs."""
    require_empty(out)
    batches = sample_batches(folder, count, seed, changes, label, network)
    with folder_atomically(out) as draft:
        draft.mkdir()
        for number, image in enumerate(image for batch in batches for image in batch):
            _save_image(image, draft / f"{number:0{len(str(count - 1))}}")


def _save_image(image: Tensor, stem: Path) -> None:
    if image.dtype == torch.uint8:
        viewable(image[None])[0].save(stem.with_suffix(".png"))
    else:
        tifffile.imwrite(
            stem.with_suffix(".tif"), image.numpy(), photometric="minisblack", metadata={"axes": "CYX"}
        )


def save_pipeline(folder: Path, out: Path) -> None:
    if read_about(folder).get("settings", {}).get("own", {}).get("network"):
        raise InputError(
            "a diffusers pipeline holds a UNet2DModel, and this model has your own network: "
            "use it through `freqdiff sample`, or load its weights.safetensors yourself."
        )
    settings = saved_settings(folder, {})
    from freqdiff.training.pipeline import export_model

    export_model(Model.load(folder, settings, torch.device("cpu")), out)


def draw(model: Model, count: int, seed: int, label: Label = None) -> Iterator[Tensor]:
    """Yield batches of sampled signals, drawn with as many sampler steps as confirmation uses."""
    with progress_bar("Sampling", count) as advance:
        try:
            for batch in model.batches(count, seed, model.settings.eval.confirmation_steps, label=label):
                yield batch
                advance(len(batch))
        except Diverged as error:
            raise FreqdiffError(f"this model cannot sample: {error}.") from None
