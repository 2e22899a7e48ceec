"""The tables, curves and raw figures of `benchmarks.steps`."""

import json
import math
from collections import defaultdict
from itertools import groupby
from operator import itemgetter

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from pyarrow import csv

from freqdiff.metrics.significance import Scores
from freqdiff.report.tables import Sheet, table_of

TITLES = {
    "ddpm": "ddpm, white",
    "edm": "EDM, white",
    "white": "spectral, white",
    "gain": "spectral, tuned gain",
    "searched": "spectral, searched",
}
BASELINES = "ddpm", "edm"
COMPARED_AT = 800


def report(folder):
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("trainings/*.json"))]
    results.sort(key=lambda r: (r["data"], r["final"], r["arm"], r["rate"], r["seed"]))
    kept = "data", "final", "arm", "spec", "rate", "seed"
    rows = [{key: r[key] for key in kept} | rounded(point) for r in results for point in r["curve"]]
    csv.write_csv(table_of(rows), folder / "steps.csv")
    runs = defaultdict(lambda: defaultdict(list))
    for (data, final, arm, _), seeds in groupby(results, itemgetter(*kept[:3], "rate")):
        if final:  # a rate that lost has only one seed
            runs[data][arm] = max(runs[data][arm], list(seeds), key=len)
    for heading, make in (
        ("Steps to the mark", marks),
        ("Test FID", curves),
        ("Against length", lengths),
        ("Parts", parts),
    ):
        sheet = Sheet(heading, [{"data": data} | row for data, arms in runs.items() for row in make(arms)])
        print(f"\n## {heading}\n\n{sheet.markdown()}")
    draw(runs).savefig(folder / "steps.png", dpi=90)


def rounded(point):
    return {name: round(value, 3) for name, value in point.items()}


def curve(seeds):
    """Test FID by step."""
    return {
        points[0]["step"]: Scores.of([point["test"] for point in points])
        for points in zip(*(seed["curve"] for seed in seeds), strict=True)
    }


def mark(seeds, length=math.inf):
    """The test FID of each seed's best checkpoint on validation."""
    within = [[point for point in seed["curve"] if point["step"] <= length] for seed in seeds]
    return Scores.of([min(points, key=lambda point: point["validation"])["test"] for points in within])


def reached(seeds, target):
    """The first checkpoint whose mean is at the mark, with no interpolation."""
    return next((step for step, fid in curve(seeds).items() if fid.mean <= target.mean), None)


def marks(arms):
    for baseline in BASELINES:
        target, length = mark(arms[baseline]), max(curve(arms[baseline]))
        steps = reached(arms["searched"], target)
        yield {"baseline": TITLES[baseline], "mark": target, "reached by": steps and str(steps)} | {
            "share of steps": f"1/{length // steps}" if steps else "not reached"
        }


def curves(arms):
    steps = sorted({step for seeds in arms.values() for step in curve(seeds)})
    for arm, title in TITLES.items():
        first, fids = arms[arm][0], curve(arms[arm])
        cost = 1000 * sum(seed["curve"][-1]["seconds"] for seed in arms[arm]) / len(arms[arm]) / max(fids)
        yield {"arm": title, "operator": first["spec"], "rate": first["rate"], "ms a step": cost} | {
            str(step): fids.get(step) for step in steps
        }


def lengths(arms):
    ours = curve(arms["searched"])
    for baseline in BASELINES:
        row = {"baseline": TITLES[baseline]}
        for length, fid in curve(arms[baseline]).items():
            steps = reached(arms["searched"], mark(arms[baseline], length))
            row[f"steps to match its {length}"] = steps and str(steps)
            if length in ours:
                row[f"FID over its own at {length}"] = ours[length].mean / fid.mean
        yield row


def parts(arms):
    white, gain, shaped = (curve(arms[arm])[COMPARED_AT].mean for arm in ("white", "gain", "searched"))
    share = 100 * (white - gain) / (white - shaped) if shaped < white else None
    yield {"white": white, "tuned gain": gain, "searched": shaped, "share from gain alone, %": share}


def draw(runs):
    figure = Figure(figsize=(4.2 * len(runs), 3.6), layout="constrained")
    plots = figure.subplots(1, len(runs), squeeze=False)[0]
    for plot, (data, arms) in zip(plots, runs.items(), strict=True):
        for arm, title in TITLES.items():
            points = [(step, fid.mean, fid.error) for step, fid in curve(arms[arm]).items()]
            line = plot.errorbar(*zip(*points, strict=True), marker="o", markersize=4, capsize=2, label=title)
            if arm in BASELINES:
                plot.axhline(mark(arms[arm]).mean, color=line[0].get_color(), linestyle=":")
        plot.set(title=data, xlabel="steps (dotted: the marks)", ylabel="test FID", xscale="log")
        plot.set_xticks(sorted({step for seeds in arms.values() for step in curve(seeds)}))
        plot.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    plots[0].legend(fontsize=8)
    return figure
