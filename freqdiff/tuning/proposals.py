"""Chooses the next operator to try, and the best one tried, as functions of the runs so far."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch

from freqdiff.data.spectrum import SMALLEST_POWER
from freqdiff.diffusion.recipes import RECIPES
from freqdiff.errors import InputError
from freqdiff.metrics.significance import on_test_scale
from freqdiff.noise.grid import mirrored
from freqdiff.noise.operator import Operator
from freqdiff.training.records import Run
from freqdiff.tuning.space import Range, Space

MOST_RUNS_MODELLED = 80  # A Gaussian process's cost grows with the cube of this number.
MOST_POINTS_TRIED = 200
OUTLYING, WILD = 1.5, 5  # in interquartile ranges
# A Gaussian-process proposal takes about a second, too slow to keep more workers than this busy.
MOST_RUNNING_FOR_GP = 12

POINTS_TRIED = 128
LARGEST_SIDE = 64  # the largest side of the frequency grid on which `suggest` tries its points

LENGTH_SCALES = 0.15, 0.3, 0.6, 1.2  # in the unit cube
FAR = 100
SIGNAL_OVER_NOISE = np.geomspace(0.1, 3000, 19)[:, None]  # ratios of variances


def observations(runs: Sequence[Run], metric: str) -> list[tuple[Run, float]]:
    """Return the best and the latest runs with their scores on the test scale, for fitting a surrogate.

    One outlier would set the scale of the whole model, so it is clipped, or dropped if a repeat of its
    operator scored normally. A run that diverged or failed counts as somewhat worse than the worst, because
    its region would otherwise look unexplored.
    """
    scored = _scores(runs, metric)
    low, high = _fences(scored, OUTLYING)
    ordinary = {run.spec for run, value in scored if low <= value <= high}
    scored = [(r, min(max(v, low), high)) for r, v in scored if low <= v <= high or r.spec not in ordinary]
    values = [value for _, value in scored] or [0.0]
    bad = max(values) + (np.ptp(values) or 1.0) / 2
    scored += [(run, bad) for run in runs if run.state in ("diverged", "failed")]
    scored.sort(key=lambda pair: pair[1])
    half = MOST_RUNS_MODELLED // 2
    return scored[:half] + sorted(scored[half:], key=lambda pair: pair[0].number)[-half:]


def propose(space: Space, runs: Sequence[Run], metric: str, seed: int) -> Operator:
    """Return the next operator: evenly spread at first, then from Optuna once there is enough to model."""
    tried, scored = Counter(str(run.operator) for run in runs), _scores(runs, metric)
    too_good, _ = _fences(scored, WILD)
    for run, value in scored:
        if value < too_good and tried[str(run.operator)] == 1:
            return run.operator  # Repeat a suspiciously good score on another seed before trusting it.
    known, dimensions = observations(runs, metric), len(space.searched)
    spread = (space.at(spread_point(dimensions, len(runs) + n, seed)) for n in range(MOST_POINTS_TRIED))
    if len(known) < dimensions + 2:
        first = next(spread)
    else:
        first = _ask_optuna(space, known, [run for run in runs if run.state == "running"], seed + len(runs))
    # Optuna may propose the same corner again. Allow the repeat only if no untried operator is found.
    if new := next((operator for operator in chain([first], spread) if str(operator) not in tried), None):
        return new
    failed = any(run.state == "failed" and run.operator == first for run in runs)
    return min(scored, key=lambda pair: pair[1])[0].operator if failed and scored else first


def next_space(spaces: Sequence[Space], runs: Sequence[Run], metric: str, budget: int) -> Space:
    """Return the space to try next. Families take turns for the first half of the budget.

    After that the family with the best score is chosen, with a bonus for those that have had few trials.
    """
    if len(spaces) == 1:
        return spaces[0]
    tried = {space.name: [run for run in runs if run.group == space.name] for space in spaces}
    scores = {name: [value for _, value in observations(own, metric)] for name, own in tried.items()}
    complete = {name for name, own in tried.items() if any(run.state == "complete" for run in own)}
    if len(runs) <= budget / 2 or not all(tried.values()) or not complete:
        return min(spaces, key=lambda space: len(tried[space.name]))
    doubt = np.std([value for name in complete for value in scores[name]])
    hopeful = [space for space in spaces if space.name in complete]
    return min(hopeful, key=lambda space: min(scores[space.name]) - doubt / len(tried[space.name]) ** 0.5)


def spread_point(dimensions: int, index: int, seed: int) -> np.ndarray:
    """Return a point of Roberts' additive sequence from a seeded start. Every prefix is evenly spread."""
    root = 2.0
    for _ in range(40):
        root = (1 + root) ** (1 / (dimensions + 1))
    start = np.random.default_rng(seed).random(dimensions)
    return (start + index * root ** -np.arange(1.0, dimensions + 1)) % 1


def _scores(runs: Sequence[Run], metric: str) -> list[tuple[Run, float]]:
    return [(run, on_test_scale(metric, s)) for run in runs if (s := run.final(metric)) is not None]


