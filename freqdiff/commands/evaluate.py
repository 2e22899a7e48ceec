"""The `evaluate` command, and the Judge that scores images inside a user's own objective."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from freqdiff.commands.job import Job
from freqdiff.commands.plan import Plan, plan
from freqdiff.commands.prepared import Prepared
from freqdiff.commands.request import Request, flagged_changes
from freqdiff.commands.sample import draw
from freqdiff.commands.saved import held_out, refuse_scoring_code, require_fit, saved_settings
from freqdiff.data.bands import to_pixels, to_signal
from freqdiff.data.dataset import Dataset, load_images
from freqdiff.data.sources.memory import as_location
from freqdiff.errors import InputError
from freqdiff.noise.operator import Size
from freqdiff.settings.options import Data, Options
from freqdiff.settings.presets import preset_settings
from freqdiff.system import as_a_guest
from freqdiff.training.model import MODEL_FILE, Model
from freqdiff.training.objective import SPLIT


@dataclass(frozen=True)
class Evaluation:
    fid: float
    kid: float
    precision: float
    recall: float
    spectrum_error: float
    real_images: dict[str, float]  # the same metrics for as many real training images
    measured: str
    held_out: bool | None  # whether training never saw the real images; None if freqdiff cannot tell

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))


class Evaluate(Job):
    """Scores a saved model, under its own settings, or any images against the test split."""

    trains = False

    def __init__(self, target: Data, dataset: Data, options: Options) -> None:
        self.target = Path(as_location(target)).expanduser()
        if not self.target.exists():
            raise InputError(f"{self.target} does not exist: give a model's folder, or images.")
        self.is_model = (self.target / MODEL_FILE).is_file()
        changes = flagged_changes(options)
        if base := saved_settings(self.target, changes) if self.is_model else None:
            refuse_scoring_code(self.target, base, changes)
        if base and (preset := options.get("preset")):
            own = base.eval.model_dump(include={"extractor", "decoder"}) if base.eval.own_function else {}
            own |= {"sampler": "stock"} if base.eval.sampler == "stock" else {}
            own["guidance"] = base.eval.guidance
            base = base.model_copy(update={"eval": preset_settings(preset).eval.model_copy(update=own)})
        self.request = Request.check(dataset, options | {"local": True}, {"run.parallel": 1}, base)
        self.split = SPLIT.get() or "test"  # Inside a search's trial, the test images must stay unseen.

    def plan(self) -> Plan:
        lines = plan(self.request, scoring=f"{self.target}, against the {self.split} split")
        unrelated = {"training", "schedule", "record"} | (set() if self.is_model else {"score"})
        return {topic: text for topic, text in lines.items() if topic not in unrelated}

    def check_at(self, size: Size) -> None:
        super().check_at(size)
        if self.is_model:
            self._model()

    def prepare(self) -> Prepared:
        dataset = (prepared := self.request.prepare(trains=False)).dataset
        self.scored = self._model_of(dataset) if self.is_model else load_images(self.target, like=dataset)
        self.held_out = held_out(self.target, dataset) if self.is_model else None
        return prepared

    def run(self) -> Evaluation:
        prepared, settings, split = self.check_and_prepare(), self.request.settings, self.split
        if not SPLIT.get():
            torch.set_num_threads(self.request.placement.threads)
        postprocess = prepared.main_eval(settings.band)[0]
        if isinstance(self.scored, Model):
            images = torch.cat(
                [postprocess(signal).cpu() for signal in self._signals(self.scored, prepared.dataset)]
            )
            measured = prepared.protocol.describe(split)
        else:
            images = torch.from_numpy(self.scored)
            images = postprocess(to_signal(images)) if settings.band.on_references.omit else images
            measured = prepared.protocol.describe_images(split, f"{len(images):,} images")
        scores = prepared.scorer(split).score(images.numpy())
        measured += prepared.protocol.floor_caveat(len(images))
        real = prepared.real_score(split, len(images))
        return Evaluation(**scores, real_images=real, measured=measured, held_out=self.held_out)

    def _model(self) -> Model:
        return Model.load(self.target, self.request.settings, torch.device(self.request.placement.device))

    def _model_of(self, dataset: Dataset) -> Model:
        require_fit(model := self._model(), dataset)
        return model

    def _signals(self, model: Model, dataset: Dataset) -> Iterator[Tensor]:
        """Yield the model's samples, on the data set's scale."""
        settings = self.request.settings
        for signal in draw(model, settings.eval.samples, settings.seed):
            if model.units and dataset.units and model.units != dataset.units:
                signal = torch.from_numpy(dataset.units.normalise(model.units.restore(signal.cpu().numpy())))
            yield signal


class Judge:
    """Computes freqdiff's metrics for a user's own objective. Make it once: it is sent whole to workers.

    In a search's trials it scores against the validation split, and in confirmation against the test split.
    """

    @as_a_guest()
    def __init__(self, dataset: Data, **options: Unpack[Options]) -> None:
        prepared = Request.check(dataset, options | {"local": True}).prepare(trains=False)
        if prepared.settings.band.corrupt or prepared.settings.band.omit:
            raise InputError("a Judge scores images as they are: corrupt or filter them in your own code.")
        self._units = prepared.dataset.units
        self._train = np.asarray(prepared.dataset.train)
        self._scorers = {split: prepared.scorer(split) for split in ("validation", "test")}

    @property
    def train_images(self) -> Tensor:
        """Return the training split, never scored against: uint8 pictures, or values in original units."""
        return torch.tensor(self._units.restore(self._train) if self._units else self._train)

    def __call__(self, samples: Tensor | np.ndarray) -> dict[str, float]:
        """Return every metric for samples like `train_images`. Pictures may also be floats on [−1, 1]."""
        images = torch.as_tensor(samples).detach()
        if not images.isfinite().all():
            return {"fid": float("nan")}
        if self._units and images.ndim == 4 and images.shape[1:] == self._train.shape[1:]:
            images = torch.from_numpy(self._units.normalise(images.cpu().double().numpy())).to(images.device)
        elif images.is_floating_point() and not self._units:
            if images.numel() and images.min() >= 0 and self._train[:100].min() < 127:
                raise InputError("these samples have no negative value: give uint8, or floats on [−1, 1].")
            images = to_pixels(images.float())
        return self._scorers[SPLIT.get() or "validation"].score(images)
