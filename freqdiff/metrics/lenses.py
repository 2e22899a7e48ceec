"""Features of data that is not a picture, and features of users' own choosing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from freqdiff.data.treatment import to_pixels
from freqdiff.data.units import SIGNAL_DEVIATION, Units
from freqdiff.errors import InputError
from freqdiff.files import digest
from freqdiff.metrics.features import Images
from freqdiff.user_code import UserFunction

Advance = Callable[[float], None]
GREY_RANGE = 3 * SIGNAL_DEVIATION  # the signal that an extractor sees as white; nothing is cut off there
IMAGES_A_CALL = 64


class Extractor(Protocol):
    @property
    def key(self) -> str:
        """Changes whenever its features do."""

    def features(self, images: Images, device: torch.device, advance: Advance = ...) -> Tensor:
        """(N, D) for images as a data set stores them."""


def _silent(count: float) -> None:
    pass


@dataclass(frozen=True, eq=False)
class EachChannel:
    """Every channel as a grey picture, with the features side by side so that FID sees how they covary."""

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

    With no `then` it is the extractor. Otherwise it is a decoder, whose pictures `then` describes.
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
        """With a fingerprint of its file and of what it answers, which follows any weights that it loads."""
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
