"""Training one final model."""

from pathlib import Path
from typing import Any

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.files import require_empty, require_writable_beside
from freqdiff.tracking.registry import AnyOperator, find_operator
from freqdiff.training.model import MODEL_FILE, read_about, save_model
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Report, Run, saved_form
from freqdiff.tuning.plan import Plan, plan
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.request import Location, Options, Request
from freqdiff.tuning.results import Evaluation
from freqdiff.tuning.session import Session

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
        self.operator = prepared.protocol.fitted(self.operator)
        about = {
            "protocol": prepared.protocol.as_json(),
            "seed": request.settings.seed,
            "operator": self.operator.text_at(prepared.protocol.size),
        } | ({"table": self.operator.table.fingerprint} if self.operator.table else {})
        if not (self.out / MODEL_FILE).exists():
            self._train(prepared, about)
        saved = read_about(self.out)
        if any(saved.get(key) != value for key, value in about.items()):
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
            stored = about | {
                "validation": scores,
                "settings": settings.model_dump(exclude={"run": True, "own": {"weights"}}),
            }
            stored |= {"units": units.as_json()} if (units := prepared.dataset.units) else {}
            save_model(self.out, ending, self.operator, prepared.protocol.spectrum(), stored)

        question = {key: about[key] for key in ("operator", "table") if key in about}
        with Session.open(self.request, prepared, "train", **question) as session:
            number = sum(run.settled for run in session.ledger.runs.values())
            seed, saved = derive_seed(settings.seed), saved_form(self.operator)
            run = Run(f"train-{number:03}", "train", "", number, about["operator"], seed, saved=saved)
            session.execute("validation", iter([run]), 1, keep)
            if (run := session.ledger.runs[run.name]).state != "complete":
                remedy = " Lower train.lr." * (run.state == "diverged")
                raise FreqdiffError(f"training {run.state}: {run.error}.{remedy}")