def _fences(scored: Sequence[tuple[Run, float]], width: float) -> tuple[float, float]:
    """Return Tukey's fences, which lie `width` interquartile ranges beyond the quartiles."""
    low, high = np.quantile([value for _, value in scored] or [0.0], [0.25, 0.75]).tolist()
    reach = width * (high - low) or math.inf
    return low - reach, high + reach


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@_quiet_optuna()
def _ask_optuna(space: Space, known: list[tuple[Run, float]], running: list[Run], seed: int) -> Operator:
    """Ask Optuna for an operator. The study is rebuilt each time, so resuming changes no proposal."""
    import optuna
    from optuna.trial import TrialState, create_trial

    distributions = _distributions(space)
    if len(running) <= MOST_RUNNING_FOR_GP:
        sampler: optuna.samplers.BaseSampler = optuna.samplers.GPSampler(
            seed=seed % 2**32, n_startup_trials=0
        )
    else:
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=0, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    for run, value in [*known, *((run, None) for run in running)]:
        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
        params = space.values(run.operator)
        study.add_trial(create_trial(state=state, value=value, params=params, distributions=distributions))
    asked = study.ask(distributions).params
    return space.operator(
        {
            name: d.tidy(asked[name]) if isinstance(d, Range) else asked[name]
            for name, d in space.searched.items()
        }
    )


@_quiet_optuna()
def as_optuna_study(spaces: Sequence[Space], runs: Sequence[Run], metric: str) -> Any:
    """Return the trials of `spaces` as a study. With several, parameters carry their family's name."""
    import optuna
    from optuna.trial import TrialState, create_trial

    study, named = optuna.create_study(direction="minimize"), {space.name: space for space in spaces}
    families = optuna.distributions.CategoricalDistribution(list(named))
    for run in runs:
        if not (space := named.get(run.group)):
            continue
        params: dict[str, Any] = space.values(run.operator)
        distributions = _distributions(space)
        if len(spaces) > 1:
            params = {"family": space.name} | {f"{space.name}.{k}": v for k, v in params.items()}
            distributions = {"family": families} | {f"{space.name}.{k}": d for k, d in distributions.items()}
        trial = create_trial(
            state=TrialState.COMPLETE if run.state == "complete" else TrialState.FAIL,
            value=run.final(metric),
            params=params,
            distributions=distributions,
            user_attrs={"number": run.number, "operator": run.spec},
        )
        study.add_trial(trial)
    return study


def _distributions(space: Space) -> dict[str, Any]:
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    return {
        name: FloatDistribution(d.low, d.high, d.log)
        if isinstance(d, Range)
        else CategoricalDistribution(d.values)
        for name, d in space.searched.items()
    }


def suggest(space: Space, recipe: str) -> Operator | None:
    """Return the operator of `space` nearest to w = S^(k/2), for the data spectrum S and the recipe's k.

    Return None if the images are unknown or the nearest operator is white.
    """
    if (power := space.power) is None or space.family == "white":
        return None
    coarse = _coarse(power)
    cheap = space.on((coarse.shape[1], coarse.shape[2]), coarse)
    points = (spread_point(len(space.searched), index, seed=0) for index in range(POINTS_TRIED))
    with suppress(InputError):  # A band may be too narrow for the coarse grid.
        nearest = space.at(min(points, key=lambda point: misfit(cheap.at(point), coarse, recipe)))
        return None if nearest.is_white else nearest
    return None


def misfit(operator: Operator, power: torch.Tensor, recipe: str) -> float:
    """Return how far log w is from log S^(k/2), up to a constant. If w varies in time, use its worse end."""
    power = power.double().mean(0)
    present = power > 2 * SMALLEST_POWER  # This leaves out omitted bands.
    target = RECIPES[recipe].suggested_match / 2 * power.log()
    ends = operator.amplitudes(*power.shape).ends
    return max(float((w.clamp(min=1e-9).log() - target)[present].std().nan_to_num()) for w in ends)


def _coarse(power: torch.Tensor) -> torch.Tensor:
    rows, columns = ((torch.fft.fftfreq(min(n, LARGEST_SIDE)) * n).round().long() for n in power.shape[1:])
    coarse = power[:, rows][:, :, columns]
    return (coarse + mirrored(coarse)) / 2


def choose(
    spaces: Sequence[Space],
    runs: Sequence[Run],
    metric: str,
    eligible: Callable[[Operator], bool] = lambda operator: not operator.is_white,
) -> str | None:
    """Return the spec of the trained, eligible operator with the lowest expected score."""
    known, points = [], []
    # A failed run says nothing about the scores of nearby operators.
    runs = [run for run in runs if run.state != "failed"]
    width = max(len(space.searched) for space in spaces)
    for index, space in enumerate(spaces):
        for run, value in observations([run for run in runs if run.group == space.name], metric):
            known.append((run, value))
            # All families share one model, placed far apart, so a family's only score shrinks to the mean.
            position = space.positions(run.operator)
            points.append([FAR * index, *position, *[0] * (width - len(position))])
    if not known:
        return None
    means = surrogate_means(np.array(points), np.array([value for _, value in known]))
    ranked = (known[index][0] for index in np.argsort(means, kind="stable"))
    return next((run.spec for run in ranked if run.state == "complete" and eligible(run.operator)), None)


def surrogate_means(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a noisy Gaussian process's posterior mean at the observed points.

    A few trials cannot fix the length scale or the noise, so this averages over both, weighted by evidence.
    """
    centred = values - values.mean()
    if not centred.any():
        return values
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    means, evidences = [], []
    for length in LENGTH_SCALES:
        r = 5**0.5 * distances / length
        eigenvalues, basis = np.linalg.eigh((1 + r + r**2 / 3) * np.exp(-r))  # Matérn 5/2
        coordinates = basis.T @ centred
        variances = SIGNAL_OVER_NOISE * eigenvalues.clip(min=0) + 1
        means.append((coordinates * (1 - 1 / variances)) @ basis.T)
        misfit = (coordinates**2 / variances).sum(1)  # The overall scale is integrated out.
        evidences.append(-(np.log(variances).sum(1) + len(values) * np.log(misfit)) / 2)
    evidence = np.concatenate(evidences)
    return values.mean() + np.average(
        np.concatenate(means), axis=0, weights=np.exp(evidence - evidence.max())
    )
