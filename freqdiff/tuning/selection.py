"""Choosing one candidate. The lowest score is partly luck, so each is first judged beside its neighbours."""

from collections.abc import Sequence

import numpy as np

from freqdiff.report.findings import WHITE
from freqdiff.training.run import Run
from freqdiff.tuning.proposals import observations
from freqdiff.tuning.space import Space

LENGTH_SCALES = 0.15, 0.3, 0.6, 1.2  # in the unit cube
SIGNAL_OVER_NOISE = np.geomspace(0.1, 3000, 19)[:, None]  # as variances


def choose(spaces: Sequence[Space], runs: Sequence[Run], metric: str) -> str | None:
    """The trained operator, other than white, with the lowest expected score."""
    expected: list[tuple[float, str]] = []
    for space in spaces:
        if known := observations([run for run in runs if run.group == space.name], metric):
            points = np.array([space.positions(run.operator) for run, _ in known])
            means = surrogate_means(points, np.array([value for _, value in known]))
            for (run, _), mean in zip(known, means, strict=True):
                if run.state == "complete" and run.spec != WHITE:
                    expected.append((mean, run.spec))
    return min(expected)[1] if expected else None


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
