"""The jobs in a home, for `freqdiff list`. It reads only two small files a job, and imports no torch."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from freqdiff.errors import InputError
from freqdiff.files import read_json
from freqdiff.terminal import change_text
from freqdiff.tracking.store import Store


@dataclass(frozen=True)
class Tested:
    verdict: str
    operator: str
    against: str
    change: str


@dataclass(frozen=True)
class Listed:
    name: str
    changed: str  # the local time, in ISO format
    state: str  # `finished`, `unfinished` or `damaged`
    comparisons: list[Tested] = field(default_factory=list)
    trained: str = ""  # the operator of a `train` job


def history(store: Store) -> list[Listed]:
    return sorted(map(_listed, store.searches()), key=lambda job: (job.changed, job.name))


def _listed(folder: Path) -> Listed:
    runs, verdict = list(folder.glob("runs/[!.]*.json")), folder / "report" / "verdict.json"
    seconds = max(path.stat().st_mtime for path in runs or [folder])
    changed = datetime.fromtimestamp(seconds).isoformat(timespec="seconds")
    try:
        identity = read_json(folder / "search.json")["identity"]
        if verdict.exists():
            duels = read_json(verdict)["duels"]
            # A search's later comparisons are with the controls and the incumbent, and are not its verdict.
            shown = duels[:1] if "space" in identity else duels
            return Listed(folder.name, changed, "finished", list(map(_tested, shown)))
        has_model = any(
            read_json(run)["state"] == "complete" for run in runs if run.name.startswith("train-")
        )
    except (InputError, KeyError, TypeError):
        return Listed(folder.name, changed, "damaged")
    state = "finished" if has_model or verdict.parent.exists() else "unfinished"
    return Listed(folder.name, changed, state, trained=identity.get("operator", ""))


def _tested(duel: dict[str, Any]) -> Tested:
    change = "" if duel["difference"] is None else change_text(duel["metric"], duel["difference"])
    return Tested(duel["verdict"], duel["challenger"]["operator"], duel["rival"]["operator"], change)
