"""Plots of operators and images: weights, the forward process, and samples beside real images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from freqdiff.data.bands import to_signal
from freqdiff.data.spectrum import Excess, Spectrum
from freqdiff.diffusion.process import SnrProfile
from freqdiff.noise.custom import CustomOperator
from freqdiff.noise.grid import radial_profile
from freqdiff.noise.operator import Operator, Size
from freqdiff.noise.schedule import sigma_of_timestep
from freqdiff.report.figures import (
    BASELINE_COLOUR,
    CANDIDATE_COLOUR,
    COLUMN_CHARACTERS,
    COLUMN_INCHES,
    DATA_COLOUR,
    LINE_INCHES,
    TRIAL_COLOUR,
    column_figure,
    legend_above,
    log_scale,
    png,
    show,
    styled,
    wrapped,
)
from freqdiff.training.postprocessing import GRID_IMAGES, grid, viewable

RADIUS_LABEL = "radius (0 is DC, 1 the corner)"
SIZE_SHOWN = 32, 32  # Weights are drawn at this size when a user's objective does not declare one.
FORWARD_TIMESTEPS = 0, 50, 100, 200, 350, 500, 999
CHALLENGER_COLOURS = CANDIDATE_COLOUR, TRIAL_COLOUR, "#862e9c", "#e6a700", "#0b9aa8", "#c2255c"
ROWS_SHOWN, COLUMNS_SHOWN = 6, 4  # of each grid of samples


@styled()
def weights_png(operator: Operator, size: Size | None) -> bytes:
    """Return a PNG of w in the frequency plane, its radial profile and a noise draw, at the last timestep."""
    w = operator.weights(*size or SIZE_SHOWN)
    figure = Figure(figsize=(5.7, 2))
    figure.subplots_adjust(left=0.02, right=0.98, top=0.78, bottom=0.2)
    plane, profile, draw = figure.subplots(1, 3, width_ratios=[1, 1.5, 1])
    _show_plane(plane, w, "w, DC in the centre")
    profile.plot(*radial_profile(w), color=CANDIDATE_COLOUR)
    _plot_low_end(profile, operator, w.shape, CANDIDATE_COLOUR)
    profile.axhline(1, color=BASELINE_COLOUR, linestyle=":")
    profile.set(xlabel=RADIUS_LABEL, ylim=(0, 1.1 * max(1, float(w.max()))), title="w (dotted: white)")
    noise = operator.noise_like(w, generator=torch.Generator().manual_seed(0), t=999)
    show(draw, noise.numpy(), "one draw", cmap="gray")
    figure.suptitle(operator.text_at(size))
    return png(figure)


@styled()
def noise_figure(operators: Mapping[str, Operator], size: Size, spectrum: Spectrum | None) -> Figure:
    """Plot each operator's w over the data's spectrum. The last operator is the baseline."""
    # A user's own weights need not be radial, so the mean over a ring may hide what was searched.
    own = {name: op for name, op in operators.items() if op.family == CustomOperator.family}
    across = 2 if max(map(len, operators)) < COLUMN_CHARACTERS // 3 else 1
    heights = [1.8 + 1.3 * LINE_INCHES * (len(operators) + 1) / across, *([1.3] if own else [])]
    figure = column_figure(sum(heights))
    cells = figure.add_gridspec(len(heights), max(1, len(own)), height_ratios=heights)
    weights_over_spectrum(figure.add_subplot(cells[0, :]), operators, size, spectrum)
    for column, (name, operator) in enumerate(own.items()):
        title = wrapped(f"{name}, DC in the centre", COLUMN_CHARACTERS // len(own))
        _show_plane(figure.add_subplot(cells[1, column]), operator.weights(*size), title)
    legend_above(figure, columns=across)
    return figure


def weights_over_spectrum(
    plot: Axes, operators: Mapping[str, Operator], size: Size, spectrum: Spectrum | None
) -> None:
    """Plot each operator's mean w in each ring. If there are several, the last is the baseline."""
    for number, (name, operator) in enumerate(operators.items()):
        is_baseline = 0 < number == len(operators) - 1
        colour = BASELINE_COLOUR if is_baseline else CHALLENGER_COLOURS[number % len(CHALLENGER_COLOURS)]
        # A legend leaves out any label that begins with an underscore, as a user's file name may.
        label = wrapped(name, COLUMN_CHARACTERS - 6)
        label = f" {label}" if label.startswith("_") else label
        profile = radial_profile(operator.weights(*size))
        plot.plot(*profile, color=colour, label=label, zorder=2 if is_baseline else 3)
        _plot_low_end(plot, operator, size, colour)
    if spectrum:
        radii, power = radial_profile(spectrum.power.mean(0))
        plot.fill_between(radii, power.sqrt(), color=DATA_COLOUR, alpha=0.2, linewidth=0, label="data, √S")
    plot.set(xlabel=RADIUS_LABEL, ylabel="amplitude", xlim=(0, 1))
    log_scale(plot, plot.yaxis)


