"""The images of a job, and what is computed from them once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdiff.data.bands import BandSettings
from freqdiff.data.spectrum import Spectrum
from freqdiff.data.treatment import Treatment
from freqdiff.metrics.features import FeatureNetwork
from freqdiff.metrics.lenses import EachChannel, Extractor, ThroughFunction
from freqdiff.metrics.scorer import Runner, Scorer
from freqdiff.training.building import Weights, check_own_model, starting_weights
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.protocol import Protocol
from freqdiff.training.reading import Finish, Reading
from freqdiff.training.trial import Task
from freqdiff.user_code import UserFunction

IMAGES_A_BATCH = 256
Way = tuple[Finish, BandSettings]  # what is done to samples, and to the real images they are scored against


class Prepared:
    def __init__(self, protocol: Protocol, weights: Callable[[], Path | None], trains: bool = True) -> None:
        """`weights` finds the extractor's when they are first needed. A user's function has none."""
        self.dataset, self.settings, self.weights = protocol.dataset, protocol.settings, weights
        self.pictures = self.dataset.units is None
        self._scorers: dict[tuple[str, BandSettings], Scorer] = {}
        self._untrained: float | None = None
        self.start: Weights | None = None
        self._function: ThroughFunction | None = None
        files = {}
        if named := self.settings.eval.own_function:
            self._function = ThroughFunction(UserFunction.read(named), self.dataset.units).tried_on(
                self.dataset.train
            )
            files["features"] = self._function.fingerprint
        if trains:
            check_own_model(self.settings, self.dataset.train.shape[1], protocol.size)
        if trains and self.settings.own.weights:
            self.start, files["weights"] = starting_weights(self.settings)
        self.protocol = replace(protocol, files=files)

    def scorer(self, split: str, on: Runner = call, bands: BandSettings | None = None) -> Scorer:
        scoring, bands = self.settings.eval, bands or self.settings.band.on_references
        if (split, bands) not in self._scorers:
            key = f"{self.dataset.fingerprint}/{split}/{bands.corrupt}/{bands.omit}"
            real, on_gpu = self.real(split, scoring.references, bands), self.protocol.device == "cuda"
            self._scorers[split, bands] = Scorer.build(self._extractor, real, key, on, on_gpu)
        return self._scorers[split, bands]

    def real(self, split: str, count: int, bands: BandSettings) -> np.ndarray:
        """The first real images of a split, after `bands`, as a score sees them."""
        images = np.asarray(getattr(self.dataset, split)[:count])
        if not (bands.corrupt or bands.omit):
            return images
        chunks = Treatment.of(bands, images.shape[2:]).chunks(images, split)
        return torch.cat([Finish(self.pictures)(chunk) for chunk in chunks]).numpy()

    def real_score(self, split: str, count: int | None = None, on: Runner = call) -> dict[str, float]:
        """What real training images score: the floor that sample counts this small impose."""
        real = self.real("train", count or self.settings.eval.samples, self.settings.band.on_references)
        return self.scorer(split, on).cached_score(real, on)

    def floors(self, splits: Sequence[str], on: Runner = call) -> dict[str, float]:
        return {split: self.real_score(split, on=on)[self.protocol.metric] for split in splits}

    def untrained_score(self, on: Runner = call) -> float:
        """The test score of Gaussian noise with the images' mean and spectrum, which takes no training."""
        if self._untrained is None:
            band, spectrum = self.settings.band, self.protocol.spectrum()
            generator, finish = torch.Generator().manual_seed(0), self.main_way(band)[0]
            sizes = map(len, torch.arange(self.settings.eval.samples).split(IMAGES_A_BATCH))
            images = torch.cat([finish(spectrum.draw(size, generator)) for size in sizes])
            self._untrained = self.scorer("test", on).cached_score(images.numpy(), on)[self.protocol.metric]
        return self._untrained

    def main_way(self, band: BandSettings) -> Way:
        """With no clean images to score against, a refilled band could only be judged by its noise."""
        return Finish(self.pictures, band.omitted, band.refill and bool(band.corrupt)), band.on_references

    def task(self, split: str, checkpoints: Checkpoints, threads: int, on: Runner = call) -> Any:
        return self.task_under(self.settings.band, {}, split, checkpoints, threads, on)

    def task_under(
        self,
        band: BandSettings,
        more_ways: Mapping[str, Way],
        split: str,
        checkpoints: Checkpoints,
        threads: int,
        on: Runner,
    ) -> Task:
        ways = {"": self.main_way(band), **more_ways}
        return Task(
            images=self._train_images,
            spectrum=Spectrum.of(self.dataset, band),
            readings={name: Reading(way[0], self.scorer(split, on, way[1])) for name, way in ways.items()},
            shown=Finish(self.pictures, band.omitted, band.refill),
            settings=self.settings.model_copy(update={"band": band}),
            start=self.start,
            sampler_steps=self.protocol.sampler_steps(split),
            evaluations=1 if split == "test" else self.settings.run.evaluations,
            device=self.protocol.device,
            threads=threads,
            checkpoints=checkpoints,
        )

    @cached_property
    def _extractor(self) -> Extractor:
        if (weights := self.weights()) is None:
            assert self._function
            return self._function
        network = FeatureNetwork.read(self.settings.eval.extractor, self.settings.eval.input_px, weights)
        if self._function:
            return replace(self._function, then=network)
        return network if self.pictures else EachChannel(network)

    @cached_property
    def _train_images(self) -> np.ndarray:
        """One plain array, which Ray shares between tasks and workers without a copy."""
        return np.asarray(self.dataset.train)
