"""The plan that a command prints before any work, and what a dry run returns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqdiff.commands.forecast import Estimate
from freqdiff.commands.overview import Overview
from freqdiff.commands.request import Request
from freqdiff.report.words import percent

Plan = dict[str, str]


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    unchecked: list[str]  # the checks that take a download or the run itself
    estimate: Estimate | None = None
    images: Overview | None = None  # None if they are yet to be downloaded
    contact_sheet: Path | None = None

    @property
    def estimated_seconds(self) -> int | None:
        """Return the expected time without downloads, or None where freqdiff itself trains nothing."""
        return round(self.estimate.expected) if self.estimate else None

    def as_json(self) -> dict[str, Any]:
        estimate = self.estimate
        return {
            "plan": self.plan,
            "unchecked": self.unchecked,
            "images": self.images and self.images.as_json(),
            "contact_sheet": self.contact_sheet and str(self.contact_sheet),
            "estimated_seconds": self.estimated_seconds,
            "estimated_range": estimate and [round(estimate.least), round(estimate.most)],
        }

    def __str__(self) -> str:
        left = ["Left to check, which takes a download or the run itself:"] if self.unchecked else []
        checks = (f"  {check}" for check in self.unchecked)
        sheet = [f"Check that these are your images: {self.contact_sheet}"] if self.contact_sheet else []
        return "\n".join(["That was a dry run, and it found no fault.", *sheet, *left, *checks])


def plan(request: Request, ours: bool = True, **work: str) -> Plan:
    """Return the plan's text by topic. `ours` says whether freqdiff itself trains and scores."""
    settings, scoring = request.settings, request.settings.eval
    trial = {
        "training": f"preset {request.preset}: {settings.describe_training()}",
        **_schedule(settings.recipe, settings.own.scheduler_config),
        "score": f"{scoring.objective.upper()} of {scoring.samples:,} samples, {scoring.describe_features()}",
    }
    return {
        **({"data": request.source.name} if request.source else {}),
        "runs on": str(request.placement),
        **work,
        **({"budget": settings.run.budget} if settings.run.budget else {}),
        **(trial if ours else {}),
        "downloads": "\n".join(map(str, request.downloads(scores=ours))) or "none",
        "record": "the MLflow server in MLFLOW_TRACKING_URI"
        if request.store.is_server
        else re.sub(r"//[^/]*@", "//", request.store.uri),
    }


def _schedule(recipe: str, config: Mapping[str, Any]) -> Plan:
    if keys := {"flow": ["shift"], "edm": ["sigma_min", "sigma_max", "sigma_data"]}.get(recipe):
        given = ", ".join(f"{key} {config[key]}" for key in keys if key in config)
        return {"schedule": given} if given else {}
    betas = "your own" if config.get("trained_betas") else config.get("beta_schedule", "linear")
    steps, prediction = config.get("num_train_timesteps", 1000), config.get("prediction_type", "epsilon")
    return {"schedule": f"{betas} betas over {steps} timesteps, {prediction}"} if config else {}


def confirmation_plan(request: Request, who: str, ours: bool = True) -> str:
    confirm = request.settings.confirm
    if confirm.skipped:
        return "skipped (confirm.seeds is 0), so nothing can be called better"
    first, last = confirm.stops[0], confirm.stops[-1]
    seeds = f"{first} fresh seeds" if first == last else f"{first} to {last} fresh seeds, until it is decided"
    split = ", on the test split" if ours else ""
    return f"{who}{split}: {seeds}\nit tries to show a gain, or to rule out one of {percent(confirm.margin)}"
