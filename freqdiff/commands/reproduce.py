"""The `reproduce` command: one of the paper's experiments, trained and recorded as a search's runs are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from freqdiff.commands.plan import Plan, plan
from freqdiff.commands.prepared import Prepared
from freqdiff.commands.request import Request
from freqdiff.commands.training_job import TrainingJob
from freqdiff.data.bands import BandSettings, BandTransform
from freqdiff.errors import InputError, unknown
from freqdiff.experiments.design import Arm, Experiment, Reproduction, TasksByGroup
from freqdiff.experiments.forward import Figure2
from freqdiff.experiments.selective import Table2
from freqdiff.experiments.sweep import Figure3, Table1
from freqdiff.files import digest, require_empty
from freqdiff.metrics.scorer import Cached
from freqdiff.noise.operator import Size
from freqdiff.noise.serialization import parse_operator
from freqdiff.report import words
from freqdiff.report.page import repeat_files
from freqdiff.runtime.placement import Placement
from freqdiff.settings.options import Data, Location, Options
from freqdiff.tracking.copies import copy_folder
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.publish import summary_of_experiment
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run, derive_seed
from freqdiff.tuning.budget import Phase

EXPERIMENTS = {kind.name: kind for kind in (Figure2, Table1, Figure3, Table2)}
DEFAULT_SEEDS = 3


class Reproduce(TrainingJob):
    def __init__(
        self,
        name: str,
        dataset: Data | None,
        seeds: int | None,
        corruptions: Sequence[str],
        unscaled: bool,
        out: Location | None,
        options: Options,
    ) -> None:
        self.experiment = _experiment(name, corruptions, unscaled)
        self.unscaled, self.corruptions = unscaled, corruptions
        self.request = Request.check(self.experiment.papers_dataset if dataset is None else dataset, options)
        if dataset is None and self.request.dataset == "mnist" and self.request.preset == "quick":
            # The quick preset uses no more images than this subset, which needs no download.
            self.request = Request.check("mnist-5k", options)
        if self.request.settings.band != BandSettings():
            raise InputError("an experiment sets band.* itself. table2 and figure3 take --corrupt.")
        typed = self.request.settings.confirm.seeds if seeds is None else seeds
        self.seeds = DEFAULT_SEEDS if typed is None else typed
        if self.seeds < 2:
            raise InputError("a standard error needs --seeds 2 or more.")
        if self.request.settings.eval.sampler == "stock" and any(
            a.band.omit for a in self.experiment.arms(None)
        ):
            raise InputError(f"{name} omits a band, which eval.sampler=stock cannot: use another sampler.")
        self.scores = self.trains = bool(self.experiment.arms(None))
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
            BandTransform.of(arm.band, size)

    def prepare(self) -> "_PreparedArms":
        request, name = self.request, self.experiment.name
        prepared = _PreparedArms(request.protocol(), request.extractor_weights, self.experiment)
        self.ledger = request.ledger_for(prepared.protocol, name, experiment=name, unscaled=self.unscaled)
        return prepared

    def run(self) -> Reproduction:
        prepared = self.check_and_prepare()
        with self.session(prepared) as session:
            ledger, protocol = session.ledger, prepared.protocol
            session.confirm([planned := self._planned(prepared.arms, ledger)])
            runs = [ledger.runs[run.name] for run in planned]
            found = self.experiment.outcome(
                protocol, runs, {run.name: ledger.samples(run, run.step) for run in runs}
            )
            if runs:
                method = f"Mean ± standard error over {self.seeds} seeds, at {protocol.budget}."
                measured = words.measurement(protocol, "test", prepared.real_score("test")["fid"], "fid")
                found.notes.insert(0, f"{method} {measured}")
            title = f"{found.title}, on {protocol.subject}"
            found = replace(found, title=title, folder=ledger.report, tracking_uri=self.request.store.address)
            found.write(self.experiment.name, runs)
            session.publish(
                summary_of_experiment(title, found.sheets, found.notes, runs), self._repeat_files()
            )
        if self.out:
            copy_folder(found.folder, self.out)
        return replace(found, folder=self.out or found.folder)

    def work(self, ledger: Ledger, seeds: int) -> list[Phase]:
        return [Phase.of_tests(max(0, len(self.experiment.arms(None)) * self.seeds - ledger.settled))]

    def _planned(self, arms: Sequence[Arm], ledger: Ledger) -> list[Run]:
        """Return the runs seed by seed, so that conditions advance together. Seeds already run are kept."""
        self.seeds, planned = max([self.seeds, *(run.number + 1 for run in ledger.runs.values())]), []
        for number, arm in product(range(self.seeds), arms):
            key = digest(arm.group, arm.spec)
            seed = derive_seed(digest(ledger.identity), key, number)
            planned.append(
                Run(
                    f"confirm-{key[:8]}-{number:03}",
                    "confirm",
                    arm.group,
                    number,
                    parse_operator(arm.spec),
                    seed,
                )
            )
        return planned

    def _repeat_files(self) -> dict[str, str]:
        flags = [f"--seeds={self.seeds}", *(f"--corrupt={band}" for band in self.corruptions)]
        flags += ["--unscaled"] if self.unscaled else []
        return repeat_files(
            self.request.dataset, self.request.settings, "reproduce", self.experiment.name, *flags
        )


class _PreparedArms(Prepared):
    def __init__(
        self, protocol: Protocol, weights: Callable[[], Path | None], experiment: Experiment
    ) -> None:
        super().__init__(protocol, weights)
        self.arms = experiment.arms(protocol)
        for arm in self.arms:
            BandTransform.of(arm.band, protocol.size)  # This refuses a band that images of this size lack.

    def cached_work(self, split: str) -> Iterator[Cached]:
        evals = [spec for arm in self.arms for spec in (self.main_eval(arm.band), *arm.extra_evals.values())]
        return self.reference_work(split, dict.fromkeys(bands for _, bands in evals))

    def task(self, split: str, checkpoints: Checkpoints, placement: Placement) -> TasksByGroup:
        conditions = {arm.group: arm for arm in self.arms}
        return TasksByGroup(
            {
                group: self.task_under(arm.band, arm.extra_evals, split, checkpoints, placement)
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
