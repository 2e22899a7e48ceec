"""Real `quick` runs of several operators, scored as confirmation scores them.

    python -m benchmarks.measurements --out FILE.csv --dataset D [--operators 8] [--seeds 1] [--length 8]

Rows that FILE.csv has are not measured again, so the command resumes. `benchmarks.agreement` reads it.
"""

import argparse
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

from benchmarks.common import on_one_core, process_pool, quick_request, resumed_csv
from freqdiff.noise.serialization import parse_operator
from freqdiff.settings.presets import preset_settings
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.records import Run, derive_seed

QUICK_STEPS = preset_settings("quick").train.steps
# They span the shipped power-law space. The first three are those that the spread is measured on.
OPERATORS = [
    "white",
    "power_law:alpha=-0.4",
    "power_law:alpha=0.3",
    "power_law:alpha=-1",
    "power_law:alpha=-0.8,dc_gain=3",
    "power_law:alpha=-0.6,dc_gain=1.5",
    "power_law:alpha=-0.15,dc_gain=4",
    "power_law:alpha=0.5,dc_gain=2",
]


@cache
def prepared(dataset, steps=QUICK_STEPS):
    return quick_request(dataset, {"train.steps": steps}).prepare()


def measure(dataset, spec, number, steps):
    data = prepared(dataset, steps)
    with tempfile.TemporaryDirectory() as folder:
        task = data.task("test", Checkpoints(folder), on_one_core(data.settings))
        *_, ending = task.trial(
            Run("run", "confirm", "", number, parse_operator(spec), derive_seed("measurement", number))
        )
    return [data.dataset.name, spec, number, steps, round(ending.run.final("fid"), 4)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--operators", type=int, default=3, help="the first so many")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--length", type=int, default=1, help="as a multiple of quick's steps")
    given = parser.parse_args()
    name, steps = prepared(given.dataset).dataset.name, given.length * QUICK_STEPS
    prepared(given.dataset).scorer("test")  # cached once, before the workers start
    with (
        resumed_csv(given.out, ["data", "operator", "seed", "steps", "fid"], 4) as (append, done),
        process_pool() as pool,
    ):
        jobs = [
            pool.submit(measure, given.dataset, spec, number, steps)
            for number, spec in product(range(given.seeds), OPERATORS[: given.operators])
            if (name, spec, str(number), str(steps)) not in done
        ]
        for job in jobs:
            append(job.result())


if __name__ == "__main__":
    main()
