"""The base class of the commands that work on images, and the plan that they print before any work."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from freqdiff.commands.request import Request
from freqdiff.noise.operator import Size
from freqdiff.report.words import percent
from freqdiff.terminal import console

Plan = dict[str, str]


class Job(ABC):
    request: Request
    scores = True  # whether the job needs the feature extractor
    trains = True

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def prepare(self) -> Any:
        """Read the images and make the remaining checks, writing only to the cache."""

    @abstractmethod
    def run(self) -> Any: ...

    def check_at(self, size: Size) -> None:
        """Make the checks that need only the images' size."""
        self.request.check_at(size, self.trains)

    def check_and_prepare(self) -> Any:
        self._check_before_download()
        if self.scores:
            # Missing weights should fail now, and not after an hour of preparing images.
            self.request.extractor_weights()
        return self.prepare()

    def dry_run(self) -> list[str]:
        """Make every check that needs no download, and return descriptions of the checks that remain."""
        request, left = self.request, []
        if self._check_before_download():
            left.append(
                f"whether {request.dataset} downloads and reads, whether what you gave fits its images, and "
                "whether an earlier run is in the way"
            )
        else:
            self.prepare()
        if self.scores and request.weights_downloads():
            left.append("whether the feature extractor's weights download")
        elif self.scores:
            request.extractor_weights()
        if self.trains:
            left.append("whether a trial starts, fits in memory and stays finite")
        if self.trains and request.store.is_server:
            left.append("whether the MLflow server takes the record")
        return left

    def _check_before_download(self) -> bool:
        """Make the checks that can precede a download, and return whether the images need one."""
        if self.trains:
            self.request.check_places()
        if pending := bool(self.request.source and not self.request.source.on_disk):
            self.check_at(self.request.expected_size)
        return pending


def plan(request: Request, launcher: str = "", ours: bool = True, **work: str) -> Plan:
    """Return the plan's text by topic. `ours` says whether freqdiff itself trains and scores."""
    settings, scoring = request.settings, request.settings.eval
    trial = {
        "training": f"preset {request.preset}: {settings.describe_training()}",
        **_schedule(settings.own.scheduler_config),
        "score": f"{scoring.objective.upper()} of {scoring.samples:,} samples, {scoring.describe_features()}",
    }
    return {
        **({"data": request.source.name} if request.source else {}),
        "runs on": f"{request.placement}{launcher}",
        **work,
        **(trial if ours else {}),
        "downloads": "\n".join(map(str, request.downloads(scores=ours))) or "none",
        "record": "the MLflow server in MLFLOW_TRACKING_URI"
        if request.store.is_server
        else re.sub(r"//[^/]*@", "//", request.store.uri),
    }


def announce(lines: Plan) -> None:
    console.print("Plan", style="bold")
    for topic, text in lines.items():
        console.print(f"  {topic:<10} " + text.replace("\n", "\n" + " " * 13))


def _schedule(config: Mapping[str, Any]) -> Plan:
    betas = "your own" if config.get("trained_betas") else config.get("beta_schedule", "linear")
    steps, prediction = config.get("num_train_timesteps", 1000), config.get("prediction_type", "epsilon")
    return {"schedule": f"{betas} betas over {steps} timesteps, {prediction}"} if config else {}


def launcher_of(request: Request) -> str:
    return ", under Ray Train" if request.settings.uses_train else ", in reused Ray Tune actors"


def confirmation_plan(request: Request, who: str, ours: bool = True) -> str:
    confirm = request.settings.confirm
    if confirm.skipped:
        return "skipped (confirm.seeds is 0), so nothing can be called better"
    first, last = confirm.stops[0], confirm.stops[-1]
    seeds = f"{first} fresh seeds" if first == last else f"{first} to {last} fresh seeds, until it is decided"
    split = ", on the test split" if ours else ""
    return f"{who}{split}: {seeds}\nit tries to show a gain, or to rule out one of {percent(confirm.margin)}"
