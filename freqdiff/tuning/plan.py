"""The plan: what a job will do, said before it does any of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from freqdiff.progress import console
from freqdiff.report.words import percent
from freqdiff.tuning.request import Request
from freqdiff.tuning.space import Space

Plan = dict[str, str]


def plan(request: Request, launcher: str = "", ours: bool = True, **work: str) -> Plan:
    """`ours` says whether freqdiff itself trains and scores."""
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
        else request.store.uri,
    }


def search_plan(request: Request, spaces: Sequence[Space], objective: str | None = None) -> Plan:
    trials = f"{request.settings.search.trials}: white noise, then " + "\n".join(map(str, spaces))
    if (count := request.settings.search.trials - 1) < len(spaces):
        trials += (
            f"\nonly the first {count} of these get a trial: raise --trials to {len(spaces) + 1} or more"
        )
    confirm = _confirmation(request, "one candidate and white noise", ours=not objective)
    if not request.settings.confirm.skipped and (count := request.settings.confirm.control_trials):
        confirm += (
            f"\nafter a win, controls: white with gain tuned, and with dc_gain tuned, in {count} trials each"
        )
    own = {"objective": f"{objective}(operator, seed), of which lower is better"} if objective else {}
    return plan(request, _launcher(request), not objective, **own, trials=trials, confirm=confirm)


def comparison_plan(request: Request, challengers: Sequence[str], baseline: str) -> Plan:
    who = f"{', '.join(challengers)} against {baseline}"
    return plan(request, _launcher(request), compare=_confirmation(request, who))


def announce(lines: Plan) -> None:
    console.print("Plan", style="bold")
    for topic, text in lines.items():
        console.print(f"  {topic:<10} " + text.replace("\n", "\n" + " " * 13))


def _schedule(config: Mapping[str, Any]) -> Plan:
    betas = "your own" if config.get("trained_betas") else config.get("beta_schedule", "linear")
    steps, prediction = config.get("num_train_timesteps", 1000), config.get("prediction_type", "epsilon")
    return {"schedule": f"{betas} betas over {steps} timesteps, {prediction}"} if config else {}


def _launcher(request: Request) -> str:
    return ", under Ray Train" if request.settings.uses_train else ", in reused Ray Tune actors"


def _confirmation(request: Request, who: str, ours: bool = True) -> str:
    confirm = request.settings.confirm
    if confirm.skipped:
        return "skipped (confirm.seeds is 0), so nothing can be called better"
    first, last = confirm.stops[0], confirm.stops[-1]
    seeds = f"{first} fresh seeds" if first == last else f"{first} to {last} fresh seeds, until it is decided"
    split = ", on the test split" if ours else ""
    return f"{who}{split}: {seeds}\nit tries to show a gain, or to rule out one of {percent(confirm.margin)}"
