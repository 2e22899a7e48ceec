"""Mirrors a ledger in MLflow, from a background thread. Every step can be repeated safely after a crash."""

import json
import re
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from PIL import Image

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.report.page import PAGE_FILE
from freqdiff.report.plots import weights_png
from freqdiff.settings.presets import flatten
from freqdiff.terminal import console
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger, size_in
from freqdiff.tracking.registry import BACKUP_FILE, Backup, restore
from freqdiff.tracking.store import (
    ARRIVED,
    BESIDE_TAG,
    VIEW,
    Store,
    cause_of,
    linked_to,
    quiet_mlflow,
    refusal,
    store_errors,
    unless_missing,
)
from freqdiff.training.records import Run

SEARCH_TAG, RUN_TAG = "freqdiff.search", "freqdiff.run"
PUBLISHED_TAG, PARENT_TAG, NOTE_TAG = "freqdiff.published", "mlflow.parentRunId", "mlflow.note.content"
PARENT = "parent"
NO_VERDICT = "This job is unfinished, and has no verdict yet."
STATUS = {"running": "RUNNING", "complete": "FINISHED", "diverged": "FAILED", "failed": "FAILED"}
RUNS_TABLE = json.dumps(
    {
        "selectedColumns": [
            "metrics.`fid`",
            "metrics.`test_fid`",
            "metrics.`score`",
            "tags.`verdict`",
            "tags.`candidate`",
            "params.`operator`",
        ]
    }
)
MOST_TAG_CHARACTERS = 8000  # MLflow's limit on a tag's value
ACTIVE_AND_DELETED = 3  # ViewType.ALL, which cannot be imported until MLflow's telemetry is off
TRAINING_CURVES = "loss", "worst_final_snr", "resumed_at_step"

Value = TypeVar("Value")
PAUSE_SECONDS = 3


