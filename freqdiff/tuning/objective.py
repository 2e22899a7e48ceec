"""A search whose trials are a user's own function."""

import inspect
from collections.abc import Sequence
from operator import call
from typing import Any

from freqdiff.errors import InputError
from freqdiff.metrics.scorer import Runner
from freqdiff.tracking.store import make_default_database
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.objective import Objective, ObjectiveTask, objective_name
from freqdiff.training.protocol import OwnProtocol
from freqdiff.tuning.fingerprint import fingerprint, logs_to_default_mlflow
from freqdiff.tuning.request import Options, Request, flagged_changes
from freqdiff.tuning.shipping import pickled

OUR_TRAINING = "network.", "train.", "eval.", "band.", "own.", "recipe", "run.workers"


def settings_for_objective(objective: Objective, options: Options) -> dict[str, Any]:
    """Refuses a function that cannot be called, and settings that it would silently ignore."""
    try:
        inspect.signature(objective).bind("operator", "seed")
    except (TypeError, ValueError):
        raise InputError("objective should be a function that takes (operator, seed).") from None
    typed = flagged_changes(options)
    for key in typed:
        if key.startswith(OUR_TRAINING):
            raise InputError(
                f"{key} has no effect on your own objective, which trains and scores as it likes."
            )
    # Nothing is known of its appetite for GPU memory.
    return {
        key: value
        for key, value in {"launcher": "inline", "run.trials_per_gpu": 1}.items()
        if key not in typed
    }


class PreparedObjective:
    """Stands where `Prepared` does."""

    def __init__(self, request: Request, objective: Objective) -> None:
        self.settings, self.pickled = request.settings, pickled(objective)
        self.logs_to_mlflow = logs_to_default_mlflow(objective)
        images = request.protocol() if request.source else None
        self.protocol = OwnProtocol(
            objective_name(objective), fingerprint(objective), self.settings, images, request.name
        )

    def task(self, split: str, checkpoints: Checkpoints, threads: int, on: Runner = call) -> ObjectiveTask:
        if self.logs_to_mlflow:
            make_default_database()
        return ObjectiveTask(self.pickled, self.protocol.size, threads)

    def floors(self, splits: Sequence[str], on: Runner = call) -> dict[str, float]:
        return {}

    def untrained_score(self, on: Runner = call) -> None:
        return None
