"""Which settings may differ between the runs of one job, and why the others may not."""

from collections.abc import Mapping

from freqdiff.errors import InputError, unknown
from freqdiff.settings.presets import flatten, override
from freqdiff.settings.sections import Settings

SEARCHABLE = "train.lr", "train.warmup", "train.cooldown", "train.ema", "train.label_dropout", "eval.guidance"
OF_THE_MEASURE = "eval.", "data.", "band."
OF_THE_COST = "train.steps", "train.batch", "network."


def require_searchable(key: str) -> None:
    if key in SEARCHABLE:
        return
    if key not in flatten(Settings().model_dump()):
        raise unknown("searchable setting", key, SEARCHABLE)
    if key.startswith(OF_THE_MEASURE):
        reason = "it changes how scores are measured, so they could not be compared"
    elif key.startswith(OF_THE_COST):
        reason = "it changes what a trial costs, and a verdict holds for one training budget"
    else:
        reason = "it is the same for all runs of a job"
    raise InputError(f"{key} cannot be searched, since {reason}. These can: {', '.join(SEARCHABLE)}.")


def with_searched(settings: Settings, values: Mapping[str, float]) -> Settings:
    """Return the settings of a run whose operator carries these `values`."""
    for key in values:
        require_searchable(key)
    if "train.label_dropout" in values and not settings.data.labels:
        raise InputError("train.label_dropout has no effect without labels: set data.labels=true.")
    return override(settings, values) if values else settings
