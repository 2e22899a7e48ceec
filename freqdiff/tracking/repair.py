"""Bringing MLflow up to date with the ledgers of jobs that are not running."""

from contextlib import suppress
from pathlib import Path

from freqdiff.errors import FreqdiffError
from freqdiff.report.page import PAGE_FILE
from freqdiff.terminal import console
from freqdiff.tracking.ledger import LEDGER_FILE, Ledger
from freqdiff.tracking.mirror import (
    ACTIVE_AND_DELETED,
    DRIVER_TAG,
    PARENT,
    RUN_TAG,
    Mirror,
    all_runs,
    driver_of,
    our_experiments,
)
from freqdiff.tracking.overview import ADDRESS_TAG, address_digest
from freqdiff.tracking.registry import BACKUP_FILE, Backup, add_loading_lines, models_of, restore
from freqdiff.tracking.store import ARRIVED, BESIDE_TAG, Store, store_errors
from freqdiff.tracking.views import SEARCH_TAG


def fill_from_ledgers(store: Store, running: Path | None = None) -> None:
    """Record the ledgers that were copied into the home, and all of its ledgers if its database was lost."""
    folders = [f for f in store.searches() if store.is_in_home and f != running and _holds_work(f)]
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
            mirror = Mirror(store, ledger)
            if (backup := ledger.folder / BACKUP_FILE).exists():
                restore(mirror, Backup.read(backup).name, store)
            mirror.finish()
            # If more arrived meanwhile, the mark stays for the next call.
            if (
                ledger.folder in marks
                and (ledger.folder / ARRIVED).stat().st_mtime_ns == marks[ledger.folder]
            ):
                (ledger.folder / ARRIVED).unlink()


def refresh(store: Store, running_only: bool = False) -> None:
    """Mark the jobs that were killed, and renew pages that were written for another address or release."""
    client, folders = store.connect(), {folder.name: folder for folder in store.searches()}
    experiments = [found.experiment_id for found in our_experiments(client)]
    if not experiments:
        return
    only = f"tags.`{RUN_TAG}` = '{PARENT}'" + (" and attributes.status = 'RUNNING'" if running_only else "")
    for parent in all_runs(client, experiments, only):
        tags = parent.data.tags
        if not (folder := folders.get(tags.get("search", parent.info.run_name))):
            continue
        if parent.info.status == "RUNNING":
            # A job that shares its store may be running on another machine, of whose ledger this is a copy.
            is_due = store.is_in_home or tags.get(DRIVER_TAG) == driver_of(folder)
        else:
            is_due = tags.get(ADDRESS_TAG) != address_digest(store)
        if is_due:
            # A damaged ledger, or a store that may only be read, keeps the page that it has.
            with suppress(FreqdiffError, OSError, *store_errors()), store.lock():
                _renew(store, folder, tags[SEARCH_TAG])


def _renew(store: Store, folder: Path, job_id: str) -> None:
    if Ledger.is_locked(folder) or (ledger := Ledger.read(folder)).id != job_id:
        return
    mirror = Mirror(store, ledger)
    for model in models_of(mirror.client, ledger):
        add_loading_lines(mirror.client, model, store)
    status = mirror.status[PARENT]
    # Earlier releases recorded no state beside the status.
    mirror.finish("killed" if status == "RUNNING" else mirror.tags[PARENT].get("state", status.lower()))


def _holds_work(folder: Path) -> bool:
    has_runs = (folder / LEDGER_FILE).exists() and any(folder.glob("runs/*.json"))
    return has_runs or (folder / "report" / PAGE_FILE).exists()
