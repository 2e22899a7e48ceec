"""Exports a search, finished or not, to a folder with its report, ledger and MLflow store."""

import re
import tempfile
from pathlib import Path
from typing import Any

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import folder_atomically, require_empty
from freqdiff.noise.serialization import OPERATOR_FILE
from freqdiff.report.page import PAGE_FILE
from freqdiff.terminal import console
from freqdiff.tracking.copies import copy_file, ledgers_in, listing
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger
from freqdiff.tracking.mirror import PARENT, RUN_TAG, Mirror, has_ended, open_experiment, runs_of
from freqdiff.tracking.registry import (
    BACKUP_FILE,
    Backup,
    back_up,
    create_version,
    host_of,
    models_of,
    restore,
    versions_of,
)
from freqdiff.tracking.store import Store, point_artifacts_at, quiet_mlflow, unless_missing
from freqdiff.tracking.unfinished import NO_VERDICT, unfinished_lines, unfinished_page

UNFINISHED_FILE = "UNFINISHED.txt"
EXTENDED = "This job was extended, and the extension has no verdict yet. The report is from before it.\n"


def export_search(store: Store, name: str | None, out: Path) -> str:
    """Export a search and return its name. `out` appears whole or not at all, and `store` is only read."""
    ledger = _chosen_search(store.home, name)
    name = ledger.folder.name
    require_empty(out)
    if damaged := ledger.damaged_report_files():
        raise FreqdiffError(
            f"{damaged[0]} is missing or cut short: run the search's command again to mend it."
        )
    with quiet_mlflow(), folder_atomically(out) as draft:
        # The job may be running, so all that follows is made from this one copy of its ledger.
        _copy_files(ledger.folder, draft / "searches" / name)
        ledger = Ledger.read(draft / "searches" / name)
        _copy_files(ledger.report, draft)
        if not has_ended(ledger):
            _write_unfinished(ledger, draft)
        elif _is_being_extended(ledger):
            (draft / UNFINISHED_FILE).write_text(EXTENDED, encoding="utf-8")
        copy, models = Store.within(draft, stands_for=Store.within(out.absolute()).uri), set()
        if store.exists:
            with store.reading() as client:
                models = _Copier(client, copy).search(ledger)
        if (ledger.folder / BACKUP_FILE).exists():
            models.add(Backup.read(ledger.folder / BACKUP_FILE).name)
        if (ledger.report / OPERATOR_FILE).exists() and not models:
            raise FreqdiffError(f"{name} is not in the registry: run its command again to enter it.")
        # Anything that the source store has lost is rebuilt from the ledgers.
        mirror = Mirror(copy, ledger)
        for model in models:
            restore(mirror, model, store)
            back_up(mirror, model)
        mirror.finish()
        # The path is relative, so that a plain `mlflow ui` works in the folder wherever it is moved.
        point_artifacts_at("artifacts", draft / "mlflow.db")
    return name


def _chosen_search(home: Path, name: str | None) -> Ledger:
    """Return the named job, or else the latest search, or else the latest comparison or experiment."""
    folders = {folder.name: folder for folder in sorted(ledgers_in(home), key=_last_change)}
    if name in folders:
        return Ledger.read(folders[name])
    if not folders:
        raise InputError(f"{home} holds no search yet: give the --home of one, or wait for its first run.")
    if name:
        raise unknown("search", name, folders)
    chosen = sorted(folders.values(), key=_preference)[-1]
    if others := [other for other in folders if other != chosen.name]:
        console.print(f"Also here, and exported only by --name: {', '.join(others)}.")
    return Ledger.read(chosen)


def _last_change(folder: Path) -> float:
    page = folder / "report" / PAGE_FILE
    return (page if page.exists() else folder / LEDGER_FILE).stat().st_mtime


def _preference(folder: Path) -> int:
    """Rank a search above a comparison or an experiment, and those above a training or a false start."""
    if any(folder.glob("runs/trial-*.json")):
        return 2
    return 1 if (folder / "report").exists() or any(folder.glob("runs/confirm-*.json")) else 0


def _is_being_extended(ledger: Ledger) -> bool:
    """Return whether a run that began after the report was written is still unfinished."""
    begun = (
        ledger.folder / f"runs/{name}.json" for name, run in ledger.runs.items() if run.state == "running"
    )
    return any(path.stat().st_mtime > _last_change(ledger.folder) for path in begun)


def _write_unfinished(ledger: Ledger, folder: Path) -> None:
    """Say that there is no verdict, and list the runs, on the page where the verdict would be."""
    lines = [
        NO_VERDICT,
        *unfinished_lines(ledger),
        "To go on, run its command again with this folder as --home.",
    ]
    (folder / UNFINISHED_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / PAGE_FILE).write_text(unfinished_page(ledger, lines), encoding="utf-8")


def _copy_files(source: Path, target: Path) -> None:
    for name in [*listing(source), *(log.name for log in source.glob("ray.log"))]:
        copy_file(source / name, target / name)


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
        models = models_of(self.source, ledger)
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
