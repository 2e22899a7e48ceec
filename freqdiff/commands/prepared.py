"""What a job computes once before its trials: scorers, reference scores and the task for the workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdiff.data.bands import BandSettings, BandTransform
from freqdiff.data.spectrum import Spectrum
from freqdiff.metrics.extractors import EachChannel, Extractor, FeatureNetwork, ThroughFunction
from freqdiff.metrics.scorer import Cached, Scorer, reference_statistics
from freqdiff.runtime.placement import Placement
from freqdiff.settings.sections import Settings
from freqdiff.tracking.store import make_default_database
from freqdiff.training.blueprint import PLAIN, Blueprint
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.images import training_images, training_labels, training_spectrum
from freqdiff.training.labels import Classes
from freqdiff.training.model import Model, check_own_model, fingerprint_of, starting_weights
from freqdiff.training.objective import Objective, ObjectiveTask, objective_name
from freqdiff.training.postprocessing import EvalSpec, Postprocess
from freqdiff.training.probe import PROBE_IMAGES, Probe
from freqdiff.training.protocol import ObjectiveProtocol, Protocol
from freqdiff.training.stock import stock_sampler
from freqdiff.training.trial import Evaluator, Task
from freqdiff.tuning.objective import fingerprint, logs_to_default_mlflow, pickled
from freqdiff.user_code import UserFunction

IMAGES_A_BATCH = 256


class Prepared:
    def __init__(self, protocol: Protocol, weights: Callable[[], Path | None], trains: bool = True) -> None:
        """`weights` is called on first use. It returns the extractor's file, or None for a user's own."""
        self.dataset, self.settings, self.weights = protocol.dataset, protocol.settings, weights
        self.pictures = self.dataset.units is None
        self._scorers: dict[tuple[str, BandSettings], Scorer] = {}
        self._labels = training_labels(self.dataset, self.settings.train)
        self.blueprint = PLAIN
        self._function: ThroughFunction | None = None
        files = {}
        if named := self.settings.eval.own_function:
            function = ThroughFunction(UserFunction.read(named), self.dataset.units)
            self._function = function.tried_on(self.dataset.train)
            files["features"] = self._function.fingerprint
        if trains:
            self.blueprint = Blueprint.of(self.settings, self._classes())
            check_own_model(self.settings, self.dataset.train.shape[1], protocol.size, self.blueprint)
        if self.blueprint.code:
            files["network"] = self.blueprint.code.fingerprint
        if trains and self.settings.own.weights:
            start, files["weights"] = starting_weights(self.settings)
            self.blueprint = replace(self.blueprint, weights=start)
        self.protocol = replace(protocol, files=files)
        if trains:
            stock_sampler(self.settings, protocol.size, self.pictures)

    def start_from(self, model: Model, steps_trained: int) -> None:
        """Make training start from the weights of a saved model."""
        weights = {  # NumPy has no bfloat16, which a user's network may have among its frozen weights.
            name: (value.float() if value.dtype == torch.bfloat16 else value).numpy()
            for name, value in model.network.state_dict().items()
        }
        self.blueprint = replace(self.blueprint, weights=weights, steps_trained=steps_trained)
        files = {**self.protocol.files, "weights": fingerprint_of(weights)}
        self.protocol = replace(self.protocol, files=files)

    def cached_work(self, split: str) -> Iterator[Cached]:
        """Yield the cache entries that scoring on a split needs. Fill each before asking for the next."""
        yield from self.reference_work(split, [self.settings.band.on_references])
        if split == "test":
            yield self.scorer(split).yardstick(self._untrained_images)

    def reference_work(self, split: str, bands: Iterable[BandSettings]) -> Iterator[Cached]:
        yield from (reference_statistics(*self._reference(split, each)) for each in bands)
        yield self.scorer(split).yardstick(self._real_samples(None))

    def scorer(self, split: str, bands: BandSettings | None = None) -> Scorer:
        bands = bands or self.settings.band.on_references
        if (split, bands) not in self._scorers:
            self._scorers[split, bands] = Scorer.build(*self._reference(split, bands))
        return self._scorers[split, bands]

    def real_score(self, split: str, count: int | None = None) -> dict[str, float]:
        """Return the scores of real training images, which are the floor at this number of samples."""
        return self.scorer(split).cached_score(self._real_samples(count))

    def floors(self, splits: Sequence[str]) -> dict[str, float]:
        return {split: self.real_score(split)[self.protocol.metric] for split in splits}

    def untrained_score(self) -> float:
        """Return the test score of Gaussian noise with the images' mean and spectrum, without training."""
        return self.scorer("test").cached_score(self._untrained_images)[self.protocol.metric]

    def main_eval(self, band: BandSettings) -> EvalSpec:
        """Return how the main score is measured.

        Omitted bands are refilled only if the data was corrupted on purpose. Otherwise there are no clean
        references, and a refilled band would be scored against the very noise that was omitted.
        """
        return Postprocess(
            self.pictures, band.omitted, band.refill and bool(band.corrupt)
        ), band.on_references

    def uncached_images(self, split: str) -> int:
        """Return about how many real and untrained images must have their features computed for a split."""
        scoring = self.settings.eval
        references = min(scoring.references, len(getattr(self.dataset, split)))
        yardsticks = scoring.samples * (2 if split == "test" else 1)
        return 0 if next(self.cached_work(split)).exists else references + yardsticks

    def probe(self, placement: Placement) -> Probe:
        images, settings = self._train_images, self.settings.model_copy(update={"run": placement.settings})
        return Probe(
            images[:PROBE_IMAGES].copy(),
            None if self._labels is None else self._labels[:PROBE_IMAGES].copy(),
            images.nbytes,
            self.protocol.spectrum(),
            self._extractor,
            settings,
            self.blueprint,
            placement.device,
            placement.threads,
        )

    def task(self, split: str, checkpoints: Checkpoints, placement: Placement) -> Any:
        return self.task_under(self.settings.band, {}, split, checkpoints, placement)

    def task_under(
        self,
        band: BandSettings,
        extra: Mapping[str, EvalSpec],
        split: str,
        checkpoints: Checkpoints,
        placement: Placement,
    ) -> Task:
        evals = {"": self.main_eval(band), **extra}
        return Task(
            images=self._train_images,
            labels=self._labels,
            spectrum=training_spectrum(self.dataset, self.settings.train, band),
            evaluators={
                name: Evaluator(step, self.scorer(split, bands)) for name, (step, bands) in evals.items()
            },
            shown=Postprocess(self.pictures, band.omitted, band.refill),
            settings=self.settings.model_copy(update={"band": band, "run": placement.settings}),
            blueprint=self.blueprint,
            sampler_steps=self.protocol.sampler_steps(split),
            evaluations=1 if split == "test" else self.settings.run.evaluations,
            device=self.protocol.device,
            threads=placement.threads,
            checkpoints=checkpoints,
        )

    def _classes(self) -> Classes | None:
        if self._labels is None:
            return None
        names = self.dataset.classes
        return Classes(names, tuple(np.bincount(self._labels, minlength=len(names)).tolist()))

    def _reference(self, split: str, bands: BandSettings) -> tuple[Extractor, np.ndarray, str, bool]:
        key = f"{self.dataset.fingerprint}/{split}/{bands.corrupt}/{bands.omit}"
        images = self._real(split, self.settings.eval.references, bands)
        return self._extractor, images, key, self.protocol.device == "cuda"

    def _real_samples(self, count: int | None) -> np.ndarray:
        return self._real("train", count or self.settings.eval.samples, self.settings.band.on_references)

    def _real(self, split: str, count: int, bands: BandSettings) -> np.ndarray:
        """Return the first `count` real images of a split, altered by `bands` as they are for scoring."""
        images = np.asarray(getattr(self.dataset, split)[:count])
        if not (bands.corrupt or bands.omit):
            return images
        chunks = BandTransform.of(bands, images.shape[2:]).chunks(images, split)
        return torch.cat([Postprocess(self.pictures)(chunk) for chunk in chunks]).numpy()

    @cached_property
    def _untrained_images(self) -> np.ndarray:
        spectrum, (postprocess, _) = self.protocol.spectrum(), self.main_eval(self.settings.band)
        generator = torch.Generator().manual_seed(0)
        sizes = map(len, torch.arange(self.settings.eval.samples).split(IMAGES_A_BATCH))
        return torch.cat([postprocess(spectrum.draw(size, generator)) for size in sizes]).numpy()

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
        return training_images(self.dataset, self.settings.train)


