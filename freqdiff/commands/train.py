"""The `train` command: training and saving one final model, from scratch or from a saved one."""

from pathlib import Path
from typing import Any

import torch

from freqdiff.commands.evaluate import Evaluation
from freqdiff.commands.plan import Plan, plan
from freqdiff.commands.prepared import Prepared
from freqdiff.commands.request import Request, flagged_changes
from freqdiff.commands.saved import (
    held_out,
    refuse_scoring_code,
    require_fit,
    saved_settings,
    trainings,
    trust,
)
from freqdiff.commands.training_job import TrainingJob
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import require_empty
from freqdiff.noise.operator import Size
from freqdiff.runtime.pool import Pool, RayPool
from freqdiff.settings.options import Data, Location, Options
from freqdiff.settings.presets import override
from freqdiff.settings.sections import Settings
from freqdiff.terminal import some_of
from freqdiff.tracking.copies import keep_model, restore_model
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.model import MODEL_FILE, Model, read_about, save_model
from freqdiff.training.records import Report, Run, derive_seed
from freqdiff.tuning.budget import Phase

SCORES = "fid", "kid", "precision", "recall", "spectrum_error"
ONE_MODEL = Phase("validation", 1, 1)


class Train(TrainingJob):
    """Trains one model, which gets a whole GPU or a machine's cores. Running the job again resumes it."""

    takes_all_images = True

    def __init__(
        self, dataset: Data, operator: AnyOperator | None, out: Location | None, options: Options
    ) -> None:
        if out is None:
            raise InputError("train needs out=, a new folder for the model.")
        self.out = Path(out).expanduser().resolve()
        self.earlier = Path(given).expanduser() if (given := options.get("continue_from")) else None
        if (operator := operator or self.earlier) is None:
            raise InputError("train needs an --operator, such as white, or a model to --continue-from.")
        base = _settings_to_continue(self.earlier, self.out, options) if self.earlier else None
        options = options | {"continue_from": None}
        self.request = Request.check(dataset, options, {"run.parallel": 1}, base, [operator])
        [self.operator] = self.request.operators
        if not (self.out / MODEL_FILE).exists():
            require_empty(self.out)
        if self.request.store.home.resolve().is_relative_to(self.out):
            raise InputError(
                f"--out {out} would hold the --home folder too: give the model a folder of its own."
            )

    def plan(self) -> Plan:
        lines = plan(self.request, model=f"{self.operator}, saved in {self.out}")
        if self.earlier:
            before, more = _steps_behind(self.earlier), self.request.settings.describe_training()
            lines["training"] = f"continues {self.earlier} after {before:,} steps, with {more}"
        return lines

    def check_at(self, size: Size) -> None:
        super().check_at(size)
        if self.earlier:
            self._load(self.earlier)

    def prepare(self) -> Prepared:
        prepared = self.request.prepare()
        if prepared.blueprint.code:
            trust(prepared.blueprint.code)
        if self.earlier:
            prepared.start_from(self._fitting(self.earlier, prepared), _steps_behind(self.earlier))
        protocol = prepared.protocol
        self.operator = protocol.fitted(self.operator)
        question: dict[str, Any] = {"operator": self.operator.text_at(protocol.size)}
        question |= {"table": self.operator.table.fingerprint} if self.operator.table else {}
        question |= {"steps_before": prepared.blueprint.steps_trained} if self.earlier else {}
        self.about: dict[str, Any] = {
            "protocol": protocol.as_json(),
            "seed": protocol.settings.seed,
            **question,
        }
        if not (self.out / MODEL_FILE).exists():
            self.ledger = self.request.ledger_for(protocol, "train", **question)
        elif any(read_about(self.out).get(key) != value for key, value in self.about.items()):
            raise InputError(f"{self.out} already holds a model with other settings: choose another --out.")
        else:
            self._load(self.out)  # Loading the model checks that it is not damaged.
        self.history = {"earlier": trainings(self.earlier)} if self.earlier else {}
        return prepared

    def run(self) -> Evaluation:
        prepared = self.check_and_prepare()
        if not (self.out / MODEL_FILE).exists():
            self._train(prepared)
        saved = read_about(self.out)
        protocol = prepared.protocol
        measured = protocol.describe("validation") + protocol.floor_caveat()
        real, unseen = prepared.real_score("validation"), held_out(self.out, prepared.dataset)
        return Evaluation(**saved["validation"], real_images=real, measured=measured, held_out=unseen)

    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        return [] if (self.out / MODEL_FILE).exists() else [ONE_MODEL]

    def _kind_of_pool(self) -> type[Pool]:
        placement = self.request.placement
        return RayPool if placement.address or placement.settings.workers > 1 else Pool

    def _load(self, folder: Path) -> Model:
        return Model.load(folder, self.request.settings, torch.device("cpu"))

    def _fitting(self, folder: Path, prepared: Prepared) -> Model:
        require_fit(model := self._load(folder), prepared.dataset)
        if model.classes and model.classes.names != prepared.dataset.classes:
            ours, theirs = (some_of(list(names)) for names in (model.classes.names, prepared.dataset.classes))
            raise InputError(f"the model's classes ({ours}) are not the data's ({theirs}).")
        return model

    def _train(self, prepared: Prepared) -> None:
        settings, blueprint = self.request.settings, prepared.blueprint

        def keep(ending: Report) -> None:
            scores = {name: ending.run.final(name) for name in SCORES}
            stored = {
                **self.about,
                **self.history,
                "validation": scores,
                "settings": settings.model_dump(exclude={"run": True, "own": {"weights"}}),
            }
            stored |= {"units": units.as_json()} if (units := prepared.dataset.units) else {}
            stored |= {"classes": blueprint.classes.as_json()} if blueprint.classes else {}
            save_model(self.out, ending, self.operator, prepared.protocol.spectrum(), stored, blueprint.code)
            if settings.run.storage or self.request.placement.address:
                keep_model(self.out, self.ledger.folder)

        with self.session(prepared) as session:
            if restore_model(session.ledger, self.out):
                return
            number = session.ledger.settled
            # Under the earlier training's seed, a continued model would see the same batches and noise again.
            seed = derive_seed(settings.seed, *([blueprint.steps_trained] if self.earlier else []))
            run = Run(
                f"train-{number:03}", "train", "", number, self.operator, seed, alias=self.about["operator"]
            )
            session.train(ONE_MODEL, iter([run]), keep)
            if (run := session.ledger.runs[run.name]).state != "complete":
                remedy = " Lower train.lr." if run.state == "diverged" else ""
                raise FreqdiffError(f"training {run.state}: {run.error}.{remedy}")


def _settings_to_continue(earlier: Path, out: Path, options: Options) -> Settings:
    changes = flagged_changes(options)
    settings = saved_settings(earlier, changes, trains=True)
    refuse_scoring_code(earlier, settings, changes)
    if out.is_relative_to(earlier.resolve()):
        raise InputError(f"{earlier} stays as it is: give the continued model another folder as --out.")
    if options.get("preset"):
        raise InputError(
            "--continue-from takes the model's settings, not a preset's: change them with --set."
        )
    if settings.train.all_images and not override(settings, changes).train.all_images:
        raise InputError(f"{earlier} has trained on all the images already, so train.all_images stays true.")
    return settings


def _steps_behind(model: Path) -> int:
    return sum(training["steps"] for training in trainings(model))
