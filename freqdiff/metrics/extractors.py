"""From images to feature vectors: by a pretrained network, channel by channel, or by a user's function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from freqdiff.data.bands import to_pixels
from freqdiff.data.units import SIGNAL_DEVIATION, Units
from freqdiff.errors import InputError
from freqdiff.files import digest
from freqdiff.metrics.weights import EXTRACTORS, verified
from freqdiff.user_code import UserFunction

Images = Tensor | np.ndarray  # (N, C, H, W) as a data set stores them: uint8 pixels, or a float32 signal

# On a CPU, a batch must repay the reordering of the weights, and larger ones only take more memory.
CPU_BATCH_PIXELS = 4 * 299 * 299
GPU_BATCH_PIXELS = 64 * 299 * 299

# A name identifies one verified weights file, so a worker can reuse a built network across trials.
_built: dict[tuple[str, bool, int, torch.device], nn.Module] = {}

Advance = Callable[[float], None]
# An extractor sees this signal value as white. Larger values are not clipped.
GREY_RANGE = 3 * SIGNAL_DEVIATION
IMAGES_A_CALL = 64


def _silent(count: float) -> None:
    pass


class _Architecture(NamedTuple):
    module: str  # The class is given by name because torchvision and timm take seconds to import.
    unused_weights: tuple[str, ...]


_ARCHITECTURES = {
    "inception": _Architecture("freqdiff.metrics.inception:Inception", ("Mixed_7", "fc")),
    "inception-fid": _Architecture("freqdiff.metrics.inception:FidInception", ("fc",)),
    "inception-fid-768": _Architecture("freqdiff.metrics.inception:FidInception768", ("Mixed_7", "fc")),
    "dinov2": _Architecture("freqdiff.metrics.dinov2:Dinov2", ("embeddings.mask_token",)),
}


@dataclass(frozen=True, eq=False)
class FeatureNetwork:
    """A pretrained extractor held as plain values, so that any process can run it without reading files."""

    name: str
    input_px: int
    weights: dict[str, np.ndarray] = field(repr=False)
    trained: bool = True  # An untrained network serves only for timing.

    @classmethod
    def read(cls, name: str, input_px: int, path: Path) -> Self:
        return cls(name, input_px, _read_arrays(verified(name, path), _ARCHITECTURES[name].unused_weights))

    @property
    def key(self) -> str:
        return f"{self.name} {EXTRACTORS[self.name].sha256} {self.input_px}"

    def features(self, images: Images, device: torch.device, advance: Advance = _silent) -> Tensor:
        """Return float32 (N, D) features on `device`."""
        rows = []
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            module = self._module(device)
            for pixels in float_batches(images, device, self.input_px):
                rows.append(module(pixels.expand(-1, 3, -1, -1)))
                advance(len(pixels))
        return torch.cat(rows)

    def _module(self, device: torch.device) -> nn.Module:
        key = self.name, self.trained, self.input_px, device
        if key not in _built:
            weights = {name: torch.tensor(array) for name, array in self.weights.items()}
            _built[key] = (
                resolve_name(_ARCHITECTURES[self.name].module)(weights, self.input_px).to(device).eval()
            )
        return _built[key]


def float_batches(images: Images, device: torch.device, resized_px: int = 0) -> Iterator[Tensor]:
    """Yield the images as float32 on the 0–255 scale, in batches small enough to bound memory use."""
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    count = max(1, budget // max(images.shape[2] * images.shape[3], resized_px**2))
    for start in range(0, len(images), count):
        batch = images[start : start + count]
        if isinstance(batch, np.ndarray):
            batch = torch.from_numpy(batch.copy())  # torch cannot wrap a read-only array.
        yield batch.to(device).float() if batch.dtype == torch.uint8 else (batch.to(device) + 1) * 127.5


def _read_arrays(path: Path, unused: tuple[str, ...]) -> dict[str, np.ndarray]:
    if path.suffix == ".pth":
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: value.numpy() for name, value in state.items() if not name.startswith(unused)}
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(unused)}


class Extractor(Protocol):
    @property
    def key(self) -> str:
        """A cache key that changes whenever the extractor's features do."""

    def features(self, images: Images, device: torch.device, advance: Advance = ...) -> Tensor:
        """Return (N, D) features of images in the form that a data set stores."""


@dataclass(frozen=True, eq=False)
class EachChannel:
    """Treats each channel as a grey picture and concatenates the features, so FID sees their covariance."""

    network: Extractor

    @property
    def key(self) -> str:
        return f"each channel by {self.network.key}"

    def features(self, images: Images, device: torch.device, advance: Advance = _silent) -> Tensor:
        count = images.shape[1]
        return torch.hstack(
            [
                self.network.features(images[:, [c]] / GREY_RANGE, device, lambda done: advance(done / count))
                for c in range(count)
            ]
        )


@dataclass(frozen=True, eq=False)
class ThroughFunction:
    """A user's function of float32 images in their original units.

    Without `then`, the function returns the features. With it, the function decodes to pictures, and `then`
    extracts their features.
    """

    code: UserFunction
    units: Units | None
    then: Extractor | None = None
    fingerprint: str = ""

    @property
    def key(self) -> str:
        return f"{self.code} {self.fingerprint} {self.then and self.then.key}"

    def features(self, images: Images, device: torch.device, advance: Advance = _silent) -> Tensor:
        rows = []
        for start in range(0, len(images), IMAGES_A_CALL):
            answer = self._answer(images[start : start + IMAGES_A_CALL], device)
            rows.append(
                self.then.features(self._pixels(answer), device) if self.then else answer.flatten(1).float()
            )
            advance(len(answer))
        return torch.cat(rows)

    def tried_on(self, images: Images) -> Self:
        """Return a copy fingerprinted by the function's file and output, so changed weights show too."""
        answer = self._answer(images[:2], torch.device("cpu")).double()
        summary = digest(f"{answer.abs().mean():.3g} {answer.std():.3g}")[:8]
        return replace(self, fingerprint=f"{self.code.fingerprint}-{summary}")

    def _answer(self, images: Images, device: torch.device) -> Tensor:
        stored = np.asarray(images.cpu() if isinstance(images, Tensor) else images)
        values = torch.tensor(self.units.restore(stored) if self.units else stored, dtype=torch.float32)
        function = self.code.function
        try:
            with torch.no_grad():
                answer = torch.as_tensor(function(values.to(device)), device=device)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise self.code.failure(error) from error
        if self.then and not (answer.ndim == 4 and answer.shape[1] in (1, 3) and len(answer) == len(images)):
            raise InputError(f"{self.code} should decode to (N, 1 or 3, H, W), not {tuple(answer.shape)}.")
        if answer.ndim < 2 or len(answer) != len(images):
            raise InputError(
                f"{self.code} should give (N, D) features of N images, not {tuple(answer.shape)}."
            )
        return answer

    @staticmethod
    def _pixels(decoded: Tensor) -> Tensor:
        return decoded if decoded.dtype == torch.uint8 else to_pixels(decoded.float())
