"""The job that runs an experiment, through a search's trials, ledger and record."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import call
from pathlib import Path
from typing import Any

from freqdiff.data.bands import BandSettings
from freqdiff.data.treatment import Treatment
from freqdiff.errors import InputError, unknown
from freqdiff.experiments.design import Arm, Experiment, Results, TasksByGroup
from freqdiff.experiments.forward import Figure2
from freqdiff.experiments.selective import Table2
from freqdiff.experiments.sweep import Figure3, Table1
from freqdiff.experiments.writing import markdown, write_outcome
from freqdiff.files import digest, folder_atomically, require_empty
from freqdiff.metrics.scorer import Runner
from freqdiff.noise.operator import Size
from freqdiff.report import words
from freqdiff.report.sheet import records
from freqdiff.tracking.ledger import Ledger
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.protocol import Protocol
from freqdiff.training.randomness import derive_seed
from freqdiff.training.run import Run
from freqdiff.tuning.confirmation import settle
from freqdiff.tuning.job import Job
from freqdiff.tuning.plan import Plan, plan
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.repeat import repeat_files
from freqdiff.tuning.request import Location, Options, Request
from freqdiff.tuning.session import Session, locate

EXPERIMENTS = {kind.name: kind for kind in (Figure2, Table1, Figure3, Table2)}
SEEDS = 3


@dataclass(frozen=True)
class Reproduction:
    markdown: str
    rows: list[dict[str, Any]]
    notes: list[str]
    folder: Path
    tracking_uri: str

    def as_json(self) -> dict[str, Any]:
        files = sorted(str(path) for path in self.folder.iterdir())
        return {"rows": self.rows, "notes": self.notes, "files": files, "tracking_uri": self.tracking_uri}


class Reproduce(Job):
    def __init__(
        self,
        name: str,
        dataset: Location | None,
        seeds: int | None,
        corruptions: Sequence[str],
        unscaled: bool,
        out: Location | None,
        options: Options,
    ) -> None:
        self.experiment = _experiment(name, corruptions, unscaled)
        self.unscaled, self.corruptions = unscaled, corruptions
        self.request = Request.check(dataset or self.experiment.papers_dataset, options)
        if dataset is None and self.request.dataset == "mnist" and self.request.preset == "quick":
            self.request = Request.check("mnist-5k", options)  # as many as it would use, with no download
        if self.request.settings.band != BandSettings():
            raise InputError("an experiment sets band.* itself. table2 and figure3 take --corrupt.")
        typed = self.request.settings.confirm.seeds if seeds is None else seeds
        self.seeds = SEEDS if typed is None else typed
        if self.seeds < 2:
            raise InputError("a standard error needs --seeds 2 or more.")
        self.scores = self.trains = bool(self.experiment.arms(None))
        self.question = {"experiment": self.experiment.name, "unscaled": unscaled}
        self.out = Path(out).expanduser() if out else None
        if self.out:
            require_empty(self.out)

    def plan(self) -> Plan:
        if not (conditions := len(self.experiment.arms(None))):
            lines = plan(self.request, ours=False, experiment=self.experiment.title)
            return {topic: text for topic, text in lines.items() if topic != "runs on"}
        work = f"{conditions} conditions × {self.seeds} seeds, scored on the test split"
        return plan(self.request, experiment=f"{self.experiment.title}\n{work}")

    def check_at(self, size: Size) -> None:
        super().check_at(size)
        for arm in self.experiment.arms(None):
            Treatment.of(arm.band, size)

    def prepare(self) -> "_PreparedArms":
        request = self.request
        prepared = _PreparedArms(request.protocol(), request.extractor_weights, self.experiment)
        Ledger.check(*locate(request, prepared.protocol, self.experiment.name, **self.question))
        return prepared

    def perform(self, prepared: "_PreparedArms") -> Reproduction:
        request, experiment = self.request, self.experiment
        with Session.open(request, prepared, experiment.name, **self.question) as session:
            from freqdiff.tracking.publish import summary_of_experiment

            ledger, protocol = session.ledger, prepared.protocol
            runs = settle(ledger, self._planned(prepared.arms, ledger), session.execute)
            grids = {run.name: ledger.samples(run, run.step) for run in runs}
            outcome = experiment.outcome(Results(protocol, runs, grids))
            if runs:
                seeds = len(runs) // len(prepared.arms)
                method = f"Mean ± standard error over {seeds} seeds, at {protocol.budget}."
                measured = words.measurement(protocol, "test", prepared.real_score("test")["fid"], "fid")
                outcome = replace(outcome, notes=[f"{method} {measured}", *outcome.notes])
            title, folder = f"{experiment.title}, on {protocol.subject}", ledger.report
            write_outcome(outcome, experiment.name, title, runs, folder)
            text = markdown(outcome, title)
            session.record_report(summary_of_experiment(text, list(outcome.figures)), self._repeat_files())
            session.recorder.when_caught_up(lambda mirror: mirror.publish())
        if self.out:
            with folder_atomically(self.out) as draft:
                shutil.copytree(folder, draft)
        rows = records(outcome.sheets)
        return Reproduction(text, rows, list(outcome.notes), self.out or folder, request.store.uri)

    def _planned(self, arms: Sequence[Arm], ledger: Ledger) -> list[Run]:
        """A seed at a time, so that all conditions advance together. Seeds already run are never dropped."""
        seeds, planned = max([self.seeds, *(run.number + 1 for run in ledger.runs.values())]), []
        for number, arm in product(range(seeds), arms):
            key = digest(arm.group, arm.spec)
            seed = derive_seed(digest(ledger.identity), key, number)
            planned.append(
                Run(f"confirm-{key[:8]}-{number:03}", "confirm", arm.group, number, arm.spec, seed)
            )
        return planned

    def _repeat_files(self) -> dict[str, str]:
        flags = [f"--seeds={self.seeds}", *(f"--corrupt={band}" for band in self.corruptions)]
        return repeat_files(
            self.request, {}, "reproduce", self.experiment.name, *flags, *["--unscaled"] * self.unscaled
        )


class _PreparedArms(Prepared):
    def __init__(
        self, protocol: Protocol, weights: Callable[[], Path | None], experiment: Experiment
    ) -> None:
        super().__init__(protocol, weights)
        self.arms = experiment.arms(protocol)
        for arm in self.arms:
            Treatment.of(arm.band, protocol.size)  # refuses a band that this size does not have

    def task(self, split: str, checkpoints: Checkpoints, threads: int, on: Runner = call) -> TasksByGroup:
        conditions = {arm.group: arm for arm in self.arms}
        return TasksByGroup(
            {
                group: self.task_under(arm.band, arm.more_ways, split, checkpoints, threads, on)
                for group, arm in conditions.items()
            }
        )


def _experiment(name: str, corruptions: Sequence[str], unscaled: bool) -> Experiment:
    name = {"figure4": "table2"}.get(name, name)
    if name not in EXPERIMENTS:
        raise unknown("experiment", name, EXPERIMENTS)
    for corrupt in corruptions:
        BandSettings.checked({"corrupt": corrupt}, "bad --corrupt")
    if unscaled and name not in ("table1", "figure3"):
        raise InputError(f"--unscaled is for the sweeps, table1 and figure3, not {name}.")
    if len(corruptions) > {"table2": len(corruptions), "figure3": 1}.get(name, 0):
        raise InputError("table2 takes any number of --corrupt, figure3 one, and the others none.")
    if name == "table2":
        return Table2(corruptions) if corruptions else Table2()
    if name == "figure2":
        return Figure2()
    return Table1(unscaled) if name == "table1" else Figure3(unscaled, *corruptions)
