"""The figures. They use no pyplot state, so any thread may draw them."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from PIL import Image

from freqdiff.data.spectrum import Spectrum, to_pixels, to_signal
from freqdiff.diffusion.ddpm import diffuse
from freqdiff.diffusion.schedule import Schedule
from freqdiff.metrics.statistics import TYPICAL_SEED_SPREAD
from freqdiff.noise.forms import parse_operator
from freqdiff.noise.grid import radial_profile
from freqdiff.report import words
from freqdiff.report.findings import WHITE, Axis, Findings
from freqdiff.training.grid import to_picture
from freqdiff.training.run import Run

TRIAL_COLOUR, CANDIDATE_COLOUR, WHITE_COLOUR, DATA_COLOUR = "#3b6fb6", "#d9480f", "#6c757d", "#2b8a3e"
RADIUS_LABEL = "radius (0 is DC, 1 the corner)"
FORWARD_TIMESTEPS = 0, 50, 100, 200, 350, 500, 999


def weights_png(spec: str, height: int, width: int) -> bytes:
    """w in the frequency plane and along the radius, and one draw of its noise."""
    operator = parse_operator(spec)
    w = operator.weights(height, width)
    figure = Figure(figsize=(8, 2.8))
    figure.subplots_adjust(left=0.02, right=0.98, top=0.78, bottom=0.18)
    plane, profile, draw = figure.subplots(1, 3, width_ratios=[1, 1.5, 1])
    _show(
        plane,
        torch.fft.fftshift(w).numpy(),
        "w, DC in the centre",
        cmap="magma",
        norm=LogNorm(0.05, 20, clip=True),
    )
    profile.plot(*radial_profile(w), color=CANDIDATE_COLOUR)
    profile.axhline(1, color=WHITE_COLOUR, linestyle=":")
    profile.set(xlabel=RADIUS_LABEL, ylim=(0, 1.1 * max(1, float(w.max()))))
    profile.set_title("w (dotted: white)", fontsize=10)
    noise = operator.noise_like(w, generator=torch.Generator().manual_seed(0))
    _show(draw, noise.numpy(), "one draw", cmap="gray")
    figure.suptitle(spec)
    return png(figure)


def overview(findings: Findings, spectrum: Spectrum) -> Figure:
    """The score against each parameter, w over the data's spectrum, and samples side by side."""
    panels = len(findings.axes) + 1
    columns = min(max(panels, len(findings.samples), 2), 3)
    plot_rows, sample_rows = math.ceil(panels / columns), math.ceil(len(findings.samples) / 2)
    figure = Figure(figsize=(11, 3.2 * plot_rows + 3 * sample_rows), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[3.2 * plot_rows, 3 * sample_rows]).flat
    plots = [top.add_subplot(plot_rows, min(panels, columns), n + 1) for n in range(panels)]
    for plot, axis in zip(plots, findings.axes, strict=False):
        _score_against(plot, findings, axis)
    if findings.axes:
        plots[0].legend(fontsize=8)
    _weights_over_spectrum(plots[-1], list(findings.samples), spectrum)
    for number, (spec, path) in enumerate(findings.samples.items()):
        with Image.open(path) as grid:
            upper_half = np.asarray(grid.convert("RGB"))[: math.ceil(grid.height / 2)]
        _show(bottom.add_subplot(sample_rows, 2, number + 1), upper_half, spec)
    figure.suptitle(f"{findings.protocol.dataset.name}: {words.budget(findings)}", parse_math=False)
    return figure


def forward_process(specs: Sequence[str], image: np.ndarray) -> Figure:
    """One uint8 (C, H, W) image drowning under each operator, from the same white draw."""
    clean = to_signal(torch.tensor(image)).expand(len(FORWARD_TIMESTEPS), -1, -1, -1)
    alpha_bar = Schedule.linear().alpha_bar[list(FORWARD_TIMESTEPS)].float()
    figure = Figure(figsize=(11, 1.95 * len(specs)), layout="constrained")
    for row, spec in zip(figure.subfigures(len(specs), squeeze=False).flat, specs, strict=True):
        noise = parse_operator(spec).noise_like(clean[:1], generator=torch.Generator().manual_seed(0))
        frames = to_pixels(diffuse(clean, noise, alpha_bar)).numpy()
        for plot, frame, t in zip(row.subplots(1, len(frames)), frames, FORWARD_TIMESTEPS, strict=True):
            _show(plot, np.asarray(to_picture(frame).convert("RGB")), f"t = {t}")
        row.suptitle(spec)
    return figure


def _score_against(plot: Axes, findings: Findings, axis: Axis) -> None:
    runs = [run for run in findings.trials if run.group == axis.family]

    def mark(chosen: list[Run], label: str, **style: Any) -> None:
        if chosen:
            x = [run.operator.parameters[axis.parameter] for run in chosen]
            plot.plot(x, [run.score(findings.metric) or 0.97 for run in chosen], label=label, ls="", **style)

    if band := _white_band(findings):
        plot.axhspan(*band[1:], color=WHITE_COLOUR, alpha=0.15, linewidth=0)
        plot.axhline(band[0], color=WHITE_COLOUR, label="white ± 2 seed deviations")
    complete = [run for run in runs if run.state == "complete"]
    mark(complete, "trial", marker="o", color=TRIAL_COLOUR)
    candidate = [run for run in complete if run.spec == findings.candidate]
    mark(candidate, "candidate", marker="*", markersize=15, color=CANDIDATE_COLOUR)
    diverged = [run for run in runs if run.state == "diverged"]
    mark(diverged, "diverged", marker="x", color="black", transform=plot.get_xaxis_transform())
    plot.set(xlabel=f"{axis.family}: {axis.parameter}", ylabel=f"validation {findings.metric.upper()}")
    plot.locator_params("x", nbins=5)
    if axis.log and runs:
        plot.set_xscale("log")
        plot.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
        plot.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _white_band(findings: Findings) -> tuple[float, float, float] | None:
    """White's own trial, give or take twice the spread between seeds that confirmation measured."""
    white = findings.trials[0].score(findings.metric)
    if white is None:
        return None
    measured = findings.duels[0].difference if findings.duels else None
    if findings.metric == "fid":
        factor = math.exp(2 * (measured.spread if measured else TYPICAL_SEED_SPREAD))
        return white, white / factor, white * factor
    margin = 2 * (measured.spread if measured else TYPICAL_SEED_SPREAD * abs(white))
    return white, white - margin, white + margin


def _weights_over_spectrum(plot: Axes, specs: Sequence[str], spectrum: Spectrum) -> None:
    radii, power = radial_profile(spectrum.power.mean(0))
    plot.fill_between(radii, power.sqrt(), color=DATA_COLOUR, alpha=0.2, linewidth=0, label="the data, √S")
    others = iter([CANDIDATE_COLOUR])
    for spec in specs:
        w = parse_operator(spec).weights(*spectrum.power.shape[1:])
        colour = WHITE_COLOUR if spec == WHITE else next(others, None)
        plot.plot(*radial_profile(w), color=colour, label=spec)
    plot.set(xlabel=RADIUS_LABEL, ylabel="amplitude", yscale="log", xlim=(0, 1))
    plot.legend(fontsize=8)


def _show(plot: Axes, pixels: np.ndarray, title: str, **colours: Any) -> None:
    plot.imshow(pixels, **colours)
    plot.set_title(title, fontsize=10)
    plot.set_axis_off()


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
