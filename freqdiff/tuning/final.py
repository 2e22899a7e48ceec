"""Training one final model."""

from pathlib import Path
from typing import Any

import torch

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import require_empty
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.registry import AnyOperator
from freqdiff.training.model import MODEL_FILE, Model, read_about, save_model
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Report, Run, saved_form
from freqdiff.tuning.job import Job
from freqdiff.tuning.plan import Plan, plan
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.request import Location, Options, Request
from freqdiff.tuning.results import Evaluation
from freqdiff.tuning.session import Session, locate

SCORES = "fid", "kid", "precision", "recall", "spectrum_error"


class Train(Job):
    """One model, with a machine's cores or a GPU to itself. Running it again resumes it."""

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
        self.question = {"operator": self.operator.text_at(protocol.size)}
        self.question |= {"table": self.operator.table.fingerprint} if self.operator.table else {}
        self.about = {"protocol": protocol.as_json(), "seed": protocol.settings.seed, **self.question}
        if not (self.out / MODEL_FILE).exists():
            Ledger.check(*locate(self.request, protocol, "train", **self.question))
        elif any(read_about(self.out).get(key) != value for key, value in self.about.items()):
            raise InputError(f"{self.out} already holds a model with other settings: choose another --out.")
        else:
            Model.load(self.out, protocol.settings, torch.device("cpu"))  # a damaged one is not done
        return prepared

    def perform(self, prepared: Prepared) -> Evaluation:
        if not (self.out / MODEL_FILE).exists():
            self._train(prepared, self.about)
        saved = read_about(self.out)
        protocol = prepared.protocol
        measured = protocol.describe("validation") + protocol.floor_caveat()
        return Evaluation(
            **saved["validation"], real_images=prepared.real_score("validation"), measured=measured
        )

    def _train(self, prepared: Prepared, about: dict[str, Any]) -> None:
        settings = self.request.settings

        def keep(ending: Report) -> None:
            scores = {name: ending.run.score(name) for name in SCORES}
            stored = about | {
                "validation": scores,
                "settings": settings.model_dump(exclude={"run": True, "own": {"weights"}}),
            }
            stored |= {"units": units.as_json()} if (units := prepared.dataset.units) else {}
            save_model(self.out, ending, self.operator, prepared.protocol.spectrum(), stored)

        with Session.open(self.request, prepared, "train", **self.question) as session:
            number = sum(run.settled for run in session.ledger.runs.values())
            seed, saved = derive_seed(settings.seed), saved_form(self.operator)
            run = Run(f"train-{number:03}", "train", "", number, about["operator"], seed, saved=saved)
            session.execute("validation", iter([run]), 1, keep)
            if (run := session.ledger.runs[run.name]).state != "complete":
                remedy = " Lower train.lr." * (run.state == "diverged")
                raise FreqdiffError(f"training {run.state}: {run.error}.{remedy}")
