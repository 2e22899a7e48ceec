"""Scoring images against a fixed set of real ones, by features and by spectrum, with cached references."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import torch

from freqdiff.errors import Diverged, InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.metrics.extractors import Extractor, Images, float_batches
from freqdiff.noise.grid import radial_profile
from freqdiff.terminal import progress_bar

CACHE_VERSION = 2  # Raise this when the definition of a feature or a metric changes.

# Rounding to 8 bits adds this much power at every frequency, so smaller differences should not count.
ROUNDING_POWER = 1 / 12


@dataclass(frozen=True)
class Cached:
    """Arrays that are computed once. On a cluster a worker computes them, and the driver saves them."""

    key: str
    compute: Callable[[], dict[str, Any]]

    def get(self) -> dict[str, np.ndarray]:
        return self.load() or self.save(self.compute())

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def load(self) -> dict[str, np.ndarray] | None:
        with suppress(OSError, ValueError, EOFError, BadZipFile), self._path.open("rb") as file:
            return dict(np.load(file))
        return None

    def save(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        torch.cuda.empty_cache()  # This process only prepares, and the trials need the GPU memory.
        with atomically(self._path) as scratch:
            np.savez(scratch, **arrays)
        return {name: np.asarray(value) for name, value in arrays.items()}

    @property
    def _path(self) -> Path:
        return cache_dir() / "metrics" / f"{self.key}.npz"


def reference_statistics(network: Extractor, reference: np.ndarray, key: str, use_gpu: bool) -> Cached:
    """Return a cache entry for the features and spectrum of (N, C, H, W) images that `key` identifies."""
    _check_images(reference, reference.shape[1:], "eval.references")

    def compute() -> dict[str, np.ndarray]:
        device = _best_device(use_gpu)
        with progress_bar("Reference features", len(reference)) as advance:
            features = _finite(network.features(reference, device, advance))
        return {"features": features.cpu().numpy(), "spectrum": radial_spectrum(reference, device)}

    return Cached(digest(CACHE_VERSION, key, reference.shape, network.key), compute)


@dataclass(frozen=True, eq=False)
class Scorer:
    """Holds all that scoring needs as plain values, because a worker may have no cache and no internet."""

    network: Extractor
    image_shape: tuple[int, ...]
    reference_key: str
    reference_features: np.ndarray = field(repr=False)
    reference_spectrum: np.ndarray = field(repr=False)
    use_gpu: bool

    @classmethod
    def build(cls, network: Extractor, reference: np.ndarray, key: str, use_gpu: bool = True) -> Self:
        stored = (cached := reference_statistics(network, reference, key, use_gpu)).get()
        return cls(network, reference.shape[1:], cached.key, stored["features"], stored["spectrum"], use_gpu)

    def score(self, images: Images, features: torch.Tensor | None = None) -> dict[str, float]:
        """Return every metric for stored (N, C, H, W) images. Pass `features` if workers computed them.

        A tensor is scored on its own device.
        """
        from freqdiff.metrics import distances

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

    def yardstick(self, images: np.ndarray) -> Cached:
        """Return a cache entry for the scores of images that every search reuses, such as other real ones."""
        content = hashlib.sha256(np.ascontiguousarray(images).data).hexdigest()
        return Cached(digest(self.reference_key, images.shape, content), partial(self.score, images))

    def cached_score(self, images: np.ndarray) -> dict[str, float]:
        return {name: value.item() for name, value in self.yardstick(images).get().items()}


def _best_device(use_gpu: bool) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if use_gpu and torch.cuda.is_available()
        else torch.device("cpu")
    )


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
    """Refuse non-finite features, because one NaN crashes the process in FID's eigenvalue routine."""
    if broken := int((~features.isfinite()).any(dim=1).sum()):
        raise Diverged(f"{broken} of {len(features)} images have features that are not finite.")
    return features


def radial_spectrum(images: Images, device: torch.device) -> np.ndarray:
    """Return the mean power, in squared grey levels, of each ring of frequencies except DC."""
    total = torch.zeros(images.shape[2:], dtype=torch.float64, device=device)
    for pixels in float_batches(images, device):
        total += torch.fft.fft2(pixels.double(), norm="ortho").abs().square().mean(dim=1).sum(dim=0)
    radii, power = radial_profile(total.cpu() / len(images))
    return power[radii > 0].numpy()


def spectrum_error(real: np.ndarray, fake: np.ndarray) -> float:
    """Return the root mean square, over rings, of the ratio of two radial spectra in decibels."""
    decibels = 10 * np.log10((fake + ROUNDING_POWER) / (real + ROUNDING_POWER))
    return float(np.sqrt(np.mean(decibels**2)))
