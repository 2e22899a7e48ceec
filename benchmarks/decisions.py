"""Default searches as a user types them, one after another: what each decides, and how long it takes.

    python -m benchmarks.decisions --out FILE.csv --dataset D [--dataset D]... [--seeds 3]

Each search has a new home. From an empty cache, the first on each set also measures its real images.
Rows that FILE.csv has are not run again.
"""

import argparse
import json
import math
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.common import resumed_csv
from benchmarks.timed import run_timed

COLUMNS = "data", "seed", "verdict", "candidate", "change", "low", "high", "seeds", "seconds", "gigabytes"


def search(dataset, seed):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "freqdiff", "search", "--dataset", dataset, "--family", "power_law"]
        command += ["--seed", seed, "--home", Path(folder, "home"), "--local", "--json"]
        timing = run_timed(command, echo=True)
    result = json.loads(next(line for line in timing.lines if line.startswith('{"operator"')))
    comparison = result["duels"][0]
    percents = [
        round(100 * math.expm1(value), 1) for value in (comparison["difference"], *comparison["interval"])
    ]
    cost = len(comparison["rival"]["scores"]), round(timing.seconds), round(timing.peak_bytes / 1e9, 2)
    return [result["verdict"], result["candidate"], *percents, *cost]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dataset", action="append", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    with resumed_csv(given.out, COLUMNS, 2) as (append, done):
        for seed, dataset in product(map(str, range(given.seeds)), given.dataset):
            if (name := Path(dataset).stem, seed) not in done:
                append([name, seed, *search(dataset, seed)])


if __name__ == "__main__":
    main()
