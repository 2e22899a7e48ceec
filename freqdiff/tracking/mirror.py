"""Mirrors a ledger in MLflow. Every step can be repeated safely after a crash."""

import math
import re
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from freqdiff.errors import InputError
from freqdiff.files import digest
from freqdiff.report.page import PAGE_FILE
from freqdiff.report.plots import weights_png
from freqdiff.settings.presets import flatten
from freqdiff.tracking import rows
from freqdiff.tracking.descriptions import MOST_TAG_CHARACTERS, Progress
from freqdiff.tracking.ledger import ERROR_TAG, Ledger, size_in
from freqdiff.tracking.overview import Overview
from freqdiff.tracking.store import BESIDE_TAG, Store, unless_missing
from freqdiff.tracking.unfinished import FAILURE_FILE, failure_page
from freqdiff.tracking.views import ALL_RUNS, SEARCH_TAG, VIEW_PREFIX, saved_view
from freqdiff.training.records import Run

RUN_TAG, PUBLISHED_TAG, DRIVER_TAG = "freqdiff.run", "freqdiff.published", "freqdiff.driver"
PARENT, PARENT_TAG = "parent", "mlflow.parentRunId"
# MLflow's status for each state of a run, and for each state of a job.
STATUS = {"running": "RUNNING", "complete": "FINISHED", "diverged": "FAILED", "failed": "FAILED"}
STATUS |= {"finished": "FINISHED", "killed": "KILLED", "unfinished": "KILLED"}
ACTIVE, ACTIVE_AND_DELETED = 1, 3  # of ViewType, which cannot be imported until MLflow's telemetry is off


