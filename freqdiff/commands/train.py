"""The `train` command: training and saving one final model."""

from pathlib import Path
from typing import Any

import torch

from freqdiff.commands.evaluate import Evaluation
from freqdiff.commands.job import TrainingJob
from freqdiff.commands.plan import Plan, plan
from freqdiff.commands.prepared import Prepared
from freqdiff.commands.request import Request
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import require_empty
from freqdiff.runtime.pool import Pool, RayPool
from freqdiff.settings.options import Location, Options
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

    def __init__(self, dataset: Location, operator: AnyOperator, out: Location, options: Options) -> None:
        self.request = Request.check(dataset, options, {"run.parallel": 1}, operators=[operator])
        [self.operator] = self.request.operators
        self.out = Path(out).expanduser().resolve()
        if not (self.out / MODEL_FILE).exists():
            require_empty(self.out)
        if self.request.store.home.resolve().is_relative_to(self.out):
            raise InputError(
                f"--out {out} would hold the --home folder too: give the model a folder of its own."
            )

    def plan(self) -> Plan:
        return plan(self.request, model=f"{self.operator}, saved in {self.out}")

    def prepare(self) -> Prepared:
        protocol = (prepared := self.request.prepare()).protocol
        self.operator = protocol.fitted(self.operator)
        question = {"operator": self.operator.text_at(protocol.size)}
        question |= {"table": self.operator.table.fingerprint} if self.operator.table else {}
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
            # Loading the model checks that it is not damaged.
            Model.load(self.out, protocol.settings, torch.device("cpu"))
        return prepared

    def run(self) -> Evaluation:
        prepared = self.check_and_prepare()
        if not (self.out / MODEL_FILE).exists():
            self._train(prepared)
        saved = read_about(self.out)
        protocol = prepared.protocol
        measured = protocol.describe("validation") + protocol.floor_caveat()
        return Evaluation(
            **saved["validation"], real_images=prepared.real_score("validation"), measured=measured
        )

    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        return [] if (self.out / MODEL_FILE).exists() else [ONE_MODEL]

    def _kind_of_pool(self) -> type[Pool]:
        placement = self.request.placement
        return RayPool if placement.address or placement.settings.workers > 1 else Pool

    def _train(self, prepared: Prepared) -> None:
        settings = self.request.settings

        def keep(ending: Report) -> None:
            scores = {name: ending.run.final(name) for name in SCORES}
            stored = self.about | {
                "validation": scores,
                "settings": settings.model_dump(exclude={"run": True, "own": {"weights"}}),
            }
            stored |= {"units": units.as_json()} if (units := prepared.dataset.units) else {}
            save_model(self.out, ending, self.operator, prepared.protocol.spectrum(), stored)
            if settings.run.storage or self.request.placement.address:
                keep_model(self.out, self.ledger.folder)

        with self.session(prepared) as session:
            if restore_model(session.ledger, self.out):
                return
            number = session.ledger.settled
            seed = derive_seed(settings.seed)
            run = Run(
                f"train-{number:03}", "train", "", number, self.operator, seed, alias=self.about["operator"]
            )
            session.train(ONE_MODEL, iter([run]), keep)
            if (run := session.ledger.runs[run.name]).state != "complete":
                remedy = " Lower train.lr." if run.state == "diverged" else ""
                raise FreqdiffError(f"training {run.state}: {run.error}.{remedy}")
