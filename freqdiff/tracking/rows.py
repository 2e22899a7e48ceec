"""What a run's row shows in MLflow: its tags, its parameters and its metrics' names."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from freqdiff.errors import InputError
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.tracking.ledger import ERROR_TAG, NOTE_TAG, Ledger
from freqdiff.training.records import Run

TRAINING_CURVES = "loss", "worst_final_snr", "resumed_at_step"


def job_tags(ledger: Ledger, state: str, present: Mapping[str, str]) -> dict[str, str]:
    """Return the parent run's tags. Until there is a result, its operator is the best so far."""
    result = {name: value for name, value in ledger.summary.tags.items() if name != NOTE_TAG}
    if "candidate" in present and not ledger.summary.edition:  # Earlier ledgers did not keep these.
        result |= {name: present[name] for name in ("candidate", "verdict")}
    elif state != "finished":
        result["verdict"] = state
    operator = result.get("candidate") or next((run.spec for run in ledger.ranked()), "")
    tags = {"operator": operator, "verdict": "", ERROR_TAG: "", "search": ledger.folder.name, "state": state}
    return tags | result


def run_tags(ledger: Ledger, run: Run) -> dict[str, str]:
    return {
        "search": ledger.folder.name,
        "operator": run.spec,
        "verdict": _verdict(ledger, run),
        "state": run.state,
        ERROR_TAG: run.error,
        "scored": ledger.measured.get(run.split, ""),
    }


def is_current(tags: Mapping[str, str], run: Run) -> bool:
    """Return whether a row with these tags shows how the run ended. Earlier releases wrote no `search`."""
    return tags.get("state") == run.state and "search" in tags


def run_params(ledger: Ledger, run: Run) -> dict[str, Any]:
    """Return a run's parameters. White noise gets the searched families', to have a place in plots."""
    families = ledger.identity.get("space", {}) if run.operator.family == White.family else {}
    as_white = {name: value for family in families for name, value in _white_in(family).items()}
    named = {"operator": run.spec, "family": run.operator.name, "seed": run.seed}
    return as_white | run.operator.values | named


def metric_name(split: str, curve: str) -> str:
    """Return a curve's MLflow name. Test scores get a prefix, so sorting by `fid` never mixes splits."""
    return f"test_{curve}" if split == "test" and curve not in TRAINING_CURVES else curve


def _verdict(ledger: Ledger, run: Run) -> str:
    if run.state != "complete":
        return run.state if run.state != "running" else ""
    if run.role not in ("trial", "confirm"):
        return ""
    tags, look = ledger.summary.tags, ledger.looks[-1] if ledger.looks else None
    if run.role == "trial" and run.spec == tags.get("candidate"):
        return tags["verdict"]
    is_baseline = run.spec == look.baseline if look else run.role == "trial" and not run.number
    return "baseline" if is_baseline and ledger.is_search else ""


@cache
def _white_in(family: str) -> dict[str, float]:
    """Return the parameters at which a built-in family is white noise, or none for a user's own family."""
    if not (kind := FAMILIES.get(family)):
        return {}
    names, sloping = kind.required_parameters(), 1 / (0.1 + cycles_per_pixel(8, 8)[None])
    for values in product([0, 1, 0.5], repeat=len(names)):
        with suppress(InputError):
            point: dict[str, Any] = dict(zip(names, values, strict=True))
            if (operator := kind(**point).fixed_at((8, 8), sloping)).is_white:
                return operator.parameters
    return {}
