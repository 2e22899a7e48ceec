"""A protocol: everything but the operator that affects a score."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from freqdiff.data.bands import kept_frequencies
from freqdiff.data.dataset import Dataset
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.stock import STOCK
from freqdiff.files import digest
from freqdiff.noise.operator import Operator, Size
from freqdiff.settings.sections import Settings
from freqdiff.training.images import training_spectrum
from freqdiff.training.objective import SCORE

# Raise this when a release trains, samples or seeds differently under the same settings, so that old and
# new scores are never mixed in one search or registered model.
METHOD = 2


@dataclass(frozen=True)
class Protocol:
    dataset: Dataset
    settings: Settings
    device: str  # The device affects scores: a GPU trains in bf16, and a CPU in float32.
    files: Mapping[str, str] = field(default_factory=dict)  # fingerprints of the files that settings name
    # A search's baseline and searched settings, if it has any. Its `best` means nothing under others.
    against: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        shape = list(self.dataset.train.shape[1:])
        data = {"name": self.dataset.name, "fingerprint": self.dataset.fingerprint, "shape": shape}
        files = {"files": dict(self.files)} if self.files else {}
        scored = self.settings.scored(self.size)
        return {"method": METHOD, "data": data, "device": self.device, **scored, **files, **self.against}

    @property
    def images(self) -> Self:
        return self

    @property
    def subject(self) -> str:
        return self.dataset.name

    @property
    def metric(self) -> str:
        return self.settings.eval.objective

    @property
    def size(self) -> Size:
        return self.dataset.train.shape[2], self.dataset.train.shape[3]

    @property
    def name(self) -> str:
        """Return the registered model's name, such as `mnist-5k-32px-ddpm-400steps-1f3a9c2e`."""
        height, width = self.size
        size = f"{height}px" if height == width else f"{height}x{width}px"
        budget = f"{self.settings.recipe}-{self.settings.train.steps}steps"
        return f"{slug(self.subject)}-{size}-{budget}-{digest(self.as_json())[:8]}"

    @property
    def budget(self) -> str:
        return self.settings.describe_training()

    def spectrum(self) -> Spectrum:
        return training_spectrum(self.dataset, self.settings.train, self.settings.band)

    def fitted(self, operator: Operator) -> Operator:
        """Return `operator` fitted to these images, or raise if no model could train with it."""
        operator = operator.fixed_at(self.size, self.spectrum().power)
        operator.trainable(*self.size, kept_frequencies(self.settings.band.omitted, *self.size))
        return self.recorded(operator)

    def recorded(self, operator: Operator) -> Operator:
        """Return `operator` with the size, recipe, schedule and sampling that it is tried under."""
        recipe, scheduler = self.settings.recipe, self.settings.own.scheduler
        stock = self.settings.eval.sampler == STOCK
        return replace(operator.fixed_at(self.size), recipe=recipe, scheduler=scheduler, stock=stock)

    def describe(self, split: str) -> str:
        """Describe how scores on `split` are measured. Only scores measured alike are ranked together."""
        scoring = self.settings.eval
        drawn = f"{scoring.samples:,} samples ({scoring.sampler}, {self.sampler_steps(split)} steps)"
        drawn += f" at guidance {scoring.guidance:g}" if scoring.guidance != 1 else ""
        return self.describe_images(split, drawn)

    def describe_images(self, split: str, images: str) -> str:
        scoring, band = self.settings.eval, self.settings.band
        references = min(scoring.references, len(getattr(self.dataset, split)))
        caveat = ", which are not corrupted" if band.corrupt else ""
        if omitted := band.on_references.omit:
            caveat = f", both sides without the band {omitted}, since there are no clean images"
        if self.settings.train.all_images:
            caveat += ", which are not held out if train.all_images was used on this set"
        features = scoring.describe_features(pictures=self.dataset.units is None)
        return f"{features}, {images} against {references:,} {split} images{caveat}"

    def floor_caveat(self, samples: int | None = None) -> str:
        """Return a caveat if there are fewer real images than samples, which inflates their score."""
        real = len(self.dataset.train)
        enough = real >= (samples or self.settings.eval.samples)
        return "" if enough else f" (the real images are only {real:,}, which inflates their score)"

    def sampler_steps(self, split: str) -> int:
        return self.settings.eval.confirmation_steps if split == "test" else self.settings.eval.steps


@dataclass(frozen=True)
class ObjectiveProtocol:
    """The protocol of a user's own objective, of which only the code and perhaps the images are known."""

    function: str
    fingerprint: str
    settings: Settings
    images: Protocol | None
    # The search's name stands for inputs that the code does not show, such as the files that it reads.
    search_name: str | None = None
    against: Mapping[str, Any] = field(default_factory=dict)
    metric = SCORE

    def as_json(self) -> dict[str, Any]:
        data = self.images.as_json()["data"] if self.images else {"name": self.subject}
        size = self.size and list(self.size)
        objective = {"name": self.function, "code": self.fingerprint}
        objective |= {"search_name": self.search_name} if self.search_name else {}
        return {"method": METHOD, "data": data, "size": size, "objective": objective, **self.against}

    @property
    def subject(self) -> str:
        return self.images.subject if self.images else self.function

    @property
    def size(self) -> Size | None:
        return self.images.size if self.images else self.settings.data.size

    @property
    def name(self) -> str:
        names = dict.fromkeys(filter(None, [self.subject, self.function, self.search_name]))
        return f"{slug('-'.join(names))}-{digest(self.as_json())[:8]}"

    @property
    def budget(self) -> str:
        return f"your objective {self.function}"

    def recorded(self, operator: Operator) -> Operator:
        return operator.fixed_at(self.size) if self.size else operator

    def describe(self, split: str) -> str:
        seed = ", on a fresh seed" if split == "test" else ""
        return f"the last that {self.function} gave{seed}; lower is better"


AnyProtocol = Protocol | ObjectiveProtocol


def slug(name: str) -> str:
    """Return `name` in a form that is safe in a folder name, a model URI and a shell command."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "images"
