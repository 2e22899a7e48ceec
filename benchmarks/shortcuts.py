"""Whether each shortcut ranks operators as the full measurement does. It reads `measurements`' file.

python -m benchmarks.shortcuts docs/results/operators.csv
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.measurements import Way


def read_fids(path):
    """{data set: {way of measuring: {operator: [FID of each seed]}}}"""
    fids = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in sorted(csv.DictReader(Path(path).read_text().splitlines()), key=lambda row: row["seed"]):
        way = Way.of(row[key] for key in Way._fields)
        fids[row["data"]][way][row["operator"]].append(float(row["fid"]))
    return fids


def agreement(a, b, shift):
    """Spearman's ρ between (operators, seeds) scores, for the same seed or the next, averaged over seeds."""
    return np.mean([spearmanr(x, y).statistic for x, y in zip(a.T, np.roll(b, shift, 1).T, strict=True)])


def main():
    for data, ways in read_fids(sys.argv[1]).items():
        scores = {way: np.array([seeds for _, seeds in sorted(fids.items())]) for way, fids in ways.items()}
        print(f"\n{data}: {len(scores[Way()])} operators. The first row is the full measurement.")
        columns = *Way._fields, "ρ, same model", "ρ, other seed", "ρ, same model and px", "median FID"
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        fullest_first = sorted(scores, key=lambda way: (-way.px, -way.trained, -way.sampler_steps))
        for way in fullest_first:
            alike = next(other for other in fullest_first if other.px == way.px)
            against = (Way(), 0), (Way(), 1), (alike, 0)
            figures = [f"{agreement(scores[way], scores[other], shift):.2f}" for other, shift in against]
            print(f"| {' | '.join([*map(str, way), *figures])} | {np.median(scores[way]):.3g} |")


if __name__ == "__main__":
    main()
