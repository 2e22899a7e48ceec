"""The confirmation as a forest plot: each seed's difference, the interval and the margin."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import LineStyleType

from freqdiff.metrics.significance import Comparison, on_test_scale
from freqdiff.report import words
from freqdiff.report.figures import (
    BASELINE_COLOUR,
    CANDIDATE_COLOUR,
    COLUMN_CHARACTERS,
    DATA_COLOUR,
    DOT,
    LINE_INCHES,
    LINE_SPACING,
    column_figure,
    legend_above,
    metric_name,
    styled,
    wrapped,
)

ROW_LINES = 3.6  # the height of one comparison's points and interval, in lines of text
MARGIN_DASHES: LineStyleType = 0, (3, 1.5)
# An interval from two seeds can be a hundred times as wide as the seeds, which would then be one dot.
FARTHEST_REACH = 4


@styled()
def seeds_figure(comparisons: Sequence[Comparison], titles: Sequence[str]) -> Figure:
    titles = [wrapped(title, COLUMN_CHARACTERS) for title in titles]
    figure = column_figure(0.75 + LINE_INCHES * sum(_lines(title) + ROW_LINES for title in titles))
    plot_seeds(figure.add_subplot(), comparisons, titles)
    legend_above(figure, columns=4)
    return figure


def plot_seeds(plot: Axes, comparisons: Sequence[Comparison], titles: Sequence[str]) -> None:
    """Draw one row for each comparison, under its title. The y axis counts lines of text, downwards."""
    limits, top = _limits(comparisons), 0.0
    for comparison, title in zip(comparisons, titles, strict=True):
        plot.text(0, top, title, transform=plot.get_yaxis_transform(), va="top", linespacing=LINE_SPACING)
        top += _lines(title)
        _plot_row(plot, comparison, top, limits)
        top += ROW_LINES
    metric = comparisons[0].metric
    unit = ", %" if metric == "fid" else ""
    plot.set(xlim=limits, ylim=(top, 0), yticks=[])
    plot.set_xlabel(f"change in test {metric_name(metric)}{unit} (left is better)")
    plot.locator_params("x", nbins=5)
    plot.spines["left"].set_visible(False)


def _plot_row(plot: Axes, comparison: Comparison, top: float, limits: tuple[float, float]) -> None:
    span, middle = (top + 0.2, top + ROW_LINES - 0.4), top + 2.4
    plot.plot([0, 0], span, color=BASELINE_COLOUR, linewidth=0.8)
    plot.plot([_margin(comparison)] * 2, span, color=DATA_COLOUR, linestyle=MARGIN_DASHES, label="margin")
    # Each seed has a height of its own, so that equal differences do not hide each other.
    heights, changes = np.linspace(top + 0.5, top + 1.6, comparison.seeds), _changes(comparison)
    if not (lost := np.isnan(changes)).all():
        plot.plot(changes[~lost], heights[~lost], linestyle="", label="seed", **DOT)
    if lost.any():
        edge = 0.98 - 0.035 * np.arange(lost.sum()) * min(1, 4 / lost.sum())
        place = plot.get_yaxis_transform()
        plot.plot(edge, heights[lost], "kx", label="diverged", transform=place)
    if gap := comparison.difference:
        estimate, *ends = (_shown(comparison, value) for value in (gap.estimate, gap.low, gap.high))
        label = f"{words.percent(comparison.confidence)} interval"
        plot.plot(np.clip(ends, *limits), [middle] * 2, color=CANDIDATE_COLOUR, linewidth=2, label=label)
        plot.plot(estimate, middle, "D", color=CANDIDATE_COLOUR, markersize=4.5)
        for end, limit, arrow in zip(ends, limits, "<>", strict=True):
            if not limits[0] <= end <= limits[1]:
                plot.plot(limit, middle, arrow, color=CANDIDATE_COLOUR, markersize=6, clip_on=False)


def _limits(comparisons: Sequence[Comparison]) -> tuple[float, float]:
    """Return a range that holds zero, the margins and the seeds, and the intervals if they end nearby."""
    points = np.concatenate([[0, _margin(c), *_changes(c)] for c in comparisons])
    low, high = np.nanmin(points), np.nanmax(points)
    reach = FARTHEST_REACH * (high - low)
    ends = np.clip(
        [_shown(c, end) for c in comparisons for end in c.interval or []], low - reach, high + reach
    )
    low, high = min([low, *ends]), max([high, *ends])
    room = 0.06 * (high - low) or 1.0
    return low - room, high + room * (4 if any(c.diverged for c in comparisons) else 1)


def _changes(comparison: Comparison) -> np.ndarray:
    """Return each seed's change in score, which is NaN if either side diverged."""
    scaled = [
        [math.nan if score is None else on_test_scale(comparison.metric, score) for score in pair]
        for pair in comparison.by_seed
    ]
    return np.array([_shown(comparison, ours - theirs) for ours, theirs in scaled])


def _margin(comparison: Comparison) -> float:
    return _shown(comparison, -comparison._margin_on_test_scale)


def _shown(comparison: Comparison, difference: float) -> float:
    """Convert a difference on the test scale to the axis's unit, which for FID is per cent."""
    return 100 * math.expm1(difference) if comparison.metric == "fid" else difference


def _lines(text: str) -> int:
    return len(text.splitlines())
