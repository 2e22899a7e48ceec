"""Figure 2: the forward process under white, low-frequency and high-frequency noise. It trains nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from freqdiff.data.bands import to_signal
from freqdiff.experiments.design import Arm, Experiment, Reproduction
from freqdiff.noise.families import TwoBand, White
from freqdiff.noise.grid import radial_profile
from freqdiff.report.figures import column_figure, log_scale, show, styled
from freqdiff.report.plots import FORWARD_TIMESTEPS, RADIUS_LABEL, diffused, filmstrip, label_timesteps
from freqdiff.report.tables import Sheet
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run

NOISES = {"white": White(), "low": TwoBand(0.9), "high": TwoBand(0.1)}
IMAGES = 256
STRIP_INCHES = 2.8  # the width that the labels leave for a row of frames
CAPTION = (
    "Read each noise from left to right: an image, and under it the power spectrum, as the timestep rises. "
    "The plots below give the same power by radius. It moves from the images' spectrum to the noise's own."
)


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
            CAPTION,
        )


@styled()
def forward_figure(panels: Mapping[str, tuple[Tensor, Tensor]], pictures: bool) -> Figure:
    """Draw, for each noise, the (T, C, H, W) frames, their (T, H, W) power spectra and radial profiles."""
    strips = [filmstrip(frames, pictures) for frames, _ in panels.values()]
    rows, columns = next(iter(panels.values()))[1].shape[1:]
    shapes = [strips[0].height / strips[0].width, rows / (columns + 2) / len(FORWARD_TIMESTEPS)]
    heights = [STRIP_INCHES * shape for shape in shapes] * len(panels)
    figure = column_figure(sum(heights) + 0.3 * len(panels) + 2.7)
    cells = figure.add_gridspec(len(heights) + 2, len(panels), height_ratios=[*heights, 0.06, 1.1])
    profiles: list[Axes] = []
    for number, (title, (_, spectra)) in enumerate(panels.items()):
        show(figure.add_subplot(cells[2 * number, :]), np.asarray(strips[number]), title)
        centred = torch.nn.functional.pad(torch.fft.fftshift(spectra, (1, 2)), (1, 1), value=torch.nan)
        planes = figure.add_subplot(cells[2 * number + 1, :])
        show(planes, np.hstack(list(centred.numpy())), "", cmap="magma", norm=LogNorm(1e-3, 30, clip=True))
        profiles.append(figure.add_subplot(cells[-1, number], sharey=profiles[0] if profiles else None))
        _plot_profiles(profiles[-1], spectra)
        profiles[-1].set_title(title.partition(" ")[0])
        profiles[-1].tick_params(labelleft=not number)
    label_timesteps(planes)
    scale = figure.add_subplot(cells[-2, :])
    figure.colorbar(planes.images[0], scale, orientation="horizontal", label="power", format="{x:g}")
    log_scale(profiles[0], profiles[0].yaxis)
    profiles[0].set_ylabel("power")
    profiles[len(profiles) // 2].set_xlabel(RADIUS_LABEL)
    figure.legend(*profiles[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _plot_profiles(plot: Axes, spectra: Tensor) -> None:
    for t, power, grey in zip(FORWARD_TIMESTEPS, spectra, np.linspace(0.8, 0, len(spectra)), strict=True):
        plot.plot(*radial_profile(power), color=str(grey), linewidth=0.8, label=f"t = {t}")
