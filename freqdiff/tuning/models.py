"""The jobs around one model: train it, sample from it, and score it or any images."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from freqdiff.data.dataset import load_images
from freqdiff.data.spectrum import Spectrum
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import require_empty, require_writable_beside
from freqdiff.progress import console, progress_bar
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.presets import flatten, override, preset_settings
from freqdiff.settings.sections import Settings
from freqdiff.tracking.registry import AnyOperator, find_operator
from freqdiff.training.grid import to_picture
from freqdiff.training.model import MODEL_FILE, Diverged, Model, read_about, save_model
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Report, Run
from freqdiff.tuning.plan import Plan, plan
from freqdiff.tuning.request import Location, Options, Prepared, Request, typed_changes
from freqdiff.tuning.results import Evaluation
from freqdiff.tuning.session import Session

SAMPLING_SETTINGS = "eval.sampler", "eval.steps", "run.device", "run.cores"
SCORES = "fid", "kid", "precision", "recall", "spectrum_error"


class Train:
    """One model, with a machine's cores or a GPU to itself. Running it again resumes it."""

    def __init__(self, dataset: Location, operator: AnyOperator, out: Location, options: Options) -> None:
        self.request = Request.check(dataset, options, flags={"run.parallel": 1})
        self.operator = find_operator(operator, self.request.store)
        self.out = Path(out).expanduser().resolve()
        if not (self.out / MODEL_FILE).exists():
            require_empty(self.out)
        if self.request.store.home.resolve().is_relative_to(self.out):
            raise InputError(
                f"--out {out} would hold the --home folder too: give the model a folder of its own."
            )

    def plan(self) -> Plan:
        return plan(self.request, model=f"{self.operator}, saved in {self.out}")

    def run(self) -> Evaluation:
        require_writable_beside(self.out)
        request, prepared = self.request, self.request.prepare()
        self.operator.trainable_weights(*prepared.size)
        about = {
            "protocol": prepared.protocol.as_json(),
            "seed": request.settings.seed,
            "operator": str(self.operator),
        }
        if not (self.out / MODEL_FILE).exists():
            self._train(prepared, about)
        saved = read_about(self.out)
        if any(saved[key] != value for key, value in about.items()):
            raise InputError(f"{self.out} already holds a model with other settings: choose another --out.")
        protocol = prepared.protocol
        measured = protocol.describe("validation") + protocol.floor_caveat()
        return Evaluation(
            **saved["validation"], real_images=prepared.real_score("validation"), measured=measured
        )

    def _train(self, prepared: Prepared, about: dict[str, Any]) -> None:
        settings = self.request.settings

        def keep(ending: Report) -> None:
            scores = {name: ending.run.score(name) for name in SCORES}
            stored = about | {"validation": scores, "settings": settings.model_dump(exclude={"run"})}
            save_model(self.out, ending, Spectrum.of(prepared.dataset), stored)

        with Session.open(self.request, prepared, "train", operator=about["operator"]) as session:
            number = sum(run.settled for run in session.ledger.runs.values())
            run = Run(
                f"train-{number:03}", "train", "", number, str(self.operator), derive_seed(settings.seed)
            )
            session.execute("validation", iter([run]), 1, keep)
            if (run := session.ledger.runs[run.name]).state != "complete":
                remedy = " Lower train.lr." * (run.state == "diverged")
                raise FreqdiffError(f"training {run.state}: {run.error}.{remedy}")


class Evaluate:
    """A saved model, which is scored under its own settings, or any images, against the test split."""

    def __init__(self, target: Location, dataset: Location, options: Options) -> None:
        self.target = Path(target).expanduser()
        if not self.target.exists():
            raise InputError(f"{self.target} does not exist: give a model's folder, or images.")
        self.is_model = (self.target / MODEL_FILE).is_file()
        base = _saved_settings(self.target, typed_changes(options)) if self.is_model else None
        if base and (preset := options.get("preset")):
            base = base.model_copy(update={"eval": preset_settings(preset).eval})
        self.request = Request.check(dataset, options | {"local": True}, {"run.parallel": 1}, base)

    def plan(self) -> Plan:
        lines = plan(self.request, scoring=f"{self.target}, against the test split")
        unrelated = {"training", "record"} | (set() if self.is_model else {"score"})
        return {topic: text for topic, text in lines.items() if topic not in unrelated}

    def run(self) -> Evaluation:
        prepared, settings = self.request.prepare(), self.request.settings
        torch.set_num_threads(self.request.placement.threads)
        if self.is_model:
            model = Model.load(self.target, settings, torch.device(self.request.placement.device))
            drawn, real = tuple(model.process.spectrum.mean.shape), prepared.dataset.test.shape[1:]
            if drawn != real:
                raise InputError(
                    f"the model draws {drawn} images, but the data's are {real}: check data.size."
                )
            if read_about(self.target)["protocol"]["data"]["fingerprint"] != prepared.dataset.fingerprint:
                console.print(
                    "This is not the very set that the model trained on, so it may have seen test images."
                )
            images = torch.cat(list(_draw(model, settings.eval.samples, settings.seed))).numpy()
            measured = prepared.protocol.describe("test")
        else:
            images = load_images(self.target, like=prepared.dataset)
            measured = f"{len(images):,} images, {prepared.scorer('test').description} of the test split"
        scores = prepared.scorer("test").score(images)
        measured += prepared.protocol.floor_caveat(len(images))
        return Evaluation(**scores, real_images=prepared.real_score("test", len(images)), measured=measured)


def sample(folder: Location, count: int, seed: int, changes: Mapping[str, Any] | None) -> Iterator[Tensor]:
    """Batches of uint8 images from a saved model."""
    if count < 1:
        raise InputError(f"the number of samples should be at least 1, not {count}.")
    folder = Path(folder).expanduser()
    changes = flatten(changes or {})
    settings = override(_saved_settings(folder, changes), changes)
    for key in changes.keys() - SAMPLING_SETTINGS:
        raise InputError(f"{key} has no effect on sampling, which takes {', '.join(SAMPLING_SETTINGS)}.")
    placement = Placement.on([this_machine()], settings.run).changed(parallel=1)
    torch.set_num_threads(placement.threads)
    return _draw(Model.load(folder, settings, torch.device(placement.device)), count, seed)


def save_samples(
    folder: Location, count: int, seed: int, changes: Mapping[str, Any] | None, out: Path
) -> None:
    require_empty(out)
    batches = sample(folder, count, seed, changes)
    out.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(image for batch in batches for image in batch.numpy()):
        to_picture(image).save(out / f"{number:0{len(str(count - 1))}}.png")


def _draw(model: Model, count: int, seed: int) -> Iterator[Tensor]:
    """With as many sampler steps as confirmation uses."""
    with progress_bar("Sampling", count) as advance:
        try:
            for batch in model.batches(count, seed, model.settings.eval.confirmation_steps):
                yield batch.cpu()
                advance(len(batch))
        except Diverged as error:
            raise FreqdiffError(f"this model cannot sample: {error}.") from None


def _saved_settings(folder: Path, changes: Mapping[str, Any]) -> Settings:
    settings = Settings.checked(read_about(folder).get("settings"), str(folder / MODEL_FILE))
    before, after = (flatten(s.model_dump()) for s in (settings, override(settings, changes)))
    for key in before:
        if key.startswith(("network.", "train.", "recipe")) and before[key] != after[key]:
            raise InputError(f"{key} was fixed when the model was trained: leave it out.")
    return settings