class Mirror:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        with store.lock():  # Drivers that create the database at the same time crash in its migration.
            self.client = store.connect()
            self.experiment_id = open_experiment(self.client, ledger.subject, store)
            found = self._find_runs()
        self.ids = {name: run.info.run_id for name, run in found.items()}
        self.status = {name: run.info.status for name, run in found.items()}
        self.tags: dict[str, dict[str, str]] = {name: dict(run.data.tags) for name, run in found.items()}
        self.points: dict[str, set[tuple[str, int]]] = {}
        self._plots: dict[str, bytes] = {}  # by spec, since many seeds share an operator
        if PARENT not in self.ids:
            self._create(PARENT, ledger.folder.name, {})
        self.parent_id = self.ids[PARENT]
        self.overview = Overview(self.client, store, ledger, self.experiment_id, self.parent_id)
        self.log(self.parent_id, params=flatten(ledger.identity))
        self.set_tags(PARENT, {DRIVER_TAG: driver_of(ledger.folder)})
        for name in found.keys() - {PARENT}:
            self.set_tags(name, {PARENT_TAG: self.parent_id})
        # Listing every run's files is slow, so it is done only if the parent run has lost its own files.
        has_files = bool(self.client.list_artifacts(self.parent_id))
        self.mirrored: dict[str, Run] = {
            name: run
            for name, run in ledger.runs.copy().items()
            if run.state != "running"
            and self.status.get(name) == STATUS[run.state]
            and rows.is_current(self.tags[name], run)
            and (has_files or self.client.list_artifacts(self.ids[name]))
        }

    def catch_up(self, progress: Progress | None = None) -> None:
        """Mirror the runs that have changed, and say how far a running job has come."""
        self._mirror_runs()
        if progress:
            self._set_state("running", progress)

    def publish(self) -> None:
        """Put the ledger's scores and report on the parent run, unless they are there already."""
        summary, report = self.ledger.summary, self.ledger.report
        present = {file.path: file.file_size for file in self.client.list_artifacts(self.parent_id)}
        is_new = bool(summary.edition) and summary.edition != self.tags[PARENT].get(PUBLISHED_TAG)
        if is_new or any(present.get(p.name) != p.stat().st_size for p in report.iterdir() if p.is_file()):
            self.client.log_artifacts(self.parent_id, str(report))
        if is_new:
            step = len(self.ledger.looks)
            self.log(self.parent_id, {(name, step): value for name, value in summary.metrics.items()})
            self.set_tags(PARENT, {PUBLISHED_TAG: summary.edition})

    def finish(self, state: str | None = None) -> None:
        """Mirror the whole of a ledger whose job is not running here, whether or not it came to its end."""
        self._mirror_runs()
        if self.ledger.report.is_dir():
            self.publish()
        has_failed = ERROR_TAG in self.ledger.summary.tags
        self.close(
            state or ("failed" if has_failed else "finished" if has_ended(self.ledger) else "unfinished")
        )

    def is_active(self, run_id: str) -> bool:
        run = unless_missing(self.client.get_run, run_id)
        return bool(run) and run.info.lifecycle_stage == "active"

    def close(self, state: str) -> None:
        """Show the state in which the job ended, and mark unfinished runs KILLED until it resumes."""
        for name in [name for name, now in self.status.items() if now == "RUNNING" and name != PARENT]:
            self.set_status(name, "KILLED")
        for name in self.mirrored:  # The verdict is shown beside the candidate.
            self.set_tags(name, rows.run_tags(self.ledger, self.ledger.runs[name]))
        if state == "failed":
            self.log_files(self.parent_id, {FAILURE_FILE: failure_page(self.ledger).encode()})
        self._set_state(state)

    def set_tags(self, name: str, tags: Mapping[str, str]) -> None:
        """Write those of a run's tags that have changed. An empty value removes its tag."""
        present = self.tags[name]
        wanted = {key: value[:MOST_TAG_CHARACTERS] for key, value in tags.items()}
        if changed := {key: value for key, value in wanted.items() if value and value != present.get(key)}:
            self.log(self.ids[name], tags=changed)
            present.update(changed)
        for key in [key for key, value in wanted.items() if not value and key in present]:
            unless_missing(self.client.delete_tag, self.ids[name], key)
            del present[key]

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

    def _set_state(self, state: str, progress: Progress | None = None) -> None:
        described = self.overview.renew(state, progress, self.tags[PARENT])
        self.set_tags(PARENT, rows.job_tags(self.ledger, state, self.tags[PARENT]) | described)
        self.set_status(PARENT, STATUS[state])

    def _mirror_runs(self) -> None:
        for name, run in self.ledger.runs.copy().items():
            if self.mirrored.get(name) is not run:
                self._mirror(run)
                self.mirrored[name] = run

    def _mirror(self, run: Run) -> None:
        lacks_files = False
        if run.name not in self.points:
            lacks_files = run.name not in self.ids or not self.client.list_artifacts(self.ids[run.name])
            self._introduce(run, lacks_files)
        run_id, logged = self.ids[run.name], self.points[run.name]
        points = {
            (rows.metric_name(run.split, name), step): value
            for name, curve in run.curves.items()
            for step, value in curve
        }
        new = {point: value for point, value in points.items() if point not in logged}
        for name, step in points if lacks_files else new:
            if name == rows.metric_name(run.split, "fid") and (grid := self.ledger.samples(run, step)):
                with Image.open(grid) as picture:
                    self.client.log_image(run_id, picture, key="samples", step=step, synchronous=True)
        if run.state == "complete" and (grid := self.ledger.samples(run, run.step)):
            self.log_files(run_id, {"samples.png": grid.read_bytes()})
        self.log(run_id, new)
        logged.update(new)
        if STATUS[run.state] == "FAILED":
            self._void_scores(run)
        self.set_tags(run.name, rows.run_tags(self.ledger, run))
        self.set_status(run.name, STATUS[run.state])

    def _void_scores(self, run: Run) -> None:
        """End each score in NaN, which sorts last. MLflow would otherwise rank the run by an early score."""
        logged = self.points[run.name]
        last = {name: step for name, step in sorted(logged) if name not in rows.TRAINING_CURVES}
        self.log(self.ids[run.name], dict.fromkeys(last.items(), math.nan))
        logged.difference_update(last.items())  # A second attempt then logs these points again.

    def _introduce(self, run: Run, lacks_files: bool) -> None:
        logged = set()
        if run_id := self.ids.get(run.name):
            for name, latest in self.client.get_run(run_id).data.metrics.items():
                steps = sorted({point.step for point in self.client.get_metric_history(run_id, name)})
                logged |= {(name, step) for step in (steps[:-1] if math.isnan(latest) else steps)}
        else:
            run_id = self._create(run.name, run.title, {PARENT_TAG: self.parent_id, "role": run.role})
        self.log(run_id, params=rows.run_params(self.ledger, run))
        if lacks_files:
            # If there are no weights at this size, the run itself fails and says why.
            with suppress(InputError):
                if run.spec not in self._plots:
                    self._plots[run.spec] = weights_png(run.operator, size_in(self.ledger.identity))
                self.log_files(run_id, {"weights.png": self._plots[run.spec]})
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
        self.status[name], self.tags[name] = "RUNNING", tags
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
    client.set_experiment_tag(found.experiment_id, VIEW_PREFIX + ALL_RUNS, saved_view("All runs"))
    return found.experiment_id


def our_experiments(client: Any) -> list[Any]:
    return [found for found in client.search_experiments() if VIEW_PREFIX + ALL_RUNS in found.tags]


def all_runs(client: Any, experiment_ids: Sequence[str], only: str, kinds: int = ACTIVE) -> list[Any]:
    runs = list(page := client.search_runs(experiment_ids, only, kinds))
    while page.token:
        runs += (page := client.search_runs(experiment_ids, only, kinds, page_token=page.token))
    return runs


def runs_of(client: Any, experiment_id: str, ledger: Ledger) -> list[Any]:
    """Return one MLflow run for each name in the ledger, preferring an active run to a deleted one."""
    runs = all_runs(client, [experiment_id], f"tags.`{SEARCH_TAG}` = '{ledger.id}'", ACTIVE_AND_DELETED)
    runs.sort(key=lambda run: run.info.lifecycle_stage == "active")
    return list({run.data.tags[RUN_TAG]: run for run in runs}.values())


def driver_of(folder: Path) -> str:
    """Return what tells this machine's ledger in `folder` from a copy of it."""
    return digest(socket.gethostname(), str(folder.resolve()))[:16]


def has_ended(ledger: Ledger) -> bool:
    """Return whether the job has left its report, or its model."""
    return (ledger.report / PAGE_FILE).exists() or any(run.settled for run in ledger.of_role("train"))


def _key(name: str) -> str:
    """Replace the characters that MLflow forbids in a key. Users' own names may contain them."""
    return re.sub(r"[^\w.: -]", "_", name)
