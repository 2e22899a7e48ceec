"""The figures of reports and inspections. They use no pyplot state, so any thread may draw them."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from PIL import Image
from torch import Tensor

from freqdiff.data.bands import to_signal
from freqdiff.data.spectrum import Excess, Spectrum
from freqdiff.diffusion.process import SnrProfile
from freqdiff.noise.custom import CustomOperator
from freqdiff.noise.grid import radial_profile
from freqdiff.noise.operator import Operator, Size
from freqdiff.noise.schedule import sigma_of_timestep
from freqdiff.report.result import Axis, Result
from freqdiff.training.objective import SCORE
from freqdiff.training.postprocessing import viewable
from freqdiff.training.records import Run

TRIAL_COLOUR, CANDIDATE_COLOUR, WHITE_COLOUR, DATA_COLOUR = "#3b6fb6", "#d9480f", "#6c757d", "#2b8a3e"
RADIUS_LABEL = "radius (0 is DC, 1 the corner)"
SIZE_SHOWN = 32, 32  # Weights are drawn at this size when a user's objective does not declare one.
FORWARD_TIMESTEPS = 0, 50, 100, 200, 350, 500, 999


def weights_png(operator: Operator, size: Size | None) -> bytes:
    """Return a PNG of w in the frequency plane, its radial profile and a noise draw, at the last timestep."""
    w = operator.weights(*size or SIZE_SHOWN)
    figure = Figure(figsize=(8, 2.8))
    figure.subplots_adjust(left=0.02, right=0.98, top=0.78, bottom=0.18)
    plane, profile, draw = figure.subplots(1, 3, width_ratios=[1, 1.5, 1])
    _show_plane(plane, w)
    profile.plot(*radial_profile(w), color=CANDIDATE_COLOUR)
    _plot_low_end(profile, operator, w.shape, CANDIDATE_COLOUR)
    profile.axhline(1, color=WHITE_COLOUR, linestyle=":")
    profile.set(xlabel=RADIUS_LABEL, ylim=(0, 1.1 * max(1, float(w.max()))))
    profile.set_title("w (dotted: white)", fontsize=10)
    noise = operator.noise_like(w, generator=torch.Generator().manual_seed(0), t=999)
    show(draw, noise.numpy(), "one draw", cmap="gray")
    figure.suptitle(operator.text_at(size), parse_math=False)
    return png(figure)


def overview(result: Result, spectrum: Spectrum | None) -> Figure:
    """Plot the score against each parameter, w over the data's spectrum, and samples side by side.

    If several families were searched, only the parameters of the candidate's family are shown.
    """
    families = list(dict.fromkeys(axis.family for axis in result.axes))
    winner = next((run.group for run in result.trials if run.spec == result.candidate_spec), None)
    draws = [partial(_score_by_family, result=result, families=families)] if len(families) > 1 else []
    draws += [partial(_score_against, result=result, axis=a) for a in result.axes if a.family == winner]
    size = result.protocol.size or SIZE_SHOWN
    draws.append(partial(weights_over_spectrum, operators=result.compared, size=size, spectrum=spectrum))
    # A user's own weights need not be radial, so the mean over a ring may hide what was searched.
    draws += [
        partial(_show_plane, w=op.weights(*size))
        for op in result.compared.values()
        if op.family == CustomOperator.family
    ]
    panels = len(draws)
    columns = 2 if panels == 4 else min(max(panels, len(result.samples), 2), 3)
    plot_rows, sample_rows = math.ceil(panels / columns), math.ceil(len(result.samples) / 2)
    figure = Figure(figsize=(11, 3.2 * plot_rows + 3 * sample_rows), layout="constrained")
    top, bottom = figure.subfigures(
        2, squeeze=False, height_ratios=[3.2 * plot_rows, 3 * sample_rows or 0.01]
    ).flat
    plots = [top.add_subplot(plot_rows, min(panels, columns), n + 1) for n in range(panels)]
    for plot, draw in zip(plots, draws, strict=True):
        draw(plot)
    if result.axes:
        plots[0].legend(fontsize=8)
    for number, (spec, path) in enumerate(result.samples.items()):
        with Image.open(path) as grid:
            upper_half = np.asarray(grid.convert("RGB"))[: math.ceil(grid.height / 2)]
        show(bottom.add_subplot(sample_rows, 2, number + 1), upper_half, spec)
    figure.suptitle(f"{result.protocol.subject}, {result.protocol.budget}", parse_math=False)
    return figure


def forward_process(operators: Mapping[str, Operator], image: np.ndarray) -> Figure:
    """Show one (C, H, W) data set image being noised by each operator, from the same white-noise draw."""
    clean = to_signal(torch.tensor(image))[None]
    figure = Figure(figsize=(11, 1.95 * len(operators)), layout="constrained")
    rows = figure.subfigures(len(operators), squeeze=False).flat
    for row, (spec, operator) in zip(rows, operators.items(), strict=True):
        frames = viewable(
            torch.cat([diffused(clean, operator, t) for t in FORWARD_TIMESTEPS]), image.dtype == np.uint8
        )
        for plot, frame, t in zip(row.subplots(1, len(frames)), frames, FORWARD_TIMESTEPS, strict=True):
            show(plot, np.asarray(frame.convert("RGB")), f"t = {t}")
        row.suptitle(spec, parse_math=False)
    return figure


def inspection_figure(
    spectrum: Spectrum, bands: Sequence[Excess], operator: Operator, snr_profile: SnrProfile
) -> Figure:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    plane, rings, times = figure.subplots(1, 3, width_ratios=[1, 1.5, 1.5])
    power = spectrum.power.mean(0)
    show(plane, torch.fft.fftshift(power).numpy(), "S, DC in the centre", cmap="magma", norm=LogNorm())
    weights_over_spectrum(rings, {str(operator): operator}, (power.shape[0], power.shape[1]), spectrum)
    for excess in bands:
        rings.axvspan(*excess.band, color=TRIAL_COLOUR, alpha=0.2, linewidth=0)
    rings.set_title("shaded in blue: excess power" if bands else "no band of excess power", fontsize=10)
    times.plot(radial_profile(power)[0], np.array(snr_profile.drowns_at, float), ".-", color=CANDIDATE_COLOUR)
    times.set(xlabel=RADIUS_LABEL, ylabel="timestep at which it drowns", xlim=(0, 1), ylim=(0, None))
    return figure


def diffused(clean: Tensor, operator: Operator, t: int, seed: int = 0) -> Tensor:
    """Return x_t of Eq. 4 under DDPM's schedule."""
    sigma = float(sigma_of_timestep(t))
    noise = operator.noise_like(clean, generator=torch.Generator().manual_seed(seed), t=t)
    return (clean + sigma * noise) / (1 + sigma**2) ** 0.5