@styled()
def samples_figure(real: np.ndarray, pictures: bool, samples: Mapping[str, Path]) -> Figure:
    """Show the top left of a grid of (N, C, H, W) `real` images, and the same part of each sample grid."""
    images = torch.tensor(real[:GRID_IMAGES])
    grids = {"real images": grid(images, pictures)}
    for name, path in samples.items():
        with Image.open(path) as saved:
            grids[name] = saved.copy()
    # A grid of one image lacks its two pixels of padding, and is trimmed by two more.
    tile_width, tile_height = (side + 4 for side in grid(images[:1], pictures).size)
    columns = max(1, round(COLUMNS_SHOWN * tile_height / tile_width))
    width = min(columns * tile_width, *(sheet.width for sheet in grids.values()))
    height = min(ROWS_SHOWN * tile_height, *(sheet.height for sheet in grids.values()))
    across = 1 if width > 2 * height else 2 if len(grids) in (2, 4) else 3
    return image_panels({name: sheet.crop((0, 0, width, height)) for name, sheet in grids.items()}, across)


@styled()
def image_panels(pictures: Mapping[str, Image.Image], across: int) -> Figure:
    """Show pictures of one shape under their titles, in rows of `across`."""
    titles = [wrapped(title, COLUMN_CHARACTERS // across) for title in pictures]
    first, rows = next(iter(pictures.values())), math.ceil(len(pictures) / across)
    heading = LINE_INCHES * (max(title.count("\n") for title in titles) + 1.4)
    figure = column_figure(rows * (heading + COLUMN_INCHES / across * first.height / first.width))
    for number, (title, picture) in enumerate(zip(titles, pictures.values(), strict=True)):
        show(figure.add_subplot(rows, across, number + 1), np.asarray(picture.convert("RGB")), title)
    return figure


@styled()
def forward_process(operators: Mapping[str, Operator], image: np.ndarray) -> Figure:
    """Show one (C, H, W) data set image being noised by each operator, from the same white-noise draw."""
    clean, strips = to_signal(torch.tensor(image))[None], {}
    for name, operator in operators.items():
        frames = torch.cat([diffused(clean, operator, t) for t in FORWARD_TIMESTEPS])
        strips[name] = filmstrip(frames, image.dtype == np.uint8)
    figure = image_panels(strips, across=1)
    figure.set_figheight(figure.get_figheight() + 2.4 * LINE_INCHES)
    label_timesteps(figure.axes[-1])
    return figure


def filmstrip(frames: Tensor, pictures: bool) -> Image.Image:
    """Put (T, C, H, W) frames in a row. Of channels that are not colours, only the first is shown."""
    tiles = (frame.convert("RGB") for frame in viewable(frames if pictures else frames[:, :1], pictures))
    framed = [np.asarray(ImageOps.expand(tile, (1, 0), "white")) for tile in tiles]
    return Image.fromarray(np.hstack(framed))


def label_timesteps(plot: Axes) -> None:
    """Write each of `FORWARD_TIMESTEPS` under its frame, in a plot that shows them in a row."""
    left, right = plot.get_xlim()
    centres = np.linspace(left, right, 2 * len(FORWARD_TIMESTEPS) + 1)[1::2]
    plot.set_axis_on()
    plot.set_xticks(centres, list(map(str, FORWARD_TIMESTEPS)))
    plot.set(xlabel="timestep", yticks=[], frame_on=False)
    plot.tick_params(length=0)


@styled()
def inspection_figure(
    spectrum: Spectrum, bands: Sequence[Excess], operator: Operator, snr_profile: SnrProfile
) -> Figure:
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    plane, rings, times = figure.subplots(1, 3, width_ratios=[1, 1.5, 1.5])
    power = spectrum.power.mean(0)
    show(plane, torch.fft.fftshift(power).numpy(), "S, DC in the centre", cmap="magma", norm=LogNorm())
    weights_over_spectrum(rings, {str(operator): operator}, (power.shape[0], power.shape[1]), spectrum)
    rings.legend()
    for excess in bands:
        rings.axvspan(*excess.band, color=TRIAL_COLOUR, alpha=0.2, linewidth=0)
    rings.set_title("shaded in blue: excess power" if bands else "no band of excess power")
    times.plot(radial_profile(power)[0], np.array(snr_profile.drowns_at, float), ".-", color=CANDIDATE_COLOUR)
    times.set(xlabel=RADIUS_LABEL, ylabel="timestep at which it drowns", xlim=(0, 1), ylim=(0, None))
    return figure


def diffused(clean: Tensor, operator: Operator, t: int, seed: int = 0) -> Tensor:
    """Return x_t of Eq. 4 under DDPM's schedule."""
    sigma = float(sigma_of_timestep(t))
    noise = operator.noise_like(clean, generator=torch.Generator().manual_seed(seed), t=t)
    return (clean + sigma * noise) / (1 + sigma**2) ** 0.5


def _show_plane(plot: Axes, w: Tensor, title: str) -> None:
    show(plot, torch.fft.fftshift(w).clamp(0.05, 20).numpy(), title, cmap="magma", norm=LogNorm(0.05, 20))


def _plot_low_end(plot: Axes, operator: Operator, size: Sequence[int], colour: Any) -> None:
    if (amplitudes := operator.amplitudes(*size)).high is not None:
        plot.plot(*radial_profile(amplitudes.low), color=colour, linestyle="--", label="the same at t = 0")