def stand_in_probe(settings: Settings, shape: Sequence[int], placement: Placement) -> Probe:
    """Return a probe that needs no download: random images, and an untrained Inception."""
    from torchvision.models import Inception3

    blueprint = Blueprint.stand_in(settings)
    if blueprint.code:  # Its network has not been tried yet if the images' channels are only a guess.
        check_own_model(settings, shape[0], (shape[1], shape[2]), blueprint)
    state = Inception3(aux_logits=False, init_weights=False).state_dict()
    weights = {name: value.numpy() for name, value in state.items() if not name.startswith(("Mixed_7", "fc"))}
    network = FeatureNetwork("inception", settings.eval.input_px or 299, weights, trained=False)
    signal = np.random.default_rng(0).random((PROBE_IMAGES, *shape), np.float32)
    pictures = shape[0] in (1, 3)
    images = (255 * signal).astype(np.uint8) if pictures else signal
    return Probe(
        images,
        np.zeros(PROBE_IMAGES, np.int64) if blueprint.classes else None,
        0,
        Spectrum.measure(images),
        network if pictures else EachChannel(network),
        settings.model_copy(update={"run": placement.settings}),
        blueprint,
        placement.device,
        placement.threads,
    )


class PreparedObjective:
    """Takes the place of `Prepared` when a user's own function trains and scores."""

    def __init__(
        self, objective: Objective, settings: Settings, images: Protocol | None, name: str | None
    ) -> None:
        self.pickled, self.logs_to_mlflow = pickled(objective), logs_to_default_mlflow(objective)
        self.protocol = ObjectiveProtocol(
            objective_name(objective), fingerprint(objective), settings, images, name
        )

    def cached_work(self, split: str) -> list[Cached]:
        return []

    def task(self, split: str, checkpoints: Checkpoints, placement: Placement) -> ObjectiveTask:
        if self.logs_to_mlflow:
            make_default_database()
        return ObjectiveTask(self.pickled, self.protocol.size, placement.threads)

    def floors(self, splits: Sequence[str]) -> dict[str, float]:
        return {}

    def untrained_score(self) -> None:
        return None
