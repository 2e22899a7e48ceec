"""Whether each shortcut ranks operators as the full measurement does. It reads `measurements`' file.

python -m benchmarks.shortcuts docs/results/operators.csv
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

WAY = "trained", "sampler_steps", "px", "precision"


def read_fids(path):
    """{data set: {way of measuring: {operator: [FID of each seed]}}}"""
    fids = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in sorted(csv.DictReader(Path(path).read_text().splitlines()), key=lambda row: row["seed"]):
        way = tuple(int(row[key]) if row[key].isdecimal() else row[key] for key in WAY)
        fids[row["data"]][way][row["operator"]].append(float(row["fid"]))
    return fids


def agreement(a, b, shift):
    """Spearman's ρ between (operators, seeds) scores, for the same seed or the next, averaged over seeds."""
    return np.mean([spearmanr(x, y).statistic for x, y in zip(a.T, np.roll(b, shift, 1).T, strict=True)])


def main():
    for data, ways in read_fids(sys.argv[1]).items():
        scores = {way: np.array([seeds for _, seeds in sorted(fids.items())]) for way, fids in ways.items()}
        full, *shortcuts = sorted(scores, key=lambda way: (*way[:3], way[3] != "bf16"), reverse=True)
        print(f"\n{data}, {len(scores[full])} operators. The first row is the full measurement.")
        print("| Trained | Sampler steps | Pixels | Precision | ρ, same model | ρ, other seed | FID |")
        print("|---" * 7 + "|")
        for way in full, *shortcuts:
            same, other = (agreement(scores[way], scores[full], shift) for shift in (0, 1))
            print(
                f"| {' | '.join(map(str, way))} | {same:.2f} | {other:.2f} | {np.median(scores[way]):.1f} |"
            )


if __name__ == "__main__":
    main()
