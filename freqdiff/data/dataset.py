"""Prepared images."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import Source, find_source
from freqdiff.files import atomically, cache_dir


@dataclass(frozen=True)
class Dataset:
    name: str
    fingerprint: str
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    notes: tuple[str, ...]


def prepare(source: Source) -> Dataset:
    images = _read(source)
    images = images[np.random.default_rng(0).permutation(len(images))[: source.settings.limit]]
    fingerprint = hashlib.sha256(str(images.shape).encode() + images.tobytes()).hexdigest()
    path = cache_dir() / "images" / f"{fingerprint}.npy"
    if not path.exists():
        with atomically(path) as scratch:
            np.save(scratch, images)
    images = np.load(path, mmap_mode="r", allow_pickle=False)
    held = min(len(images) // 5, 10_000)
    return Dataset(source.name, fingerprint, images[2 * held :], images[:held], images[held : 2 * held], ())


def load_images(path: str | Path, size: int | tuple[int, int] | str | None = None) -> np.ndarray:
    return _read(find_source(str(path), DataSettings.checked({"size": size}, "load_images")))


def _read(source: Source) -> np.ndarray:
    size = source.settings.size
    if source.name == "mnist-5k":
        digits = np.loadtxt(source.path, delimiter=",", dtype=np.uint8)[:, :-1].reshape(-1, 28, 28)
        images = np.pad(digits, ((0, 0), (2, 2), (2, 2)))
    else:
        stored = np.load(source.path, allow_pickle=False)
        images = stored if isinstance(stored, np.ndarray) else stored[stored.files[0]]
    if images.ndim == 4 and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3:] == (1,):
        images = images[..., 0]
    if size:
        images = np.stack([ImageOps.fit(Image.fromarray(image), size[::-1]) for image in images])
    return np.ascontiguousarray(images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2))
