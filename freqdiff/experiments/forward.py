"""Figure 2: the forward process under white, low-frequency and high-frequency noise. It trains nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from freqdiff.data.bands import to_signal
from freqdiff.experiments.design import Arm, Experiment, Reproduction
from freqdiff.noise.families import TwoBand, White
from freqdiff.noise.grid import radial_profile
from freqdiff.report.plots import FORWARD_TIMESTEPS, RADIUS_LABEL, diffused, show
from freqdiff.report.tables import Sheet
from freqdiff.training.postprocessing import viewable
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run

NOISES = {"white": White(), "low": TwoBand(0.9), "high": TwoBand(0.1)}
IMAGES = 256


@dataclass(frozen=True)
class Figure2(Experiment):
    name, title, papers_dataset = "figure2", "Figure 2: the forward process", "mnist"

    def arms(self, protocol: Protocol | None) -> list[Arm]:
        return []

    def outcome(
        self, protocol: Protocol, runs: Sequence[Run], grids: Mapping[str, Path | None]
    ) -> Reproduction:
        images = to_signal(torch.tensor(protocol.dataset.train[:IMAGES]))
        panels, columns = {}, {}
        for name, operator in NOISES.items():
            frames, spectra = [], []
            for t in FORWARD_TIMESTEPS:
                noisy = diffused(images, operator, t, protocol.settings.seed)
                frames.append(noisy[0].clone())
                spectra.append(torch.fft.fft2(noisy, norm="ortho").abs().square().mean((0, 1)))
                radii, columns[f"{name} t={t}"] = radial_profile(spectra[-1])
            panels[name if operator.is_white else f"{name} frequencies: {operator}"] = (
                torch.stack(frames),
                torch.stack(spectra),
            )
        columns = {"radius": radii} | columns
        rows = [
            {title: float(values[ring]) for title, values in columns.items()} for ring in range(len(radii))
        ]
        note = (
            f"For each noise: one image, and the mean power spectrum of {len(images)}, DC in the centre. "
            "The schedule is DDPM's. The CSV holds the power in each ring; unit white noise has power 1."
        )
        return Reproduction(
            self.title,
            [Sheet("", rows)],
            [note],
            {self.name: forward_figure(panels, protocol.dataset.units is None)},
        )


def forward_figure(panels: Mapping[str, tuple[Tensor, Tensor]], pictures: bool) -> Figure:
    """Draw, for each noise, the (T, C, H, W) frames, their (T, H, W) power spectra and radial profiles."""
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