class Mirror:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.ledger = ledger
        with store.lock():  # Drivers that create the database at the same time crash in its migration.
            self.client = store.connect()
            self.experiment_id = open_experiment(self.client, ledger.subject, store)
            found = self._find_runs()
        self.ids = {name: run.info.run_id for name, run in found.items()}
        self.status = {name: run.info.status for name, run in found.items()}
        self.edition = found[PARENT].data.tags.get(PUBLISHED_TAG) if PARENT in found else None
        self.points: dict[str, set[tuple[str, int]]] = {}
        if PARENT not in self.ids:
            self._create(PARENT, ledger.folder.name, {})
        self.parent_id = self.ids[PARENT]
        self.log(self.parent_id, params=flatten(ledger.identity))
        for name, run in found.items():
            if name != PARENT and run.data.tags.get(PARENT_TAG) != self.parent_id:
                self.log(run.info.run_id, tags={PARENT_TAG: self.parent_id})
        # Listing every run's files is slow, so it is done only if the parent run has lost its own files.
        has_files = bool(self.client.list_artifacts(self.parent_id))
        self.mirrored: dict[str, Run] = {
            name: run
            for name, run in ledger.runs.copy().items()
            if run.state != "running"
            and self.status.get(name) == STATUS[run.state]
            and found[name].data.tags.get("state") == run.state
            and (has_files or self.client.list_artifacts(self.ids[name]))
        }

    def catch_up(self) -> None:
        for name, run in self.ledger.runs.copy().items():
            if self.mirrored.get(name) is not run:
                self.set_status(PARENT, "RUNNING")
                self._mirror(run)
                self.mirrored[name] = run

    def publish(self) -> None:
        """Put the ledger's summary and report on the parent run, unless they are there already."""
        summary, report = self.ledger.summary, self.ledger.report
        present = {file.path: file.file_size for file in self.client.list_artifacts(self.parent_id)}
        is_new = bool(summary.edition) and summary.edition != self.edition
        if is_new or any(present.get(p.name) != p.stat().st_size for p in report.iterdir() if p.is_file()):
            self.client.log_artifacts(self.parent_id, str(report))
        if is_new:
            points = {(name, len(self.ledger.looks)): value for name, value in summary.metrics.items()}
            note = linked_to(self.parent_id, summary.tags[NOTE_TAG])[:MOST_TAG_CHARACTERS]
            self.log(
                self.parent_id, points, tags=summary.tags | {NOTE_TAG: note, PUBLISHED_TAG: summary.edition}
            )
            self.edition = summary.edition

    def finish(self) -> None:
        """Mirror the whole of a ledger whose job is not running here, whether or not it came to its end."""
        self.catch_up()
        if self.ledger.report.is_dir():
            self.publish()
        elif not has_ended(self.ledger) and not self.ledger.of_role("train"):
            self.log(self.parent_id, tags={NOTE_TAG: NO_VERDICT})
        self.close("FINISHED" if has_ended(self.ledger) else "KILLED")

    def is_active(self, run_id: str) -> bool:
        run = unless_missing(self.client.get_run, run_id)
        return bool(run) and run.info.lifecycle_stage == "active"

    def close(self, status: str) -> None:
        """Set the parent run's status, and mark unfinished runs KILLED until the job resumes."""
        for name in [name for name, now in self.status.items() if now == "RUNNING" and name != PARENT]:
            self.set_status(name, "KILLED")
        self.set_status(PARENT, status)

    def set_status(self, name: str, status: str) -> None:
        if self.status[name] != status:
            if status == "RUNNING":
                self.client.update_run(self.ids[name], status)
            else:
                self.client.set_terminated(self.ids[name], status)
            self.status[name] = status

    def log(
        self,
        run_id: str,
        points: Mapping[tuple[str, int], float] = {},
        params: Mapping[str, Any] = {},
        tags: Mapping[str, Any] = {},
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(1000 * time.time())
        self.client.log_batch(
            run_id,
            [Metric(_key(name), value, now, step) for (name, step), value in points.items()],
            [Param(_key(name), str(value)) for name, value in params.items()],
            [RunTag(name, str(value)) for name, value in tags.items()],
        )

    def log_files(self, run_id: str, files: Mapping[str, bytes], under: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            self.client.log_artifacts(run_id, folder, under)

    def _mirror(self, run: Run) -> None:
        lacks_files = False
        if run.name not in self.points:
            lacks_files = run.name in self.ids and not self.client.list_artifacts(self.ids[run.name])
            self._introduce(run)
        run_id, logged = self.ids[run.name], self.points[run.name]
        points = {
            (_metric_name(run, name), step): value
            for name, curve in run.curves.items()
            for step, value in curve
        }
        new = {point: value for point, value in points.items() if point not in logged}
        for name, step in points if lacks_files else new:
            if name == _metric_name(run, "fid") and (grid := self.ledger.samples(run, step)):
                with Image.open(grid) as picture:
                    self.client.log_image(run_id, picture, key="samples", step=step, synchronous=True)
        if run.state == "complete" and (grid := self.ledger.samples(run, run.step)):
            self.log_files(run_id, {"samples.png": grid.read_bytes()})
        tags = {"state": run.state} | (
            {"error": run.error} if run.error or self.status[run.name] == "FAILED" else {}
        )
        self.log(run_id, new, tags=tags)
        logged.update(new)
        self.set_status(run.name, STATUS[run.state])

    def _introduce(self, run: Run) -> None:
        logged = set()
        if run_id := self.ids.get(run.name):
            for name in self.client.get_run(run_id).data.metrics:
                logged |= {(name, point.step) for point in self.client.get_metric_history(run_id, name)}
        else:
            run_id = self._create(run.name, run.title, {PARENT_TAG: self.parent_id, "role": run.role})
        params = run.operator.values | {"operator": run.spec, "family": run.operator.name}
        tags = {"scored": text} if (text := self.ledger.measured.get(run.split)) else {}
        self.log(run_id, params=params | {"seed": run.seed}, tags=tags)
        with suppress(InputError):  # If there are no weights at this size, the run itself fails and says why.
            plot = weights_png(run.operator, size_in(self.ledger.identity))
            self.log_files(run_id, {"weights.png": plot})
        self.points[run.name] = logged

    def _find_runs(self) -> dict[str, Any]:
        """Return the MLflow runs by their names in the ledger, and restore any deleted in the UI."""
        found = {run.data.tags[RUN_TAG]: run for run in runs_of(self.client, self.experiment_id, self.ledger)}
        for run in found.values():
            if run.info.lifecycle_stage == "deleted":
                self.client.restore_run(run.info.run_id)
        return found

    def _create(self, name: str, title: str, tags: dict[str, str]) -> str:
        tags = {SEARCH_TAG: self.ledger.id, RUN_TAG: name, "mlflow.source.name": "freqdiff", **tags}
        self.ids[name] = self.client.create_run(self.experiment_id, run_name=title, tags=tags).info.run_id
        self.status[name] = "RUNNING"
        return self.ids[name]


def open_experiment(client: Any, name: str, store: Store) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        tags = {"mlflow.experimentKind": "custom_model_development"} | (
            {BESIDE_TAG: "yes"} if store.database else {}
        )
        found = client.get_experiment(
            client.create_experiment(name, store.artifacts and store.artifacts.as_uri(), tags)
        )
    if found.lifecycle_stage == "deleted":  # MLflow does not free a deleted experiment's name.
        client.restore_experiment(found.experiment_id)
    client.set_experiment_tag(found.experiment_id, f"mlflow.sharedViewState.{VIEW}", RUNS_TABLE)
    return found.experiment_id


def runs_of(client: Any, experiment_id: str, ledger: Ledger) -> list[Any]:
    """Return one MLflow run for each name in the ledger, preferring an active run to a deleted one."""
    ours = f"tags.`{SEARCH_TAG}` = '{ledger.id}'"
    runs = list(page := client.search_runs([experiment_id], ours, ACTIVE_AND_DELETED))
    while page.token:
        runs += (page := client.search_runs([experiment_id], ours, ACTIVE_AND_DELETED, page_token=page.token))
    runs.sort(key=lambda run: run.info.lifecycle_stage == "active")
    return list({run.data.tags[RUN_TAG]: run for run in runs}.values())


def fill_from_ledgers(store: Store, running: Path | None = None) -> None:
    """Record the ledgers that were copied into the home, and all of its ledgers if its database was lost."""
    is_own = store.database and store.folder == store.home
    folders = [f for f in store.searches() if is_own and f != running and _holds_work(f)]
    if not (folders or store.arrivals()):
        return
    with store.lock():
        experiments = store.connect().search_experiments(ACTIVE_AND_DELETED) if folders else []
        lost = [] if any(BESIDE_TAG in found.tags for found in experiments) else folders
        marks = {f: (f / ARRIVED).stat().st_mtime_ns for f in store.arrivals() if (f / LEDGER_FILE).exists()}
        # A damaged ledger must stop this before it starts, since only an empty database is rebuilt.
        ledgers = list(map(Ledger.read, sorted({*lost, *marks})))
        if lost:
            console.print(f"Rebuilding {store.database} from the ledgers.")
        for ledger in ledgers:
            (mirror := Mirror(store, ledger)).finish()
            if (backup := ledger.folder / BACKUP_FILE).exists():
                restore(mirror, Backup.read(backup).name, store)
            # If more arrived meanwhile, the mark stays for the next call.
            if (
                ledger.folder in marks
                and (ledger.folder / ARRIVED).stat().st_mtime_ns == marks[ledger.folder]
            ):
                (ledger.folder / ARRIVED).unlink()


def has_ended(ledger: Ledger) -> bool:
    """Return whether the job has left its report, or its model."""
    return (ledger.report / PAGE_FILE).exists() or any(run.settled for run in ledger.of_role("train"))


def _holds_work(folder: Path) -> bool:
    has_runs = (folder / LEDGER_FILE).exists() and any(folder.glob("runs/*.json"))
    return has_runs or (folder / "report" / PAGE_FILE).exists()


def _key(name: str) -> str:
    """Replace the characters that MLflow forbids in a key. Users' own names may contain them."""
    return re.sub(r"[^\w.: -]", "_", name)


def _metric_name(run: Run, curve: str) -> str:
    """Return a curve's MLflow name. Test scores get a prefix, so sorting by `fid` never mixes splits."""
    return f"test_{curve}" if run.split == "test" and curve not in TRAINING_CURVES else curve


class Recorder:
    """Keeps a mirror up to date from a thread, so that a slow or absent server never holds up a search."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        self.behind = ""  # advice for the user while MLflow lags behind the ledger, and otherwise empty
        self._quiet = quiet_mlflow()
        self._mirror: Mirror | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._quiet.__enter__()
        return self

    def follow(self) -> None:
        """Start mirroring in the background, if that has not begun."""
        if not self._thread.ident:
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._close(error)
        finally:
            self._quiet.__exit__(None, None, None)

    def when_caught_up(self, action: Callable[[Mirror], Value]) -> Value | None:
        """Update the mirror and return `action(mirror)`, or None if the server is down or denies access."""

        with self._lock:
            try:
                if not self._mirror:
                    fill_from_ledgers(self.store, running=self.ledger.folder)
                    self._mirror = Mirror(self.store, self.ledger)
                self._mirror.catch_up()
                result = action(self._mirror)
            except BaseException as error:
                self._mirror = None  # It is unknown what reached the store, so the next call reads it again.
                if not isinstance(error, store_errors()):
                    raise
                if not self.store.is_server:
                    raise FreqdiffError(
                        f"cannot write the record in {self.store}: {cause_of(error)}"
                    ) from None
                self._fall_behind(error)
                return None
            self.behind = ""
            return result

    def _close(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
        if error is None:
            self.when_caught_up(lambda mirror: mirror.close("FINISHED"))
        elif not self.behind:
            with suppress(Exception):  # A failure here must not hide the original error.
                status = "FAILED" if isinstance(error, Exception) else "KILLED"
                self.when_caught_up(lambda mirror: mirror.close(status))
        if self.behind and self.store.is_server:
            console.print(f"The MLflow record is behind: {self.behind} The same command then catches up.")

    def _follow(self) -> None:
        while not self._stopping.is_set():
            try:
                self.when_caught_up(lambda mirror: None)
            except Exception as error:  # The database may only be busy. `_close` raises a lasting fault.
                self._fall_behind(error)
            self._stopping.wait(PAUSE_SECONDS)

    def _fall_behind(self, error: BaseException) -> None:
        if not self.behind:
            cause = (refusal(error) or cause_of(error)).rstrip(".")
            console.print(f"MLflow is not taking the record: {cause}. The work goes on, and nothing is lost.")
        self.behind = refusal(error) or "wait until the server is back."
