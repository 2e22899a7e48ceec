"""One finished search as a folder of its own: its report, its ledger, and an MLflow store that holds it."""

import re
import shutil
import tempfile
from pathlib import Path
from textwrap import shorten
from typing import Any

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import folder_atomically, require_empty
from freqdiff.noise.forms import OPERATOR_FILE
from freqdiff.progress import console
from freqdiff.report.page import PAGE_FILE
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.relocation import point_artifacts_at
from freqdiff.tracking.store import Store, load_mlflow


def export_search(store: Store, name: str | None, out: Path) -> str:
    """Returns the search's name. The folder appears whole or not at all."""
    folder = _finished_search(store.home, name)
    require_empty(out)
    store.require_existing()
    load_mlflow()
    from mlflow.exceptions import MlflowException

    with folder_atomically(out) as draft:
        shutil.copytree(folder / "report", draft)
        shutil.copytree(
            folder, draft / "searches" / folder.name, ignore=shutil.ignore_patterns("checkpoints", ".lock")
        )
        copy = Store(f"sqlite:///{draft / 'mlflow.db'}", draft)
        try:
            _Copier(store.connect(), copy).search(Ledger.read(folder))
        except MlflowException as error:
            raise FreqdiffError(f"cannot read the MLflow record: {shorten(error.message, 200)}") from None
        # Relative, so that a plain `mlflow ui` in the folder works too, wherever the folder goes.
        point_artifacts_at("artifacts", draft / "mlflow.db")
    return folder.name


def _finished_search(home: Path, name: str | None) -> Path:
    pages = sorted(home.glob(f"searches/*/report/{PAGE_FILE}"), key=lambda page: page.stat().st_mtime)
    finished = {page.parents[1].name: page.parents[1] for page in pages}
    if not finished:
        raise InputError(f"{home} holds no finished search: give the --home of one, or let it finish.")
    if name and name not in finished:
        raise unknown("finished search", name, finished)
    searches = [name for name, folder in finished.items() if (folder / "report" / OPERATOR_FILE).exists()]
    chosen = finished.pop(name or (searches or list(finished))[-1])
    if finished:
        console.print(f"Also here, and exported only by --name: {', '.join(finished)}.")
    return chosen


class _Copier:
    """Through MLflow's own client, so the source may be a server."""

    def __init__(self, source: Any, target: Store) -> None:
        self.source, self.store, self.target = source, target, target.connect()
        self.ids: dict[str, str] = {}

    def search(self, ledger: Ledger) -> None:
        from freqdiff.tracking.mirror import PARENT, RUN_TAG, open_experiment, runs_of

        name = ledger.identity["data"]["name"]
        found = self.source.get_experiment_by_name(name)
        runs = list(runs_of(self.source, found.experiment_id, ledger)) if found else []
        if not runs:
            raise FreqdiffError(
                f"MLflow has no record of {ledger.folder.name}: run its command again to make one."
            )
        self.experiment = open_experiment(self.target, name, self.store)
        for run in sorted(runs, key=lambda run: run.data.tags[RUN_TAG] != PARENT):
            self._run(run)
        parent = next(iter(self.ids))
        for model in {version.name for version in self.source.search_model_versions(f"run_id = '{parent}'")}:
            self._model(self.source.get_registered_model(model))

    def _run(self, run: Any) -> None:
        from mlflow.entities import Param, RunTag

        old, info = run.info.run_id, run.info
        self.ids[old] = new = self.target.create_run(
            self.experiment, info.start_time, run_name=info.run_name
        ).info.run_id
        points = [point for name in run.data.metrics for point in self.source.get_metric_history(old, name)]
        params = [Param(name, value) for name, value in run.data.params.items()]
        tags = [RunTag(name, self._with_new_ids(value)) for name, value in run.data.tags.items()]
        self.target.log_batch(new, points, params, tags)
        with tempfile.TemporaryDirectory() as scratch:
            self.target.log_artifacts(new, self.source.download_artifacts(old, "", scratch))
        self.target.set_terminated(new, info.status, info.end_time)

    def _model(self, model: Any) -> None:
        """With every version, and the parent runs of other searches that hold their files."""
        self.target.create_registered_model(model.name, model.tags)
        versions = self.source.search_model_versions(f"name = '{model.name}'")
        for version in sorted(versions, key=lambda version: int(version.version)):
            if version.run_id not in self.ids:
                self._run(self.source.get_run(version.run_id))
            source, description = map(self._with_new_ids, (version.source, version.description))
            copy = self.target.create_model_version(
                model.name, source, self.ids[version.run_id], version.tags, description=description
            )
            for alias, number in model.aliases.items():
                if int(number) == int(version.version):
                    self.target.set_registered_model_alias(model.name, alias, copy.version)
        self.target.update_registered_model(model.name, self._with_new_ids(model.description))

    def _with_new_ids(self, text: str) -> str:
        return re.sub("[0-9a-f]{32}", lambda match: self.ids.get(match[0], match[0]), text)
