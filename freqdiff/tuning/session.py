"""A job in progress: its ledger locked, MLflow following it, and Ray ready if it is needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from freqdiff.files import digest
from freqdiff.noise.families import White
from freqdiff.noise.operator import Operator
from freqdiff.progress import console
from freqdiff.report.findings import WHITE, Findings
from freqdiff.runtime.pool import Pool, run_here
from freqdiff.tracking.ledger import Ledger, Summary
from freqdiff.tracking.recorder import Recorder
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.objective import SEEDS
from freqdiff.training.protocol import AnyProtocol, slug
from freqdiff.training.run import Report, Run
from freqdiff.tuning.objective import PreparedObjective
from freqdiff.tuning.prepared import Prepared
from freqdiff.tuning.request import Request
from freqdiff.tuning.watch import watching


@dataclass(frozen=True)
class Session:
    prepared: Prepared | PreparedObjective
    ledger: Ledger
    checkpoints: Checkpoints
    recorder: Recorder
    pool: Pool

    @classmethod
    @contextmanager
    def open(
        cls, request: Request, prepared: Prepared | PreparedObjective, label: str, **question: Any
    ) -> Iterator[Self]:
        with (
            Ledger.open(*locate(request, prepared.protocol, label, **question)) as ledger,
            Recorder(request.store, ledger) as recorder,
            Pool(request.placement, request.settings.uses_train, ledger.folder) as pool,
        ):
            folder = ledger.folder
            ledger.measured = {split: prepared.protocol.describe(split) for split in ("validation", "test")}
            done = sum(run.settled for run in ledger.runs.values())
            console.print(
                f"Found {folder.name}, with {done} runs done." if ledger.runs else f"Starting {folder.name}."
            )
            try:
                yield cls(prepared, ledger, _checkpoints(request, ledger), recorder, pool)
            except KeyboardInterrupt:
                console.print("Stopping. Nothing that finished is lost, and the same command carries on.")
                raise

    def execute(
        self, split: str, runs: Iterator[Run], count: int, keep: Callable[[Report], None] | None = None
    ) -> None:
        """`keep` takes a final model, before the ledger calls its run done and the checkpoint goes."""
        placement = self.pool.placement
        if isinstance(self.prepared, PreparedObjective):
            runs = (replace(run, seed=run.seed % SEEDS) for run in runs)
        task = self.prepared.task(split, self.checkpoints, placement.threads, self.pool.call)
        self.prepared.floors([split], self.pool.call)  # cached now, while a cluster's GPU is at hand
        if split == "test":
            self.prepared.untrained_score(self.pool.call)
        self.recorder.follow()  # no sooner: making a new database would slow the lines above
        label = "Training" if keep else "Confirming" if split == "test" else "Searching"
        with watching(self.prepared.protocol, label, count) as watch:

            def listen(report: Report) -> None:
                if keep and report.weights:
                    keep(report)
                self.ledger.put(report)
                if report.run.settled:
                    self.checkpoints.delete(report.run.name)
                watch(report.run)

            alone = keep and not placement.address and placement.settings.workers == 1
            (run_here if alone else self.pool.run)(task, runs, listen)

    @property
    def runs_at_once(self) -> int:
        return self.pool.placement.slots

    def samples(self, specs: Sequence[str]) -> dict[str, Path]:
        """A grid for each operator: its first fresh seed's if it has one, and never the luckiest."""
        found: dict[str, Path] = {}
        for spec in specs:
            for run in self.ledger.of_role("confirm") + self.ledger.of_role("trial"):
                if (
                    run.spec == spec
                    and run.state == "complete"
                    and (grid := self.ledger.samples(run, run.step))
                ):
                    found.setdefault(spec, grid)
        return found

    def operators(self, more: Mapping[str, Operator] = {}) -> dict[str, Operator]:
        """Every operator in play by its spec, with the size and recipe that it was tried under."""
        found = {WHITE: White(), **self.ledger.operators(), **more}
        return {spec: self.prepared.protocol.recorded(operator) for spec, operator in found.items()}

    def publish(self, findings: Findings, repeat: Mapping[str, str]) -> Path:
        """Write the report, unless these very findings have one, and put it on the parent run."""
        from freqdiff.report.page import PAGE_FILE, write_report
        from freqdiff.tracking.publish import summary_of

        ledger, summary = self.ledger, summary_of(findings)
        if summary.edition != ledger.summary.edition or ledger.damaged_report_files():
            write_report(findings, ledger.of_role("confirm"), ledger.report)
            self.record_report(summary, repeat)
        self.recorder.when_caught_up(lambda mirror: mirror.publish())
        return ledger.report / PAGE_FILE

    def record_report(self, summary: Summary, repeat: Mapping[str, str]) -> None:
        """Complete the report folder, and note in the ledger what it holds."""
        report = self.ledger.report
        _write_repeat_files(repeat, report)
        sizes = {path.name: path.stat().st_size for path in report.iterdir() if path.is_file()}
        self.ledger.summary = replace(summary, report_bytes=sizes)
        self.ledger.save()


def locate(
    request: Request, protocol: AnyProtocol, label: str, **question: Any
) -> tuple[Path, dict[str, Any]]:
    """A job's folder and identity. The same protocol, seed and question find it; a change finds another."""
    identity = {**protocol.as_json(), "seed": request.settings.seed, **question}
    name = request.name or f"{slug(protocol.subject)}-{label}-{digest(identity)[:8]}"
    return request.store.home / "searches" / name, identity


def _write_repeat_files(files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
        if name.endswith(".sh"):
            (folder / name).chmod(0o755)


def _checkpoints(request: Request, ledger: Ledger) -> Checkpoints:
    if request.settings.run.storage or request.placement.address:
        return Checkpoints(request.settings.run.storage, f"freqdiff-{ledger.id}")
    return Checkpoints(str(ledger.folder / "checkpoints"))
