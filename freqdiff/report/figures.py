"""The size, style and files that all figures share. None uses pyplot, so any thread may draw one."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

TRIAL_COLOUR, CANDIDATE_COLOUR, BASELINE_COLOUR, DATA_COLOUR = "#3b6fb6", "#d9480f", "#5c636a", "#2b8a3e"
COLUMN_INCHES = 3.25  # A column of ICML or CVPR is this wide, and those of most journals are wider.
COLUMN_CHARACTERS = 56
LINE_INCHES, LINE_SPACING = 0.14, 1.1
COLUMN_DPI, WIDE_DPI = 220, 140
DOT: dict[str, Any] = {
    "marker": "o",
    "color": TRIAL_COLOUR,
    "markeredgecolor": "white",
    "markeredgewidth": 0.3,
}
STYLE = {
    "pdf.fonttype": 42,  # This is TrueType. Journals refuse matplotlib's default, Type 3.
    "text.parse_math": False,  # A dollar sign in a user's name is only a dollar sign.
    # STIX matches the Times of most papers, and takes a third of the time of DejaVu to embed.
    "font.family": "STIXGeneral",
    "font.size": 8.5,
    "axes.titlesize": "medium",
    "axes.titlepad": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.titlesize": "medium",
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.labelspacing": 0.25,
    "legend.borderpad": 0.1,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
}
_STYLE_LOCK = threading.RLock()  # matplotlib has one set of settings for all threads.


@contextmanager
def styled() -> Iterator[None]:
    """Draw in freqdiff's style, whatever the user's own matplotlib settings are, and then restore those."""
    with _STYLE_LOCK, style.context(["default", STYLE]):
        yield


def column_figure(height_inches: float) -> Figure:
    return Figure(figsize=(COLUMN_INCHES, height_inches), layout="constrained")


def wrapped(spec: str, width: int) -> str:
    """Break text into lines of at most `width` characters, after a colon, comma or space if it can."""
    lines = re.findall(rf".{{1,{width}}}(?:$|(?<=[:, ]))|.{{{width}}}", spec)
    return "\n".join(line.strip() for line in lines)


def metric_name(metric: str) -> str:
    return metric.upper() if metric in ("fid", "kid") else metric


def legend_above(figure: Figure, columns: int, fontsize: str = "medium") -> None:
    """Give the figure one legend, with one entry for each label in its plots that have no legend yet."""
    entries: dict[str, Artist] = {}
    for plot in figure.axes:
        if not plot.get_legend():
            handles, labels = plot.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
    if entries:
        figure.legend(
            entries.values(), entries.keys(), loc="outside upper center", ncols=columns, fontsize=fontsize
        )


def log_scale(plot: Axes, axis: Axis) -> None:
    """Give an axis that already has its data a log scale, labelled with plain numbers."""
    (plot.set_xscale if axis is plot.xaxis else plot.set_yscale)("log")
    low, high = axis.get_view_interval()
    if high < 5 * low:
        axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    else:
        between = (1, 3) if axis is plot.xaxis else (1, 2, 5)  # Labels in a row need more room.
        axis.set_major_locator(LogLocator(subs=between if high < 100 * low else (1,)))
    axis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axis.minorticks_off()


def show(plot: Axes, pixels: np.ndarray, title: str, **colours: Any) -> None:
    plot.imshow(pixels, interpolation="none", **colours)  # A PDF then holds the very pixels.
    plot.set_title(title, linespacing=LINE_SPACING)
    plot.set_axis_off()


@styled()
def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=WIDE_DPI if figure.get_figwidth() > COLUMN_INCHES else COLUMN_DPI)
    return file.getvalue()


@styled()
def save_pdf(figure: Figure, path: Path) -> None:
    figure.savefig(path, format="pdf")


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write the figure as PNG and PDF, and return the PNG."""
    stem.with_suffix(".png").write_bytes(picture := png(figure))
    # Reuse the layout from the PNG, since computing it is half the work of saving.
    figure.set_layout_engine("none")
    save_pdf(figure, stem.with_suffix(".pdf"))
    return picture