def _show_plane(plot: Axes, w: Tensor) -> None:
    show(
        plot,
        torch.fft.fftshift(w).clamp(0.05, 20).numpy(),
        "w, DC in the centre",
        cmap="magma",
        norm=LogNorm(0.05, 20),
    )


def _score_by_family(plot: Axes, result: Result, families: Sequence[str]) -> None:
    runs = [run for run in result.trials if run.group in families]
    _mark_trials(plot, result, runs, lambda run: families.index(run.group))
    plot.set_xticks(range(len(families)), families, rotation=30, ha="right", fontsize=8)


def _score_against(plot: Axes, result: Result, axis: Axis) -> None:
    runs = [run for run in result.trials if run.group == axis.family]
    _mark_trials(plot, result, runs, lambda run: run.operator.values[axis.parameter])
    plot.set_xlabel(f"{axis.family}: {axis.parameter}", parse_math=False)
    plot.locator_params("x", nbins=5)
    if axis.log and runs:
        plot.set_xscale("log")
        plot.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
        plot.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _mark_trials(plot: Axes, result: Result, runs: Sequence[Run], x_of: Callable[[Run], float]) -> None:
    def mark(chosen: list[Run], label: str, **style: Any) -> None:
        if chosen:
            y = [0.97 if (score := run.final(result.metric)) is None else score for run in chosen]
            plot.plot(list(map(x_of, chosen)), y, label=label, ls="", **style)

    if band := _baseline_band(result):
        plot.axhspan(*band[1:], color=WHITE_COLOUR, alpha=0.15, linewidth=0)
        label = result.baseline_spec + (" ± 2 seed deviations" if result.duels else "")
        plot.axhline(band[0], color=WHITE_COLOUR, label=label)
    complete = [run for run in runs if run.state == "complete"]
    mark(complete, "trial", marker="o", color=TRIAL_COLOUR)
    candidate = [run for run in complete if run.spec == result.candidate_spec]
    mark(candidate, "candidate", marker="*", markersize=15, color=CANDIDATE_COLOUR)
    diverged = [run for run in runs if run.state == "diverged"]
    mark(diverged, "diverged", marker="x", color="black", transform=plot.get_xaxis_transform())
    plot.set_ylabel("score" if result.metric == SCORE else f"validation {result.metric.upper()}")


def _baseline_band(result: Result) -> tuple[float, float, float] | None:
    """Return the baseline's trial score and a band around it, or None if that trial has no score.

    The band is ± 2 standard deviations of the per-seed difference that confirmation measured.
    """
    score = result.baseline_trial.score
    if score is None:
        return None
    measured = result.duels[0].difference if result.duels else None
    reach = 2 * measured.spread if measured else 0.0
    if result.metric == "fid":
        return score, score * math.exp(-reach), score * math.exp(reach)
    return score, score - reach, score + reach


def weights_over_spectrum(
    plot: Axes, operators: Mapping[str, Operator], size: Size, spectrum: Spectrum | None
) -> None:
    if spectrum:
        radii, power = radial_profile(spectrum.power.mean(0))
        plot.fill_between(
            radii, power.sqrt(), color=DATA_COLOUR, alpha=0.2, linewidth=0, label="the data, √S"
        )
    others = iter([CANDIDATE_COLOUR])
    for spec, operator in operators.items():
        colour = WHITE_COLOUR if operator.is_white else next(others, None)
        (line,) = plot.plot(*radial_profile(operator.weights(*size)), color=colour, label=spec)
        _plot_low_end(plot, operator, size, line.get_color())
    plot.set(xlabel=RADIUS_LABEL, ylabel="amplitude", yscale="log", xlim=(0, 1))
    plot.legend(fontsize=8)


def _plot_low_end(plot: Axes, operator: Operator, size: Sequence[int], colour: Any) -> None:
    if (amplitudes := operator.amplitudes(*size)).high is not None:
        plot.plot(*radial_profile(amplitudes.low), color=colour, linestyle="--", label="the same at t = 0")


def show(plot: Axes, pixels: np.ndarray, title: str, **colours: Any) -> None:
    plot.imshow(pixels, **colours)
    plot.set_title(title, fontsize=10)
    plot.set_axis_off()


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write the figure as PNG and PDF, and return the PNG."""
    stem.with_suffix(".png").write_bytes(picture := png(figure))
    # Reuse the layout from the PNG, since computing it is half the work of saving.
    figure.set_layout_engine("none")
    figure.savefig(stem.with_suffix(".pdf"))
    return picture
