"""Response surfaces: log FID as a polynomial fitted to real trials, with the seeds' measured noise."""

import csv
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.agreement import pooled_spread, read_log_fids
from benchmarks.measurements import OPERATORS, QUICK_STEPS
from freqdiff import PowerLaw, TwoBand
from freqdiff.noise.serialization import BuiltinFamily, parse_operator
from freqdiff.tuning.space import Range, Space, builtin_space

RESULTS = Path(__file__).parents[1] / "docs" / "results"
PAPERS_SPACE = Space("two_band", BuiltinFamily("two_band"), {"gamma_l": Range(low=0.1, high=0.9)}, {}, {})
PAPERS_SEEDS = 3
WHITE_IN = {"power_law": PowerLaw(0), "two_band": TwoBand(0.5)}


@dataclass
class Surface:
    space: Space
    points: np.ndarray  # in the unit cube
    log_fids: np.ndarray
    spread: float
    degree: int

    def __post_init__(self):
        self.coefficients = np.linalg.lstsq(self._terms(self.points), self.log_fids)[0]
        everywhere = self._terms(list(product(np.linspace(0, 1, 101), repeat=len(self.space.searched))))
        values = everywhere @ self.coefficients
        self.best, self.good_share = values.min(), np.mean(values <= values.min() + self.spread)

    def __call__(self, operator):
        if operator.family == "white":
            operator = WHITE_IN[self.space.family]
        return float((self._terms([self.space.positions(operator)]) @ self.coefficients)[0])

    def is_good(self, operator):
        """Within seed noise of the best: one standard deviation between seeds."""
        return self(operator) <= self.best + self.spread

    def _terms(self, points):
        powers = product(range(self.degree + 1), repeat=len(self.space.searched))
        return np.stack([np.prod(np.power(points, p), 1) for p in powers if sum(p) <= self.degree], 1)


def surfaces(protocol):
    """Those that its data has trials for. Each space knows the spectrum, which suggestions start from."""
    data, images = protocol.subject, (protocol.size, protocol.spectrum().power)
    measured = read_log_fids(RESULTS / "operators.csv")[data][QUICK_STEPS]
    if len(measured) == len(OPERATORS):
        space, seeds = builtin_space("power_law").on(*images), min(map(len, measured.values()))
        logs = np.array([scores[:seeds] for scores in measured.values()])
        points = [space.positions(PowerLaw(0) if s == "white" else parse_operator(s)) for s in measured]
        spread = pooled_spread([measured[spec] for spec in OPERATORS[:3]])
        yield Surface(space, np.array(points), logs.mean(1), spread, degree=2)
    if (table := RESULTS / f"table1-{data}.csv").exists():
        rows = list(csv.DictReader(table.read_text().splitlines()))
        gamma, fid, error = (
            np.array([float(row[key]) for row in rows]) for key in ("gamma_l", "fid", "fid_se")
        )
        spread = np.mean(PAPERS_SEEDS * (error / fid) ** 2) ** 0.5
        yield Surface(PAPERS_SPACE.on(*images), (gamma[:, None] - 0.1) / 0.8, np.log(fid), spread, degree=3)
