"""Exports a finished search to a folder with its report, its ledger and an MLflow store of its own."""

import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import folder_atomically, require_empty
from freqdiff.noise.serialization import OPERATOR_FILE
from freqdiff.report.page import PAGE_FILE
from freqdiff.terminal import console
from freqdiff.tracking.ledger import Ledger
from freqdiff.tracking.mirror import PARENT, RUN_TAG, Mirror, open_experiment, runs_of
from freqdiff.tracking.registry import (
    BACKUP_FILE,
    Backup,
    back_up,
    create_version,
    host_of,
    restore,
    versions_of,
)
from freqdiff.tracking.store import Store, point_artifacts_at, quiet_mlflow, unless_missing


def export_search(store: Store, name: str | None, out: Path) -> str:
    """Export a search and return its name. `out` appears whole or not at all, and `store` is only read."""
    ledger = Ledger.read(_finished_search(store.home, name))
    name = ledger.folder.name
    require_empty(out)
    if damaged := ledger.damaged_report_files():
        raise FreqdiffError(
            f"{damaged[0]} is missing or cut short: run the search's command again to mend it."
        )
    with quiet_mlflow(), folder_atomically(out) as draft:
        _copy_files(ledger.report, draft)
        _copy_files(ledger.folder, draft / "searches" / name)
        copy, models = Store.within(draft), set()
        if store.exists:
            with store.reading() as client:
                models = _Copier(client, copy).search(ledger)
        if (ledger.folder / BACKUP_FILE).exists():
            models.add(Backup.read(ledger.folder / BACKUP_FILE).name)
        if (ledger.report / OPERATOR_FILE).exists() and not models:
            raise FreqdiffError(f"{name} is not in the registry: run its command again to enter it.")
        # Anything that the source store has lost is rebuilt from the ledgers.
        (mirror := Mirror(copy, Ledger.read(draft / "searches" / name))).finish()
        for model in models:
            restore(mirror, model, store)
            back_up(mirror, model)
        # The path is relative, so that a plain `mlflow ui` works in the folder wherever it is moved.
        point_artifacts_at("artifacts", draft / "mlflow.db")
    return name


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


def _copy_files(source: Path, target: Path) -> None:
    """Copy all but the checkpoints and the lock. The copies are writable even if `source` is not."""
    for path in source.rglob("*"):
        if path.is_file() and (inner := path.relative_to(source)).parts[0] not in ("checkpoints", ".lock"):
            (target / inner).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target / inner)
            (target / inner).chmod(path.stat().st_mode | stat.S_IWUSR)


class _Copier:
    """Copies through MLflow's client, so the source may be a server and users' notes and tags are kept."""

    def __init__(self, source: Any, target: Store) -> None:
        self.source, self.store, self.target = source, target, target.connect()
        self.ids: dict[str, str] = {}

    def search(self, ledger: Ledger) -> set[str]:
        """Copy the search's runs and registered models, and return the models' names."""
        found = self.source.get_experiment_by_name(ledger.subject)
        runs = list(runs_of(self.source, found.experiment_id, ledger)) if found else []
        self.experiment = open_experiment(self.target, ledger.subject, self.store)
        for run in sorted(runs, key=lambda run: run.data.tags[RUN_TAG] != PARENT):
            self._run(run)
        own = self.source.search_model_versions(f"tags.search = '{ledger.folder.name}'")
        models = {version.name for version in own}
        for name in models:
            self._model(self.source.get_registered_model(name))
        return models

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
        if self.source.list_artifacts(old):
            with tempfile.TemporaryDirectory() as scratch:
                self.target.log_artifacts(new, self.source.download_artifacts(old, "", scratch))
        self.target.set_terminated(new, info.status, info.end_time)

    def _model(self, model: Any) -> None:
        """Copy a registered model, its versions, and other searches' parent runs that hold their files."""
        self.target.create_registered_model(model.name, model.tags)
        for version in versions_of(self.source, model.name):
            host = host_of(version)
            if host not in self.ids and (run := unless_missing(self.source.get_run, host)):
                self._run(run)
            number = create_version(
                self.target,
                model.name,
                int(version.version),
                self.ids.get(host, host),
                version.tags,
                version.description or "",
            )
            for alias, aliased in model.aliases.items():
                if int(aliased) == int(version.version):
                    self.target.set_registered_model_alias(model.name, alias, number)
        self.target.update_registered_model(model.name, self._with_new_ids(model.description or ""))

    def _with_new_ids(self, text: str) -> str:
        return re.sub("[0-9a-f]{32}", lambda match: self.ids.get(match[0], match[0]), text)
