"""A ledger's runs in MLflow. Every step can be repeated, so any crash is mended by doing it again."""

import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from PIL import Image

from freqdiff.errors import InputError
from freqdiff.report.plots import weights_png
from freqdiff.settings.presets import flatten
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.relocation import BESIDE_TAG
from freqdiff.tracking.store import VIEW, Store
from freqdiff.training.protocol import AnyProtocol
from freqdiff.training.run import Run

SEARCH_TAG, RUN_TAG = "freqdiff.search", "freqdiff.run"
PARENT = "parent"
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
TRAINING_CURVES = "loss", "worst_final_snr", "resumed_at_step"


class Mirror:
    def __init__(self, store: Store, ledger: Ledger, protocol: AnyProtocol) -> None:
        self.ledger, self.protocol = ledger, protocol
        with store.lock():  # several first writers crash in the database's migration
            self.client = store.connect()
            self.experiment_id = open_experiment(self.client, protocol.subject, store)
        found = {run.data.tags[RUN_TAG]: run for run in runs_of(self.client, self.experiment_id, ledger)}
        self.ids = {name: run.info.run_id for name, run in found.items()}
        self.status = {name: run.info.status for name, run in found.items()}
        self.parent_tags = found[PARENT].data.tags if PARENT in found else {}
        self.points: dict[str, set[tuple[str, int]]] = {}
        self.mirrored: dict[str, Run] = {
            name: run
            for name, run in ledger.runs.copy().items()
            if run.state != "running"
            and self.status.get(name) == STATUS[run.state]
            and found[name].data.tags.get("state") == run.state
        }
        if PARENT not in self.ids:
            self._create(PARENT, ledger.folder.name, {})
        self.parent_id = self.ids[PARENT]
        self.log(self.parent_id, params=flatten(ledger.identity))

    def catch_up(self) -> None:
        for name, run in self.ledger.runs.copy().items():
            if self.mirrored.get(name) is not run:
                self.set_status(PARENT, "RUNNING")
                self._mirror(run)
                self.mirrored[name] = run

    def close(self, status: str) -> None:
        """Nothing is left RUNNING: a run that was cut short is KILLED until the search resumes."""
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
        if run.name not in self.points:
            self._introduce(run)
        run_id, logged = self.ids[run.name], self.points[run.name]
        points = {
            (_metric_name(run, name), step): value
            for name, curve in run.curves.items()
            for step, value in curve
        }
        new = {point: value for point, value in points.items() if point not in logged}
        for name, step in new:
            if name == _metric_name(run, "fid") and (grid := self.ledger.samples(run, step)).exists():
                with Image.open(grid) as picture:
                    self.client.log_image(run_id, picture, key="samples", step=step, synchronous=True)
        if run.state == "complete" and (grid := self.ledger.samples(run, run.step)).exists():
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
            run_id = self._create(
                run.name, run.title, {"mlflow.parentRunId": self.parent_id, "role": run.role}
            )
        params = run.operator.parameters | {"operator": run.spec, "family": run.operator.name}
        self.log(
            run_id, params=params | {"seed": run.seed}, tags={"scored": self.protocol.describe(run.split)}
        )
        with suppress(InputError):  # an operator with no weights at this size: its run fails and says why
            plot = weights_png(run.operator, self.protocol.size)
            self.log_files(run_id, {"weights.png": plot})
        self.points[run.name] = logged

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
    if found.lifecycle_stage == "deleted":  # MLflow keeps the name taken
        client.restore_experiment(found.experiment_id)
    client.set_experiment_tag(found.experiment_id, f"mlflow.sharedViewState.{VIEW}", RUNS_TABLE)
    return found.experiment_id


def runs_of(client: Any, experiment_id: str, ledger: Ledger) -> Iterator[Any]:
    ours, token = f"tags.`{SEARCH_TAG}` = '{ledger.id}'", None
    while True:
        page = client.search_runs([experiment_id], ours, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _key(name: str) -> str:
    """Users name files, parameters and scores more freely than MLflow allows."""
    return re.sub(r"[^\w.: -]", "_", name)


def _metric_name(run: Run, curve: str) -> str:
    """Test scores get columns of their own, so that sorting by `fid` never mixes the two splits."""
    return f"test_{curve}" if run.split == "test" and curve not in TRAINING_CURVES else curve
