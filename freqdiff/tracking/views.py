"""The saved views of MLflow's runs table, and the routes to the UI's pages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

SEARCH_TAG, LEADER_TAG = "freqdiff.search", "freqdiff.leader"
VIEW_PREFIX = "mlflow.sharedViewState."
ALL_RUNS = "freqdiff"  # the key of the view that lists every job of an experiment
ROLE_TITLES: dict[Any, str] = {
    "trial": "Trials",
    "control": "Controls",
    "confirm": "Test seeds",
    "train": "Training",
}
CLASSIC = "workflowType=machine_learning"  # Without this, the UI opens its GenAI view.

# The widths are in pixels. MLflow leaves out a column that no run has.
COLUMNS = {
    "tags.`verdict`": 105,
    "tags.`operator`": 285,
    **{f"metrics.`{split}{metric}`": 85 for metric in ("fid", "score") for split in ("", "test_")},
    "tags.`search`": 215,
    "metrics.`kid`": 90,
    "metrics.`test_kid`": 90,
}
WIDTHS = {"attributes.`Run Name`": 290, "runDateAndNestInfo": 85, **COLUMNS, "duration": 80}
LAYOUT = {
    "selectedColumns": list(COLUMNS),
    "columnOrder": list(WIDTHS),
    "columnWidths": WIDTHS,
    "runsHiddenMode": "SHOW_ALL",  # By default, charts show only the first ten runs.
}


@dataclass(frozen=True, order=True)
class Leader:
    """The job that an experiment opens on, which is the one that sorts last."""

    rank: int  # 2 for a search with a decision, 1 for any other search, and 0 for other jobs
    changed: float
    id: str
    name: str
    route: str

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> Self | None:
        return cls(**json.loads(tags[LEADER_TAG])) if LEADER_TAG in tags else None


def saved_view(title: str, **facets: Any) -> str:
    """Return the value of an experiment's tag that saves a view, in the form that MLflow itself writes."""
    return json.dumps({"name": title, "createdAt": 0, "state": json.dumps(LAYOUT | facets)})


def ranking(title: str, job_id: str, role: str, metric: str) -> str:
    """Return a saved view of one job's runs of one role, best first."""
    only = f"tags.`{SEARCH_TAG}` = '{job_id}' and tags.role = '{role}'"
    return saved_view(title, searchFilter=only, orderByKey=f"metrics.`{metric}`", orderByAsc=True)


def view_route(experiment_id: str, key: str) -> str:
    return f"#/experiments/{experiment_id}/runs?{CLASSIC}&viewStateShareKey={key}"


def run_route(experiment_id: str, run_id: str, artifact: str = "") -> str:
    page = f"#/experiments/{experiment_id}/runs/{run_id}"
    return f"{page}/artifacts/{artifact}?{CLASSIC}" if artifact else f"{page}?{CLASSIC}"


def model_route(name: str = "") -> str:
    return f"#/models/{name}".rstrip("/") + f"?{CLASSIC}"
