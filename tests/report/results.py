"""Results of every kind, made from chosen scores without a search."""

from dataclasses import replace

import numpy as np
import torch

from freqdiff.metrics.significance import Comparison, ErrorRates
from freqdiff.noise.serialization import parse_operator
from freqdiff.report.result import Axis, Result
from freqdiff.training.postprocessing import grid_png
from freqdiff.training.records import Run

CANDIDATE = "power_law:alpha=-0.5,dc_gain=1.5"
WIN = [(15.0, 20.0), (16.0, 20.5), (14.5, 19.0), (15.5, 21.0)]
# Each trial is its family, its operator, and its score or else its state.
TRIALS = [
    ("baseline", "white", 21.0),
    ("power_law", "power_law:alpha=0.3,dc_gain=2", 26.0),
    ("power_law", CANDIDATE, 16.0),
    ("power_law", "power_law:alpha=-1,dc_gain=3", "diverged"),
    ("power_law", "power_law:alpha=-0.6", 15.5),
    ("power_law", "power_law:alpha=0.5,dc_gain=1.2", "failed"),
]
OTHER_FAMILIES = [
    ("exp_decay", "exp_decay:beta=2,floor=0.1", 18.0),
    ("two_band", "two_band:gamma_l=0.9", "failed"),
    ("exp_decay", "exp_decay:beta=4,floor=0.1", 17.0),
]


def comparison(by_seed=WIN, specs=(CANDIDATE, "white"), title="white noise", metric="fid"):
    errors = ErrorRates.of_test(1, 1)
    return Comparison(specs, by_seed, title, metric, 0.05, errors, 1, ErrorRates.of_test(2, 2))


def trial_runs(trials=TRIALS, metric="fid"):
    runs = []
    for number, (family, spec, outcome) in enumerate(trials):
        run = Run(f"trial-{number:03}", "trial", family, number, parse_operator(spec), 0, metric=metric)
        if isinstance(outcome, str):
            runs.append(replace(run, state=outcome, error="" if outcome == "running" else "no <b>luck</b>"))
        else:
            runs.append(replace(run, state="complete", curves={metric: [(1, outcome)]}))
    return runs


def result_of(protocol, folder, duels=None, trials=TRIALS, **changes):
    """A search's result, or a comparison's if there are no `trials`. Its samples are validation images."""
    duels = [comparison(metric=protocol.metric)] if duels is None else duels
    runs = trial_runs(trials, protocol.metric)
    specs = [run.spec for run in runs] + [spec for duel in duels for spec in duel.specs]
    shown = dict.fromkeys([CANDIDATE, runs[0].spec] if runs else specs)
    samples = {}
    for number, spec in enumerate(shown if protocol.metric != "score" else ()):
        data = protocol.dataset
        images = torch.tensor(np.roll(data.validation, 7 * number, 0)[:64])
        samples[spec] = folder / f"grid-{number}.png"
        samples[spec].write_bytes(grid_png(images, data.units is None))
    result = Result(
        name="mine",
        protocol=protocol,
        operators={spec: parse_operator(spec) for spec in specs},
        duels=duels,
        samples=samples,
        floors={"validation": 2.5, "test": 2.25},
        untrained=None,
        tracking_uri=f"sqlite:///{folder}/mlflow.db",
        report=folder / "report" / "report.html",
    )
    if runs:
        axes = [Axis("power_law", "alpha", False), Axis("power_law", "dc_gain", True)]
        result = replace(result, trials=runs, candidate_spec=CANDIDATE, baseline_spec=runs[0].spec, axes=axes)
        result = replace(result, best_spec=result.chosen_spec)
    return replace(result, **changes)
