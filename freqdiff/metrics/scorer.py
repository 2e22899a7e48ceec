"""Scores images against a fixed set of real ones."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import call
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import torch

from freqdiff.errors import Diverged, InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.metrics.features import Images
from freqdiff.metrics.lenses import Extractor
from freqdiff.metrics.spectrum import radial_spectrum, spectrum_error
from freqdiff.progress import progress_bar

CACHE_VERSION = 2  # raise it when a feature's or a metric's definition changes
Runner = Callable[[Callable[[], Any]], Any]  # calls a function: here, or on a worker that has a GPU


@dataclass(frozen=True, eq=False)
class Scorer:
    """All that scoring needs, as plain values and arrays: a worker has no cache and no network."""

    network: Extractor
    image_shape: tuple[int, ...]
    reference_key: str
    reference_features: np.ndarray = field(repr=False)
    reference_spectrum: np.ndarray = field(repr=False)
    use_gpu: bool

    @classmethod
    def build(
        cls, network: Extractor, reference: np.ndarray, key: str, on: Runner = call, use_gpu: bool = True
    ) -> Self:
        """A scorer against stored (N, C, H, W) images. `key` identifies them in the cache."""
        _check_images(reference, reference.shape[1:], "eval.references")

        def describe_reference() -> dict[str, np.ndarray]:
            device = _best_device(use_gpu)
            with progress_bar("Reference features", len(reference)) as advance:
                features = _finite(network.features(reference, device, advance))
            return {"features": features.cpu().numpy(), "spectrum": radial_spectrum(reference, device)}

        key = digest(CACHE_VERSION, key, reference.shape, network.key)
        stored = _cached(key, lambda: on(describe_reference))
        return cls(network, reference.shape[1:], key, stored["features"], stored["spectrum"], use_gpu)

    def score(self, images: Images, features: torch.Tensor | None = None) -> dict[str, float]:
        """Every metric for stored (N, C, H, W) images, whose `features` workers may have shared out.

        A tensor is scored on its own device.
        """
        from freqdiff.metrics import distances  # torchmetrics takes seconds to import

        _check_images(images, self.image_shape, "eval.samples")
        device = images.device if isinstance(images, torch.Tensor) else _best_device(self.use_gpu)
        fake = _finite(self.network.features(images, device) if features is None else features).double()
        real = _finite(torch.tensor(self.reference_features, device=device)).double()
        precision, recall = distances.precision_and_recall(real, fake)
        return {
            "fid": distances.fid(real, fake),
            "kid": distances.kid(real, fake),
            "precision": precision,
            "recall": recall,
            "spectrum_error": spectrum_error(self.reference_spectrum, radial_spectrum(images, device)),
        }

    def cached_score(self, images: np.ndarray, on: Runner = call) -> dict[str, float]:
        """`score` for a yardstick that every search needs again, such as other real images."""
        content = hashlib.sha256(np.ascontiguousarray(images).data).hexdigest()
        stored = _cached(
            digest(self.reference_key, images.shape, content), lambda: on(lambda: self.score(images))
        )
        return {name: value.item() for name, value in stored.items()}


def _best_device(use_gpu: bool) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if use_gpu and torch.cuda.is_available()
        else torch.device("cpu")
    )


def _cached(key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    path = cache_dir() / "metrics" / f"{key}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
        return dict(np.load(file))
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in compute().items()}
    torch.cuda.empty_cache()  # this process only prepares: the trials need that memory
    with atomically(path) as scratch:
        np.savez(scratch, **arrays)
    return arrays


def _check_images(images: Images, shape: tuple[int, ...], setting: str) -> None:
    pictures = images.dtype in (torch.uint8, np.uint8) and images.ndim == 4 and images.shape[1] in (1, 3)
    if not pictures and not (images.dtype in (torch.float32, np.float32) and images.ndim == 4):
        raise InputError(
            "images to score must be uint8 (N, 1 or 3, H, W), or a float32 signal, "
            f"not {images.dtype} {tuple(images.shape)}."
        )
    if images.shape[1:] != shape:
        raise InputError(f"images of shape {tuple(images.shape[1:])} cannot be scored against {shape} ones.")
    if len(images) < 2:
        raise InputError(f"a covariance needs at least 2 images, not {len(images)}: raise {setting}.")


def _finite(features: torch.Tensor) -> torch.Tensor:
    """One NaN crashes the whole process inside FID's eigenvalue routine."""
    if broken := int((~features.isfinite()).any(dim=1).sum()):
        raise Diverged(f"{broken} of {len(features)} images have features that are not finite.")
    return features
