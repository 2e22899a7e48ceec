"""From what a sampler draws to images, and from images to scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from freqdiff.data.bands import Band
from freqdiff.data.treatment import kept_frequencies, to_pixels
from freqdiff.diffusion.refill import refill
from freqdiff.metrics.scorer import Scorer
from freqdiff.noise.grid import filtered, half_plane


@dataclass(frozen=True)
class Finish:
    """Makes a signal into images as the data set stores them: uint8 if `pictures`, else the signal itself."""

    pictures: bool = True
    omitted: Sequence[Band] = ()  # filtered out
    refill: bool = False  # and then given back

    def __call__(self, signal: Tensor) -> Tensor:
        if (kept := kept_frequencies(self.omitted, *signal.shape[-2:])) is not None:
            kept = half_plane(kept).to(signal)
            signal = filtered(signal, kept)
            if self.refill:
                signal = refill(signal, kept, bounded=self.pictures)
        return to_pixels(signal) if self.pictures else signal


@dataclass(frozen=True)
class Reading:
    """One way to score a model's samples."""

    finish: Finish
    scorer: Scorer

    def describe(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """Images and their features, on the CPU, from where workers can share them."""
        images = self.finish(signal)
        return images.cpu(), self.scorer.network.features(images, images.device).cpu()
