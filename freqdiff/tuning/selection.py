"""Choosing one candidate. The lowest score is partly luck, so each is first judged beside its neighbours."""

from collections.abc import Sequence

import numpy as np

from freqdiff.training.run import Run
from freqdiff.tuning.proposals import observations
from freqdiff.tuning.space import Space

LENGTH_SCALES = 0.15, 0.3, 0.6, 1.2  # in the unit cube
FAR = 100
SIGNAL_OVER_NOISE = np.geomspace(0.1, 3000, 19)[:, None]  # as variances


def choose(spaces: Sequence[Space], runs: Sequence[Run], metric: str) -> str | None:
    """The trained operator, other than white, with the lowest expected score."""
    known, points = [], []
    runs = [run for run in runs if run.state != "failed"]  # an error says nothing of its neighbours' scores
    width = max(len(space.searched) for space in spaces)
    for index, space in enumerate(spaces):
        for run, value in observations([run for run in runs if run.group == space.name], metric):
            known.append((run, value))
            # Families lie far apart in one model, so a family tried once is not taken at its word.
            position = space.positions(run.operator)
            points.append([FAR * index, *position, *[0] * (width - len(position))])
    if not known:
        return None
    means = surrogate_means(np.array(points), np.array([value for _, value in known]))
    ranked = (known[index][0] for index in np.argsort(means, kind="stable"))
    return next((run.spec for run in ranked if run.state == "complete" and not run.operator.is_white), None)


def surrogate_means(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A noisy Gaussian process's mean at its own points.

    A handful of trials cannot pin its smoothness or noise, so this averages over both by their evidence.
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
        misfit = (coordinates**2 / variances).sum(1)  # the overall scale is integrated out
        evidences.append(-(np.log(variances).sum(1) + len(values) * np.log(misfit)) / 2)
    evidence = np.concatenate(evidences)
    return values.mean() + np.average(
        np.concatenate(means), axis=0, weights=np.exp(evidence - evidence.max())
    )
