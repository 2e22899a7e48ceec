"""Runs a user's own training function, the objective, as a trial."""

import math
import random
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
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
from freqdiff.training.records import Report, Run

Objective = Callable[[Operator, int], Any]
SCORE = "score"
SEEDS = 2**31  # Every library accepts seeds below this.
LARGEST_SCORE = 1e100  # A larger score is treated as infinite, since squaring it could overflow.
SECONDS_BETWEEN_REPORTS = 1
# This holds the split of the run whose objective is executing, so that evaluation inside it uses that split.
SPLIT: ContextVar[str | None] = ContextVar("split", default=None)


def objective_name(objective: Objective) -> str:
    inner = objective.func if isinstance(objective, partial) else objective
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


@dataclass(frozen=True)
class ObjectiveTask:
    pickled: bytes  # Each run unpickles the objective afresh, so that no run sees state that another changed.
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
                if abs(value) < LARGEST_SCORE:
                    curves.setdefault(name, []).append((step, value))
            run = replace(run, step=step, seconds=time.monotonic() - started)
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                yield Report(replace(run, curves={name: list(curve) for name, curve in curves.items()}))
                reported = time.monotonic()
        if not run.step:
            raise InputError("the objective yielded no score.")
        if abs(scores[SCORE]) < LARGEST_SCORE:
            yield Report(replace(run, state="complete", curves=curves))
        else:
            yield Report(replace(run, state="diverged", curves=curves, error=f"its score is {scores[SCORE]}"))


def _scores(objective: Objective, operator: Operator, run: Run) -> Iterator[dict[str, float]]:
    # Seed the global generators, so that a reused worker's previous run cannot affect this one.
    for seeder in random.seed, np.random.seed, torch.manual_seed:
        seeder(run.seed)
    before = SPLIT.set(run.split)
    try:
        answer = objective(operator, run.seed)
        yield from map(_named, _to_its_end(answer) if isinstance(answer, Iterator) else [answer])
    except Diverged:  # freqdiff's samplers and metrics raise this.
        yield {SCORE: math.nan}
    except SystemExit as error:  # Left uncaught, this would end the worker as if the machine had killed it.
        raise _located(RuntimeError(f"the objective called sys.exit({error.code!r})"), error) from error
    except Exception as error:
        raise _located(error, error)  # noqa: B904 (it is the same error)
    finally:
        SPLIT.reset(before)
        # A script's MLflow run ends with its process, but this process goes on to the next trial.
        while (mlflow := sys.modules.get("mlflow")) and mlflow.active_run():
            mlflow.end_run()


def _located(error: Exception, origin: BaseException) -> Exception:
    """Return `error` with a note naming the last line of the user's code in the traceback of `origin`."""
    frames = [frame for frame in extract_tb(origin.__traceback__) if frame.filename != __file__]
    libraries = sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1])
    if own := [frame for frame in frames if not frame.filename.startswith(libraries)] or frames[:1]:
        error.add_note(f"{Path(own[-1].filename).name}, line {own[-1].lineno}")
    return error


def _to_its_end(answers: Any) -> Iterator[Any]:
    """Yield what a generator yields, and then its return value if it has one."""
    if (returned := (yield from answers)) is not None:
        yield returned


def _named(answer: Any) -> dict[str, float]:
    """Convert an objective's answer to named numbers. The one to minimise is `score`, or else `fid`."""
    named: dict[Any, Any] = dict(answer) if isinstance(answer, Mapping) else {SCORE: answer}
    named[SCORE] = named.get(SCORE, named.get("fid"))
    numbers = {}
    for name, value in named.items():
        try:
            numbers[str(name)] = float(value)
        except OverflowError:
            numbers[str(name)] = math.inf
        except (TypeError, ValueError, RuntimeError):
            continue  # The objective may return other values that are not numbers, which are ignored.
    if SCORE not in numbers:
        raise InputError(
            f"the objective should give a number, or numbers by name with a 'score' or 'fid', "
            f"not {answer!r:.80}."
        )
    return numbers
