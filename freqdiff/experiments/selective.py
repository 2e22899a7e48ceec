"""Table 2 and Figure 4: learning clean images from ones that are corrupted in a band."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure
from PIL import Image

from freqdiff.data.bands import Band, BandSettings, BandTransform
from freqdiff.data.dataset import Dataset
from freqdiff.experiments import paper
from freqdiff.experiments.design import Arm, Experiment, Reproduction
from freqdiff.metrics.significance import Scores
from freqdiff.report.plots import image_panels
from freqdiff.report.tables import Cell, Sheet
from freqdiff.training.postprocessing import GRID_IMAGES, Postprocess, grid
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import WHITE, Run

CLEAN = Arm(WHITE)
FIGURE_4_BAND = Band(0.5, 0.6)
# Each method maps to whether its model omits the band, and to the prefix of its score names.
METHODS = {
    "white": (False, ""),
    "omit": (True, "unrefilled_"),
    "omit + refill": (True, ""),
    "control": (False, "control_"),
}
LEGEND = (
    "white: trained on the corrupted images. omit: trained and sampled without the band, each step kept to "
    "what an image in the pixel range could give. omit + refill: the same samples with the band refilled, "
    "which is what --omit gives. control: the white model's samples, filtered and refilled afterwards."
)
CAPTION = (
    "Above are training images, before and after their corruption. Below are the first samples of models "
    "that saw only the corrupted ones. Omitting the band has worked if its samples look like the originals."
)


@dataclass(frozen=True)
class Table2(Experiment):
    name, title, papers_dataset = "table2", "Table 2: selective learning", "mnist"

    corruptions: Sequence[str] = tuple(map(str, paper.BANDS))

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        return [CLEAN, *(arm for pair in self._pairs(protocol).values() for arm in pair)]

    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        pairs, clean = self._pairs(protocol), CLEAN.scores(runs, "fid")
        fid, kid = (self._scores(protocol, runs, metric) for metric in ("FID", "KID"))
        gains = [_gains(row, clean) for row in fid]
        sheets = [Sheet("FID", fid), Sheet("Against white noise", gains), Sheet("KID", kid)]
        printed = [paper.table_2().get(band) if strength == 1 else None for band, strength in pairs]
        if any(printed):
            rows = [_printed(row["band"], values) for row, values in zip(fid, printed, strict=True)]
            sheets.append(Sheet("The paper's values, on MNIST", rows))
        notes = [
            LEGEND,
            f"A model of the clean images scores FID {clean or 'nothing: it diverged'} at this budget. "
            "The excess is white's FID above that, where it passes two standard errors.",
            *_summary(fid, gains),
        ]
        shown = pairs.get((FIGURE_4_BAND, 1.0)) or next(iter(pairs.values()))
        # Show the samples of the first seed that completed, so that the figure is not cherry-picked.
        samples = (
            next((grids[run.name] for run in arm.among(runs) if run.state == "complete"), None)
            for arm in shown
        )
        figure = selective_figure(protocol.dataset, shown[0].band, *samples)
        return Reproduction(self.title, sheets, notes, {"figure4": figure}, CAPTION)

    def _pairs(self, protocol: Protocol | None) -> dict[tuple[Band, float], tuple[Arm, Arm]]:
        pictures, clean, pairs = not (protocol and protocol.dataset.units), BandSettings(), {}
        for corrupt in self.corruptions:
            corrupted = BandSettings(corrupt=corrupt)
            assert corrupted.corruption
            band = corrupted.corruption[0]
            pairs[corrupted.corruption] = (
                Arm(WHITE, corrupted, {"control_": (Postprocess(pictures, [band], refill=True), clean)}),
                Arm(
                    WHITE,
                    BandSettings(corrupt=corrupt, omit=str(band)),
                    {"unrefilled_": (Postprocess(pictures), clean)},
                ),
            )
        return dict(sorted(pairs.items()))

    def _scores(self, protocol: Protocol, runs: Sequence[Run], metric: str) -> list[dict[str, Cell]]:
        return [
            {
                "band": f"[{band.low:g}, {band.high:g})"
                + (f" at strength {strength:g}" if strength != 1 else "")
            }
            | {
                f"{method} {metric}": pair[omits].scores(runs, prefix + metric.lower())
                for method, (omits, prefix) in METHODS.items()
            }
            for (band, strength), pair in self._pairs(protocol).items()
        ]


def _mean(row: dict[str, Cell], method: str) -> float | None:
    return estimate.mean if isinstance(estimate := row[f"{method} FID"], Scores) else None


def _excess(white: Cell, clean: Scores | None) -> float | None:
    """Return white noise's FID above the clean model's, or None if that is within two standard errors.

    A percentage of an excess that is lost in seed noise would mean nothing.
    """
    if not (isinstance(white, Scores) and clean):
        return None
    return excess if (excess := white.mean - clean.mean) > 2 * math.hypot(white.error, clean.error) else None


def _gains(row: dict[str, Cell], clean: Scores | None) -> dict[str, Cell]:
    gains, white = {"band": row["band"]}, _mean(row, "white")
    excess = _excess(row["white FID"], clean)
    for method in list(METHODS)[1:]:
        change = removed = None
        if white and (mean := _mean(row, method)) is not None:
            change = 100 * (mean / white - 1)
            removed = 100 * (white - mean) / excess if excess else None
        gains |= {f"{method} change %": change, f"{method} excess removed %": removed}
    return gains


def _printed(band: Cell, values: Sequence[Scores] | None) -> dict[str, Cell]:
    titles = [f"paper's {method} {metric}" for method in ("white", "omit") for metric in ("FID", "KID")]
    change = 100 * (values[2].mean / values[0].mean - 1) if values else None
    cells: Sequence[Cell] = values or [None for _ in titles]
    return {"band": band, **dict(zip(titles, cells, strict=True)), "paper's change %": change}


def _summary(fid: Sequence[dict[str, Cell]], gains: Sequence[dict[str, Cell]]) -> list[str]:
    def numbers(title: str) -> list[float]:
        return [value for row in gains if isinstance(value := row[title], float)]

    lines = []
    for method in list(METHODS)[1:]:
        lower, removed = (
            sum(change < 0 for change in numbers(f"{method} change %")),
            numbers(f"{method} excess removed %"),
        )
        share = f", and removes {fmean(removed):.0f} % of the excess on average" if removed else ""
        lines.append(f"{method} lowers the mean FID in {lower} of {len(gains)} bands{share}.")
    means = [(_mean(row, "control"), _mean(row, "omit + refill")) for row in fid]
    wins = sum(control < ours for control, ours in means if control is not None and ours is not None)
    return [*lines, f"The control's mean FID is below that of omit + refill in {wins} of {len(fid)} bands."]


def selective_figure(
    dataset: Dataset, band: BandSettings, white: Path | None, omitting: Path | None
) -> Figure:
    images = dataset.train[:GRID_IMAGES]
    real = {"original": BandSettings(), band.describe(): band}
    grids = {
        title: grid(
            torch.cat(list(BandTransform.of(bands, images.shape[2:]).chunks(images))), dataset.units is None
        )
        for title, bands in real.items()
    }
    for title, path in ("samples: white noise", white), ("samples: band omitted and refilled", omitting):
        if path:
            with Image.open(path) as saved:
                grids[title] = saved.copy()
    return image_panels(grids, across=2)
