"""How far `quick`'s scores agree between seeds, and with longer training. It reads `measurements`' file.

python -m benchmarks.agreement docs/results/operators.csv
"""

import csv
import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.measurements import OPERATORS, QUICK_STEPS


def read_log_fids(path):
    """{data set: {steps: {operator: [log FID of each seed]}}}"""
    scores = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in sorted(csv.DictReader(Path(path).read_text().splitlines()), key=lambda row: int(row["seed"])):
        scores[row["data"]][int(row["steps"])][row["operator"]].append(math.log(float(row["fid"])))
    return scores


def pooled_spread(rows):
    return np.var(rows, axis=1, ddof=1).mean() ** 0.5


def main():
    for data, by_steps in read_log_fids(sys.argv[1]).items():
        quick = by_steps.pop(QUICK_STEPS)
        scores = np.array([quick[spec] for spec in OPERATORS[:3]])
        print(
            f"{data}, {scores.shape[1]} seeds: FID moves by {pooled_spread(scores):.1%}, "
            f"and an operator's lead over white by {pooled_spread(scores[1:] - scores[0]):.1%}"
        )
        for steps, longer in by_steps.items():
            # Seeds are shared between operators, so only those that all of them have are comparable.
            seeds = min(len(quick[spec]) for spec in longer)
            means = np.array([[np.mean(quick[spec][:seeds]), np.mean(longer[spec])] for spec in longer])
            print(f"  Spearman with {steps} steps: {spearmanr(*means.T).statistic:.2f}")
            for spec, (short, long) in zip(longer, np.exp(means), strict=True):
                print(f"  | `{spec}` | {short:.3f} | {long:.3f} |")


if __name__ == "__main__":
    main()
