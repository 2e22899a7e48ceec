"""Users' own training code as a trial."""

import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

import cloudpickle
import numpy as np
import torch

from freqdiff.errors import Diverged, InputError
from freqdiff.noise.operator import Operator, Size
from freqdiff.training.run import Report, Run

Objective = Callable[[Operator, int], Any]
SCORE = "score"
SECONDS_BETWEEN_REPORTS = 1
SPLIT: ContextVar[str | None] = ContextVar("split", default=None)  # of the run whose objective is running


def objective_name(objective: Objective) -> str:
    inner = objective.func if isinstance(objective, partial) else objective
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


@dataclass(frozen=True)
class ObjectiveTask:
    pickled: bytes  # unpickled anew for each run, so that none sees what another changed
    size: Size | None
    threads: int

    def trial(self, run: Run) -> Iterator[Report]:
        torch.set_num_threads(self.threads)
        run = replace(run, state="running", step=0, curves={}, error="")
        curves: dict[str, list[tuple[int, float]]] = {}
        started = reported = time.monotonic()
        objective, modules = cloudpickle.loads(self.pickled)
        sys.modules.update(modules)
        operator = run.operator.fixed_at(self.size) if self.size else run.operator
        for step, scores in enumerate(_scores(objective, operator, run), 1):
            for name, value in scores.items():
                if math.isfinite(value):
                    curves.setdefault(name, []).append((step, value))
            run = replace(run, step=step, seconds=time.monotonic() - started)
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                yield Report(replace(run, curves={name: list(curve) for name, curve in curves.items()}))
                reported = time.monotonic()
        if not run.step:
            raise InputError("the objective yielded no score.")
        if math.isfinite(scores[SCORE]):
            yield Report(replace(run, state="complete", curves=curves))
        else:
            yield Report(replace(run, state="diverged", curves=curves, error=f"its score is {scores[SCORE]}"))


def _scores(objective: Objective, operator: Operator, run: Run) -> Iterator[dict[str, float]]:
    seed = run.seed % 2**31  # which every library takes
    # So that a reused worker's last run leaves no trace.
    for seeder in random.seed, np.random.seed, torch.manual_seed:
        seeder(seed)
    before = SPLIT.set(run.split)
    try:
        answer = objective(operator, seed)
        yield from map(_named, _to_its_end(answer) if isinstance(answer, Iterator) else [answer])
    except Diverged:  # from our samplers or metrics
        yield {SCORE: math.nan}
    except Exception as error:
        frames = [frame for frame in extract_tb(error.__traceback__) if frame.filename != __file__]
        if frames:
            error.add_note(f"{Path(frames[0].filename).name}, line {frames[0].lineno}")
        raise
    finally:
        SPLIT.reset(before)


def _to_its_end(answers: Any) -> Iterator[Any]:
    """What a generator yields, and then what it returns."""
    if (returned := (yield from answers)) is not None:
        yield returned


def _named(answer: Any) -> dict[str, float]:
    """A number, or numbers by name, of which `score` or else `fid` is the one to minimise."""
    named: dict[Any, Any] = dict(answer) if isinstance(answer, Mapping) else {SCORE: answer}
    named[SCORE] = named.get(SCORE, named.get("fid"))
    numbers = {}
    for name, value in named.items():
        with suppress(
            TypeError, ValueError, RuntimeError
        ):  # anything else beside the score is the user's own
            numbers[str(name)] = float(value)
    if SCORE not in numbers:
        raise InputError(
            f"the objective should give a number, or numbers by name with a 'score' or 'fid', "
            f"not {answer!r:.80}."
        )
    return numbers
