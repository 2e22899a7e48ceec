"""Plots of the trials' scores: by family, against each parameter, or in the order that they ran."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from freqdiff.report.figures import (
    BASELINE_COLOUR,
    CANDIDATE_COLOUR,
    DOT,
    column_figure,
    legend_above,
    log_scale,
    metric_name,
    styled,
    wrapped,
)
from freqdiff.report.result import Axis
from freqdiff.report.trials import BASELINE, CANDIDATE, Trials
from freqdiff.training.records import Run

Panel = Callable[[Axes], None]
MARKS: dict[str, dict[str, Any]] = {
    "trial": DOT,
    "baseline's trial": {"marker": "s", "color": BASELINE_COLOUR, "markersize": 3.5},
    CANDIDATE: {"marker": "*", "color": CANDIDATE_COLOUR, "markersize": 9},
    "diverged": {"marker": "x", "color": "black"},
    "failed": {"marker": "v", "color": "black", "markerfacecolor": "none", "markeredgewidth": 0.8},
}
# A trial without a score is drawn above all the scores, at this share of the plot's height.
UNSCORED_HEIGHTS = {"diverged": 0.95, "failed": 0.89}
UNSCORED_FROM, UNSCORED_MIDDLE = 0.84, 0.92
WIDEST_LINEAR_RATIO = 5


@styled()
def trials_figure(trials: Trials) -> Figure:
    """Plot the scores by family if there are several, and against each parameter of the candidate's."""
    every = panels(trials)
    across = 2 if len(trials.candidate_axes) > 1 else 1
    wide = len(every) - len(trials.candidate_axes)
    rows = wide + math.ceil(len(trials.candidate_axes) / across)
    figure = column_figure(0.7 + 1.5 * rows)
    cells = figure.add_gridspec(rows, across)
    for number, draw in enumerate(every):
        row, column = divmod(number - wide, across)
        draw(plot := figure.add_subplot(cells[number, :] if number < wide else cells[wide + row, column]))
        if number >= wide and column:
            plot.set_ylabel("")
            plot.tick_params(labelleft=False)
    legend_above(figure, columns=3)
    return figure


def panels(trials: Trials) -> list[Panel]:
    """Return the functions that each draw one plot, with the most general first."""
    found: list[Panel] = [partial(_by_family, trials)] if len(trials.families) > 1 else []
    found += [partial(_against, trials, axis) for axis in trials.candidate_axes]
    return found or [partial(_in_order, trials)]


def _by_family(trials: Trials, plot: Axes) -> None:
    families = trials.families
    runs = [run for run in trials.runs if run.group in families]

    def place(run: Run) -> float:
        # A family's trials stand side by side, so that two failures are two marks.
        own = [other.number for other in runs if other.group == run.group]
        return families.index(run.group) + 0.5 * ((own.index(run.number) + 0.5) / len(own) - 0.5)

    _plot_scores(plot, trials, runs, place)
    slanted: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    names = [wrapped(family, 16) for family in families]
    plot.set_xticks(range(len(families)), names, **(slanted if len(families) > 2 else {}))
    plot.set_xlim(-0.5, len(families) - 0.5)


def _against(trials: Trials, axis: Axis, plot: Axes) -> None:
    # The baseline has a place on a searched setting's axis, since it is tuned over the same range.
    runs = [
        run
        for run in trials.runs
        if run.group == axis.family
        or (trials.is_of_baseline(run) and axis.parameter in dict(run.operator.settings))
    ]
    _plot_scores(plot, trials, runs, lambda run: run.operator.values[axis.parameter])
    plot.set_xlabel(wrapped(axis.parameter, 24))
    if axis.log:
        log_scale(plot, plot.xaxis)
    else:
        plot.locator_params("x", nbins=4)


def _in_order(trials: Trials, plot: Axes) -> None:
    _plot_scores(plot, trials, trials.runs, lambda run: run.number)
    plot.set(xlabel="trial", xlim=(-0.5, trials.runs[-1].number + 0.5))
    plot.locator_params("x", integer=True, min_n_ticks=1)


def _plot_scores(plot: Axes, trials: Trials, runs: Sequence[Run], x_of: Callable[[Run], float]) -> None:
    for kind, style in MARKS.items():
        if not (marked := [run for run in runs if _kind(trials, run) == kind]):
            continue
        height = UNSCORED_HEIGHTS.get(kind)
        heights: list[Any] = [height or trials.score(run) for run in marked]
        place = plot.get_xaxis_transform() if height else plot.transData
        plot.plot(list(map(x_of, marked)), heights, linestyle="", label=kind, transform=place, **style)
    line: dict[str, Any] = {"color": BASELINE_COLOUR, "linewidth": 0.9, "label": BASELINE, "zorder": 1}
    if trials.baseline_score is not None:
        plot.axhline(trials.baseline_score, **line)
    elif any(trials.role(run) == BASELINE and run.state in UNSCORED_HEIGHTS for run in trials.runs):
        plot.plot([0, 1], [UNSCORED_MIDDLE] * 2, transform=plot.transAxes, **line)
    # The band has only dotted edges, since a shaded one would pass for a measured interval.
    for edge in trials.assumed_band or ():
        plot.axhline(edge, color=BASELINE_COLOUR, linewidth=0.7, linestyle=":", label="assumed seed noise")
    plot.set_ylabel(f"validation {metric_name(trials.metric)}")
    plot.margins(x=0.08)
    _fit_scores(plot, trials, [*runs, *filter(trials.is_of_baseline, trials.runs)])


def _fit_scores(plot: Axes, trials: Trials, runs: Sequence[Run]) -> None:
    """Fit the y axis to the runs' scores, with a strip above them if any run has none."""
    scores = [score for run in runs if (score := trials.score(run)) is not None]
    has_strip = any(run.state in UNSCORED_HEIGHTS for run in runs)
    low, high = (extreme([*scores, *(trials.assumed_band or ())], default=0) for extreme in (min, max))
    above = 0.32 if has_strip else 0.08
    if 0 < WIDEST_LINEAR_RATIO * low < high:
        plot.set_ylim(low / (high / low) ** 0.08, high * (high / low) ** above)
        log_scale(plot, plot.yaxis)
    else:
        span = high - low or abs(high) or 1
        plot.set_ylim(low - 0.08 * span, high + above * span)
        plot.locator_params("y", nbins=5)
    if has_strip or not scores:
        _label_strip(plot, has_scores=bool(scores))


def _label_strip(plot: Axes, has_scores: bool) -> None:
    """Set the top of the plot apart and take the numbers off it, so that no failure is read as a score."""
    plot.add_artist(
        Rectangle((0, UNSCORED_FROM), 1, 1, transform=plot.transAxes, color="#f1f3f5", linewidth=0, zorder=0)
    )
    to_score = (plot.transScale + plot.transLimits).inverted().transform
    bottom, edge, middle = (to_score((0, share))[1] for share in (0, UNSCORED_FROM, UNSCORED_MIDDLE))
    ticks = [tick for tick in plot.get_yticks() if has_scores and bottom <= tick < edge]
    plot.set_yticks([*ticks, middle], [*(f"{round(tick, 12):g}" for tick in ticks), "none"])


def _kind(trials: Trials, run: Run) -> str:
    if run.state != "complete":
        return run.state
    if trials.role(run) == CANDIDATE:
        return CANDIDATE
    return "baseline's trial" if trials.is_of_baseline(run) else "trial"
