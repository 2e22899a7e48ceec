"""The next operator to try, as a function of the runs so far."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np

from freqdiff.metrics.statistics import on_test_scale
from freqdiff.noise.operator import Operator
from freqdiff.training.run import Run
from freqdiff.tuning.space import Range, Space

MOST_RUNS_MODELLED = 80  # a Gaussian process costs the cube of this
MOST_POINTS_TRIED = 200
OUTLYING, WILD = 1.5, 5  # in interquartile ranges
MOST_RUNNING_FOR_GP = 12  # with more slots to feed, its second a proposal would leave them idle


def observations(runs: Sequence[Run], metric: str) -> list[tuple[Run, float]]:
    """What a surrogate learns from: the best and the latest runs, on the test scale.

    One wild score would set the scale of the whole model, so it is clipped, or dropped if a repeat of its
    operator was ordinary. A run that diverged or failed counts as somewhat worse than the worst: left out,
    its region would look unexplored.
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
    """Evenly spread points until there is enough to model, then Optuna's Gaussian process."""
    tried, scored = Counter(run.spec for run in runs), _scores(runs, metric)
    too_good, _ = _fences(scored, WILD)
    for run, value in scored:
        if value < too_good and tried[run.spec] == 1:
            return run.operator  # on another seed, before the search is staked on it
    known, dimensions = observations(runs, metric), len(space.searched)
    spread = (space.at(spread_point(dimensions, len(runs) + n, seed)) for n in range(MOST_POINTS_TRIED))
    if len(known) < dimensions + 2:
        first = next(spread)
    else:
        first = _ask_optuna(space, known, [run for run in runs if run.state == "running"], seed + len(runs))
    # Optuna asks again for a corner that it likes. That is granted only when the space holds nothing new.
    if new := next((operator for operator in chain([first], spread) if str(operator) not in tried), None):
        return new
    failed = any(run.state == "failed" and run.spec == str(first) for run in runs)
    return min(scored, key=lambda pair: pair[1])[0].operator if failed and scored else first


def next_space(spaces: Sequence[Space], runs: Sequence[Run], metric: str, budget: int) -> Space:
    """Families take turns for half the budget. Then leaders get more, and the little tried a chance."""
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
    """Roberts' additive sequence, which is even at every length, from a seeded start."""
    root = 2.0
    for _ in range(40):
        root = (1 + root) ** (1 / (dimensions + 1))
    start = np.random.default_rng(seed).random(dimensions)
    return (start + index * root ** -np.arange(1.0, dimensions + 1)) % 1


def _scores(runs: Sequence[Run], metric: str) -> list[tuple[Run, float]]:
    return [(run, on_test_scale(metric, s)) for run in runs if (s := run.score(metric)) is not None]


def _fences(scored: Sequence[tuple[Run, float]], width: float) -> tuple[float, float]:
    """Tukey's: this many interquartile ranges beyond the quartiles."""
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
    """The study is rebuilt for each question, so a resumed search asks exactly as an unbroken one."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
    from optuna.trial import TrialState, create_trial

    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(d.low, d.high, d.log)
        if isinstance(d, Range)
        else CategoricalDistribution(d.values)
        for name, d in space.searched.items()
    }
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
