"""The experiments' figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from freqdiff.data.bands import BandSettings
from freqdiff.data.dataset import Dataset
from freqdiff.data.treatment import Treatment
from freqdiff.experiments.paper import GAMMAS
from freqdiff.noise.grid import radial_profile
from freqdiff.report.plots import FORWARD_TIMESTEPS, RADIUS_LABEL, TRIAL_COLOUR, WHITE_COLOUR, show
from freqdiff.report.sheet import Cell, Estimate
from freqdiff.training.grid import GRID_IMAGES, grid, viewable


def sweep(curves: Mapping[str, Sequence[Cell]]) -> Figure:
    """FID against γl, a panel for each curve since their scales differ."""
    figure = Figure(figsize=(5 * len(curves), 3.4), layout="constrained")
    for plot, (title, cells) in zip(
        figure.subplots(1, len(curves), squeeze=False).flat, curves.items(), strict=True
    ):
        points = [(x, c.mean, c.error) for x, c in zip(GAMMAS, cells, strict=True) if isinstance(c, Estimate)]
        if points:
            plot.errorbar(*zip(*points, strict=True), marker="o", capsize=3, color=TRIAL_COLOUR)
        plot.axvline(0.5, color=WHITE_COLOUR, linestyle=":")
        plot.set(
            xlabel="γl (dotted: the baseline)", ylabel="FID ± standard error", xticks=GAMMAS, title=title
        )
    return figure


def selective(dataset: Dataset, band: BandSettings, white: Path | None, omitting: Path | None) -> Figure:
    images = dataset.train[:GRID_IMAGES]
    real = {"original": BandSettings(), band.describe(): band}
    grids = {
        title: grid(
            torch.cat(list(Treatment.of(bands, images.shape[2:]).chunks(images))), dataset.units is None
        )
        for title, bands in real.items()
    }
    for title, path in ("samples: white noise", white), ("samples: band omitted and refilled", omitting):
        if path:
            with Image.open(path) as saved:
                grids[title] = saved.copy()
    figure = Figure(figsize=(3.2 * len(grids), 3.5), layout="constrained")
    for plot, (title, picture) in zip(figure.subplots(1, len(grids)), grids.items(), strict=True):
        show(plot, np.asarray(picture.convert("RGB")), title)
    return figure


def forward(panels: Mapping[str, tuple[Tensor, Tensor]], pictures: bool) -> Figure:
    """For each noise, (T, C, H, W) frames over their (T, H, W) power spectra, and those along the radius."""
    count = len(FORWARD_TIMESTEPS)
    figure = Figure(figsize=(13, 3.1 * len(panels)), layout="constrained")
    for row, (title, (frames, spectra)) in zip(
        figure.subfigures(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        cells = row.add_gridspec(2, count + 1, width_ratios=[1] * count + [2.6])
        profile = row.add_subplot(cells[:, -1])
        for column, (t, frame, power) in enumerate(
            zip(FORWARD_TIMESTEPS, viewable(frames, pictures), spectra, strict=True)
        ):
            show(row.add_subplot(cells[0, column]), np.asarray(frame.convert("RGB")), f"t = {t}")
            scale = LogNorm(1e-3, 30, clip=True)
            show(
                row.add_subplot(cells[1, column]),
                torch.fft.fftshift(power).numpy(),
                "",
                cmap="magma",
                norm=scale,
            )
            profile.plot(
                *radial_profile(power), color=str(0.8 * (1 - column / (count - 1))), label=f"t = {t}"
            )
        row.colorbar(ScalarMappable(scale, "magma"), ax=row.axes[-1], label="power")
        profile.set(xlabel=RADIUS_LABEL, ylabel="power", yscale="log")
        profile.legend(fontsize=6, ncols=2)
        row.suptitle(title)
    return figure
