"""From images to feature vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from freqdiff.metrics.weights import EXTRACTORS, verified

Images = Tensor | np.ndarray  # (N, C, H, W) as a data set stores them: uint8 pixels, or a float32 signal

# A CPU is fastest while a batch's activations stay in its caches; a GPU wants to be kept full.
CPU_BATCH_PIXELS = 32 * 75 * 75
GPU_BATCH_PIXELS = 64 * 299 * 299


class _Architecture(NamedTuple):
    module: str  # by name, because torchvision and timm take seconds to import
    unused_weights: tuple[str, ...]


_ARCHITECTURES = {
    "inception": _Architecture("freqdiff.metrics.inception:Inception", ("Mixed_7", "fc")),
    "inception-fid": _Architecture("freqdiff.metrics.inception:FidInception", ("fc",)),
    "dinov2": _Architecture("freqdiff.metrics.dinov2:Dinov2", ("embeddings.mask_token",)),
}

# A name stands for one verified file, so a worker keeps its network from one trial to the next.
_built: dict[tuple[str, int, torch.device], nn.Module] = {}


@dataclass(frozen=True, eq=False)
class FeatureNetwork:
    """An extractor as plain values, which any process can run with no files at hand."""

    name: str
    input_px: int
    weights: dict[str, np.ndarray] = field(repr=False)

    @classmethod
    def read(cls, name: str, input_px: int, path: Path) -> Self:
        return cls(name, input_px, _read_arrays(verified(name, path), _ARCHITECTURES[name].unused_weights))

    @property
    def key(self) -> str:
        return f"{self.name} {EXTRACTORS[self.name].sha256} {self.input_px}"

    def features(
        self, images: Images, device: torch.device, advance: Callable[[float], None] = lambda count: None
    ) -> Tensor:
        """Float32 (N, D) on `device`."""
        rows = []
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            module = self._module(device)
            for pixels in float_batches(images, device, self.input_px):
                rows.append(module(pixels.expand(-1, 3, -1, -1)))
                advance(len(pixels))
        return torch.cat(rows)

    def _module(self, device: torch.device) -> nn.Module:
        key = self.name, self.input_px, device
        if key not in _built:
            weights = {name: torch.tensor(array) for name, array in self.weights.items()}
            _built[key] = (
                resolve_name(_ARCHITECTURES[self.name].module)(weights, self.input_px).to(device).eval()
            )
        return _built[key]


def float_batches(images: Images, device: torch.device, resized_px: int = 0) -> Iterator[Tensor]:
    """The images as float32 grey levels, so few at a time that memory does not grow with their number."""
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    count = max(1, budget // max(images.shape[2] * images.shape[3], resized_px**2))
    for start in range(0, len(images), count):
        batch = images[start : start + count]
        if isinstance(batch, np.ndarray):
            batch = torch.from_numpy(batch.copy())  # torch cannot wrap a read-only array
        yield batch.to(device).float() if batch.dtype == torch.uint8 else (batch.to(device) + 1) * 127.5


def _read_arrays(path: Path, unused: tuple[str, ...]) -> dict[str, np.ndarray]:
    if path.suffix == ".pth":
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: value.numpy() for name, value in state.items() if not name.startswith(unused)}
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(unused)}
