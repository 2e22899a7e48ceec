"""The next operator to try, as a function of the runs so far."""

from collections.abc import Sequence

import numpy as np

from freqdiff.metrics.statistics import on_test_scale
from freqdiff.noise.operator import Operator
from freqdiff.training.run import Run
from freqdiff.tuning.space import Range, Space

MOST_RUNS_MODELLED = 80  # a Gaussian process costs the cube of this
MOST_RUNNING_FOR_GP = 12  # with more slots to feed, its second a proposal would leave them idle


def observations(runs: Sequence[Run], metric: str) -> list[tuple[Run, float]]:
    """What a surrogate learns from: the best and the latest runs, on the test scale.

    A diverged run counts as somewhat worse than the worst. Left out, its region would look unexplored.
    """
    scored = [(run, on_test_scale(metric, s)) for run in runs if (s := run.score(metric)) is not None]
    values = [value for _, value in scored] or [0.0]
    bad = max(values) + (np.ptp(values) or 1.0) / 2
    scored += [(run, bad) for run in runs if run.state == "diverged"]
    scored.sort(key=lambda pair: pair[1])
    half = MOST_RUNS_MODELLED // 2
    return scored[:half] + sorted(scored[half:], key=lambda pair: pair[0].number)[-half:]


def propose(space: Space, runs: Sequence[Run], metric: str, seed: int) -> Operator:
    """Evenly spread points until there is enough to model, then Optuna's Gaussian process."""
    known = observations(runs, metric)
    if len(known) < len(space.searched) + 2:
        return space.at(spread_point(len(space.searched), len(runs), seed))
    return _ask_optuna(space, known, [run for run in runs if run.state == "running"], seed + len(runs))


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


def _ask_optuna(space: Space, known: list[tuple[Run, float]], running: list[Run], seed: int) -> Operator:
    """The study is rebuilt for each question, so a resumed search asks exactly as an unbroken one."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
    from optuna.trial import TrialState, create_trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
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
