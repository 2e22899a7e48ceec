"""A protocol: everything but the operator that affects a score."""

import re
from dataclasses import dataclass
from typing import Any

from freqdiff.data.dataset import Dataset
from freqdiff.files import digest
from freqdiff.settings.sections import Settings


@dataclass(frozen=True)
class Protocol:
    dataset: Dataset
    settings: Settings
    device: str  # a GPU trains in bf16, a CPU in float32

    def as_json(self) -> dict[str, Any]:
        shape = list(self.dataset.train.shape[1:])
        data = {"name": self.dataset.name, "fingerprint": self.dataset.fingerprint, "shape": shape}
        return {"data": data, "device": self.device, **self.settings.scored()}

    @property
    def name(self) -> str:
        """Names the registered model, as in `mnist-5k-32px-ddpm-400steps-1f3a9c2e`."""
        height, width = self.dataset.train.shape[2:]
        size = f"{height}px" if height == width else f"{height}x{width}px"
        budget = f"{self.settings.recipe}-{self.settings.train.steps}steps"
        return f"{slug(self.dataset.name)}-{size}-{budget}-{digest(self.as_json())[:8]}"

    def describe(self, split: str) -> str:
        """What a figure on this split must carry. Figures that differ in it are never ranked together."""
        scoring = self.settings.eval
        references = min(scoring.references, len(getattr(self.dataset, split)))
        return (
            f"{scoring.extractor} at {scoring.input_px} px, {scoring.samples:,} samples "
            f"({scoring.sampler}, {self.sampler_steps(split)} steps) against {references:,} {split} images"
        )

    def floor_caveat(self, samples: int | None = None) -> str:
        """Fewer images score worse, so a floor from too few is too high."""
        real = len(self.dataset.train)
        enough = real >= (samples or self.settings.eval.samples)
        return "" if enough else f" (the real images are only {real:,}, which inflates their score)"

    def sampler_steps(self, split: str) -> int:
        return self.settings.eval.confirmation_steps if split == "test" else self.settings.eval.steps


def slug(name: str) -> str:
    """`name` as it can stand in a folder's name, a model URI and a shell command."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "images"
