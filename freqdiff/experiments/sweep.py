"""Table 1 and Figure 3: Eq. 12's two bands, with γl from 0.1 to 0.9."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.stats import spearmanr

from freqdiff.data.bands import BandSettings
from freqdiff.experiments import figures, paper
from freqdiff.experiments.design import Arm, Experiment, Outcome, Results
from freqdiff.metrics.statistics import ERROR_RATE, holm, on_test_scale, welch_p_value
from freqdiff.noise.families import TwoBand
from freqdiff.report.sheet import Cell, Estimate, Sheet
from freqdiff.training.protocol import Protocol
from freqdiff.training.reading import Finish

BASELINE = 0.5
TEST = (
    f"Each γl is tested against 0.5 by Welch's test, on log FID and on KID. p is adjusted by Holm's method "
    f"for the {len(paper.GAMMAS) - 1} comparisons, and a difference is significant below {ERROR_RATE}."
)


@dataclass(frozen=True)
class Table1(Experiment):
    name, title, papers_dataset = "table1", "Table 1: two bands of noise", "mnist"

    unscaled: bool = False

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        return [Arm(str(self._operator(gamma, protocol))) for gamma in paper.GAMMAS]

    def outcome(self, results: Results) -> Outcome:
        sheets = [
            Sheet(metric.upper(), self._columns(results, metric, metric.upper())) for metric in ("fid", "kid")
        ]
        curves = {"ours": [row["FID"] for row in sheets[0].rows]}
        notes = [self._scaling(), TEST, _findings("FID", sheets[0]), _findings("KID", sheets[1])]
        notes.append(self._trend(results, "fid", "FID"))
        if name := paper.counterpart(results.protocol.dataset.name):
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
        return Outcome(sheets, notes, {self.name: figures.sweep(curves)})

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

    def _trend(self, results: Results, metric: str, title: str) -> str:
        arms = zip(paper.GAMMAS, self.arms(results.protocol), strict=True)
        runs = [(gamma, s) for gamma, arm in arms for s in results.scores(arm, metric) if s is not None]
        if len({gamma for gamma, _ in runs}) < 3:
            return f"Too few runs finished to show a trend in {title}."
        rho = spearmanr(*zip(*runs, strict=True)).statistic
        return f"The rank correlation of {title} with γl is {rho:+.2f}, over {len(runs)} runs."

    def _columns(self, results: Results, metric: str, title: str) -> list[dict[str, Cell]]:
        arms = self.arms(results.protocol)
        scale = metric.rpartition("_")[2]
        on_scale = [
            Estimate.of([None if s is None else on_test_scale(scale, s) for s in results.scores(arm, metric)])
            for arm in arms
        ]
        return [
            {"γl": gamma, title: results.estimate(arm, metric), f"{title} p": p, f"{title} verdict": verdict}
            for gamma, arm, (p, verdict) in zip(paper.GAMMAS, arms, _against_baseline(on_scale), strict=True)
        ]


@dataclass(frozen=True)
class Figure3(Table1):
    name, title, papers_dataset = "figure3", "Figure 3: images with only low frequencies left", "cifar10"

    corrupt: str = "0.3:1"

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        band = BandSettings(corrupt=self.corrupt)
        as_trained = Finish(not (protocol and protocol.dataset.units)), band
        return [Arm(arm.spec, band, {"corrupted_": as_trained}) for arm in super().arms(protocol)]

    def outcome(self, results: Results) -> Outcome:
        sheets, curves = [], {}
        for side, prefix in ("corrupted", "corrupted_"), ("clean", ""):
            for metric in "fid", "kid":
                title = f"{metric.upper()} to {side}"
                sheets.append(Sheet(f"{title} images", self._columns(results, prefix + metric, title)))
            curves[f"against {side} images"] = [row[f"FID to {side}"] for row in sheets[-2].rows]
        notes = [
            f"The training images are {self.arms(None)[0].group}. {self._scaling()}",
            "Samples are scored against the test images both corrupted and clean, since the paper "
            "does not say which it used. Pictures are cut to the pixel range to be scored, on both sides.",
            TEST,
            *(_findings(sheet.heading, sheet) for sheet in sheets[::2]),
            self._trend(results, "corrupted_fid", "FID to corrupted images"),
            self._trend(results, "fid", "FID to clean images"),
            "The paper prints no values. It reports that FID falls, mostly monotonically, as γl rises.",
        ]
        return Outcome(sheets, notes, {self.name: figures.sweep(curves)})


def _against_baseline(estimates: Sequence[Estimate | None]) -> list[tuple[float | None, str]]:
    """Holm's p and a verdict for each γl. Seeds that survived a divergence are no fair sample."""
    by_gamma = dict(zip(paper.GAMMAS, estimates, strict=True))
    base = by_gamma.pop(BASELINE)

    def p_value(other: Estimate | None) -> float:
        if not (base and other) or base.diverged or other.diverged:
            return 1.0
        return welch_p_value([other.mean, base.mean], [other.error, base.error], [other.seeds, base.seeds])

    def verdict(other: Estimate | None, p: float) -> str:
        if not (base and other) or base.diverged or other.diverged:
            return "diverged"
        return "not significant" if p >= ERROR_RATE else "better" if other.mean < base.mean else "worse"

    adjusted = zip(by_gamma.items(), holm([p_value(other) for other in by_gamma.values()]), strict=True)
    found = {gamma: (p, verdict(other, p)) for (gamma, other), p in adjusted}
    return [found.get(gamma, (None, "baseline")) for gamma in paper.GAMMAS]


def _beside(sheet: Sheet, printed: Sequence[Estimate]) -> Sheet:
    title = f"paper's {sheet.heading}"
    rows: list[Mapping[str, Cell]] = [
        {**row, title: value} for row, value in zip(sheet.rows, printed, strict=True)
    ]
    if sheet.heading == "FID":  # its KIDs are rounded too far to test
        rows = [
            {**row, f"{title} p": p} for row, (p, _) in zip(rows, _against_baseline(printed), strict=True)
        ]
    return Sheet(sheet.heading, rows)


def _findings(title: str, sheet: Sheet) -> str:
    def where(verdict: str) -> str:
        return ", ".join(f"{row['γl']}" for row in sheet.rows if verdict in row.values()) or "none"

    better, worse = where("better"), where("worse")
    return f"{title}: significantly better than γl = 0.5: {better}. Significantly worse: {worse}."
