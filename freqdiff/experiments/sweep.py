"""Table 1 and Figure 3: sweeps of Eq. 12's two-band noise over γl from 0.1 to 0.9, and their tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr, ttest_ind_from_stats

from freqdiff.data.bands import BandSettings
from freqdiff.experiments import paper
from freqdiff.experiments.design import Arm, Experiment, Reproduction
from freqdiff.experiments.paper import GAMMAS
from freqdiff.metrics.significance import ERROR_RATE, Scores
from freqdiff.noise.families import TwoBand
from freqdiff.report.figures import BASELINE_COLOUR, TRIAL_COLOUR, column_figure, styled
from freqdiff.report.tables import Cell, Sheet
from freqdiff.training.postprocessing import Postprocess
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run

BASELINE = 0.5
TEST = (
    f"Each γl is tested against 0.5 by Welch's test, on log FID and on KID. p is adjusted by Holm's method "
    f"for the {len(paper.GAMMAS) - 1} comparisons, and a difference is significant below {ERROR_RATE}."
)
CAPTION = (
    "Each point is the mean FID over the seeds, with one standard error to either side. Lower is better. "
    "A higher γl puts more of the noise at low frequencies, and the dotted line is the baseline. "
    "A cross marks a γl at which a seed diverged. Each panel has its own scale."
)


@dataclass(frozen=True)
class Table1(Experiment):
    name, title, papers_dataset = "table1", "Table 1: two bands of noise", "mnist"

    unscaled: bool = False

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        return [Arm(str(self._operator(gamma, protocol))) for gamma in paper.GAMMAS]

    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        sheets = [
            Sheet(metric.upper(), self._columns(protocol, runs, metric, metric.upper()))
            for metric in ("fid", "kid")
        ]
        curves = {"ours": [row["FID"] for row in sheets[0].rows]}
        notes = [self._scaling(), TEST, _significant("FID", sheets[0]), _significant("KID", sheets[1])]
        notes.append(self._trend(protocol, runs, "fid", "FID"))
        if name := paper.counterpart(protocol.dataset.name):
            printed = paper.table_1(name)
            sheets = [_beside(sheet, [row[i] for row in printed.values()]) for i, sheet in enumerate(sheets)]
            curves[f"the paper, on {name}"] = [row[0] for row in printed.values()]
            notes.append(
                f"The paper's values are for {name}, under a budget that it does not state: "
                "compare trends, not values. Its p is the same test on its printed means and errors, "
                "without the log."
            )
        else:
            notes.append("The paper has no values for these images.")
        return Reproduction(self.title, sheets, notes, {self.name: sweep_figure(curves)}, CAPTION)

    def _operator(self, gamma: float, protocol: Protocol | None) -> TwoBand:
        operator = TwoBand(gamma)
        if not (self.unscaled and protocol):
            return operator
        return replace(operator, gain=round(float(operator.shape(*protocol.size).square().mean().sqrt()), 6))

    def _scaling(self) -> str:
        if self.unscaled:
            return (
                "The noise is unscaled, as Eq. 12 is written: γl also moves its variance, 0.25 at γl = 0.5."
            )
        return "The noise has variance 1 at every γl, and γl = 0.5 is white."

    def _trend(self, protocol: Protocol, runs: Sequence[Run], metric: str, title: str) -> str:
        arms = zip(paper.GAMMAS, self.arms(protocol), strict=True)
        points = [
            (gamma, s)
            for gamma, arm in arms
            for run in arm.among(runs)
            if (s := run.final(metric)) is not None
        ]
        if len({gamma for gamma, _ in points}) < 3:
            return f"Too few runs finished to show a trend in {title}."
        rho = spearmanr(*zip(*points, strict=True)).statistic
        return f"The rank correlation of {title} with γl is {rho:+.2f}, over {len(points)} runs."

    def _columns(
        self, protocol: Protocol, runs: Sequence[Run], metric: str, title: str
    ) -> list[dict[str, Cell]]:
        arms = self.arms(protocol)
        on_scale = [arm.scores(runs, metric, scale=metric.rpartition("_")[2]) for arm in arms]
        return [
            {"γl": gamma, title: arm.scores(runs, metric), f"{title} p": p, f"{title} verdict": verdict}
            for gamma, arm, (p, verdict) in zip(paper.GAMMAS, arms, _against_baseline(on_scale), strict=True)
        ]


@dataclass(frozen=True)
class Figure3(Table1):
    name, title, papers_dataset = "figure3", "Figure 3: images with only low frequencies left", "cifar10"

    corrupt: str = "0.3:1"

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        band = BandSettings(corrupt=self.corrupt)
        as_trained = Postprocess(not (protocol and protocol.dataset.units)), band
        return [Arm(arm.spec, band, {"corrupted_": as_trained}) for arm in super().arms(protocol)]

    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        sheets, curves = [], {}
        for side, prefix in ("corrupted", "corrupted_"), ("clean", ""):
            for metric in "fid", "kid":
                title = f"{metric.upper()} to {side}"
                sheets.append(Sheet(f"{title} images", self._columns(protocol, runs, prefix + metric, title)))
            curves[f"against {side} images"] = [row[f"FID to {side}"] for row in sheets[-2].rows]
        notes = [
            f"The training images are {self.arms(None)[0].group}. {self._scaling()}",
            "Samples are scored against the test images both corrupted and clean, since the paper "
            "does not say which it used. Pictures are cut to the pixel range to be scored, on both sides.",
            TEST,
            *(_significant(sheet.heading, sheet) for sheet in sheets[::2]),
            self._trend(protocol, runs, "corrupted_fid", "FID to corrupted images"),
            self._trend(protocol, runs, "fid", "FID to clean images"),
            "The paper prints no values. It reports that FID falls, mostly monotonically, as γl rises.",
        ]
        return Reproduction(self.title, sheets, notes, {self.name: sweep_figure(curves)}, CAPTION)


def _against_baseline(estimates: Sequence[Scores | None]) -> list[tuple[float | None, str]]:
    """Return the Holm-adjusted p and a verdict for each γl against the baseline.

    If any seed on either side diverged, no test is made, because the surviving seeds are a biased sample.
    """
    by_gamma = dict(zip(paper.GAMMAS, estimates, strict=True))
    base = by_gamma.pop(BASELINE)

    def p_value(other: Scores | None) -> float:
        if not (base and other) or base.diverged or other.diverged:
            return 1.0
        return welch_p_value(other, base)

    def verdict(other: Scores | None, p: float) -> str:
        if not (base and other) or base.diverged or other.diverged:
            return "diverged"
        return "not significant" if p >= ERROR_RATE else "better" if other.mean < base.mean else "worse"

    adjusted = zip(by_gamma.items(), holm([p_value(other) for other in by_gamma.values()]), strict=True)
    found = {gamma: (p, verdict(other, p)) for (gamma, other), p in adjusted}
    return [found.get(gamma, (None, "baseline")) for gamma in paper.GAMMAS]


def _beside(sheet: Sheet, printed: Sequence[Scores]) -> Sheet:
    title = f"paper's {sheet.heading}"
    rows: list[Mapping[str, Cell]] = [
        {**row, title: value} for row, value in zip(sheet.rows, printed, strict=True)
    ]
    if sheet.heading == "FID":  # The paper's KIDs are rounded too coarsely to test.
        rows = [
            {**row, f"{title} p": p} for row, (p, _) in zip(rows, _against_baseline(printed), strict=True)
        ]
    return Sheet(sheet.heading, rows)


def _significant(title: str, sheet: Sheet) -> str:
    def where(verdict: str) -> str:
        return ", ".join(f"{row['γl']}" for row in sheet.rows if verdict in row.values()) or "none"

    better, worse = where("better"), where("worse")
    return f"{title}: significantly better than γl = 0.5: {better}. Significantly worse: {worse}."


def welch_p_value(*sides: Scores) -> float:
    """Return Welch's two-sided p from two means and standard errors, which is all that the paper reports."""
    moments = [value for side in sides for value in (side.mean, side.error * side.seeds**0.5, side.seeds)]
    return float(np.nan_to_num(ttest_ind_from_stats(*moments, equal_var=False).pvalue, nan=1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values, which bound the chance of any false finding among all the tests."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


@styled()
def sweep_figure(curves: Mapping[str, Sequence[Cell]]) -> Figure:
    """Plot FID against γl, with one panel for each curve because their scales differ."""
    figure = column_figure(0.3 + 1.4 * len(curves))
    plots = figure.subplots(len(curves), squeeze=False, sharex=True).flat
    for plot, (title, cells) in zip(plots, curves.items(), strict=True):
        scores = {x: cell for x, cell in zip(GAMMAS, cells, strict=True) if isinstance(cell, Scores)}
        if points := [(x, found.mean, found.error) for x, found in scores.items()]:
            plot.errorbar(*zip(*points, strict=True), marker="o", capsize=2, color=TRIAL_COLOUR)
        if diverged := [x for x in GAMMAS if x not in scores or scores[x].diverged]:
            plot.margins(y=0.2)
            plot.plot(diverged, [0.96] * len(diverged), "kx", transform=plot.get_xaxis_transform())
        plot.axvline(BASELINE, color=BASELINE_COLOUR, linestyle=":")
        plot.set(ylabel="FID ± standard error", xticks=GAMMAS, xlim=(0.05, 0.95), title=title)
    figure.axes[-1].set_xlabel("γl (dotted: the baseline)")
    return figure
