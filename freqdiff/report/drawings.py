"""Which figures a result has, and the overview that gathers the chief of them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from freqdiff.data.spectrum import Spectrum
from freqdiff.metrics.significance import Comparison
from freqdiff.noise.operator import Operator
from freqdiff.report import plots
from freqdiff.report.figures import column_figure, png, save_figure, save_pdf, styled, wrapped
from freqdiff.report.result import Result
from freqdiff.report.seed_plot import plot_seeds, seeds_figure
from freqdiff.report.trial_plots import Panel, panels, trials_figure
from freqdiff.report.trials import BASELINE, CANDIDATE, Trials

OVERVIEW_FILE = "overview.png"
FIGURES = "confirmation", "samples", "noise", "forward", "trials"
COMPARISONS_IN_OVERVIEW = 3


def write_figures(result: Result, folder: Path) -> dict[str, bytes]:
    """Write the result's figures, and return each one's PNG by its name."""
    data = result.protocol.images
    spectrum, operators = data.spectrum() if data else None, _operators(result)
    figures = {"noise": plots.noise_figure(operators, result.protocol.size or plots.SIZE_SHOWN, spectrum)}
    if result.duels:
        figures["confirmation"] = seeds_figure(result.duels, [_title(result, c) for c in result.duels])
    if result.trials:
        figures["trials"] = trials_figure(Trials.of(result))
    if data:
        figures["forward"] = plots.forward_process(operators, data.dataset.train[0])
    if data and result.samples:
        samples = {_name(result, spec): path for spec, path in result.samples.items()}
        figures["samples"] = plots.samples_figure(data.dataset.train, data.dataset.units is None, samples)
    # The overview is wide for a screen, where height is scarce, and tall for a paper's column.
    (folder / OVERVIEW_FILE).write_bytes(png(overview(result, spectrum, wide=True)))
    save_pdf(overview(result, spectrum, wide=False), (folder / OVERVIEW_FILE).with_suffix(".pdf"))
    return {name: save_figure(figure, folder / name) for name, figure in figures.items()}


@styled()
def overview(result: Result, spectrum: Spectrum | None, wide: bool) -> Figure:
    """Plot the confirmation, the trials and the operators, as far as the result has them."""
    draws: list[Panel] = [partial(_plot_comparisons, result)] if result.duels else []
    draws += [partial(_plot_trials, Trials.of(result))] if result.trials else []
    draws.append(partial(_plot_noise, result, spectrum))
    figure = Figure(figsize=(7, 1.8), layout="constrained") if wide else column_figure(1.8 * len(draws))
    shape = (1, len(draws)) if wide else (len(draws), 1)
    for number, draw in enumerate(draws):
        draw(figure.add_subplot(*shape, number + 1))
    return figure


def _plot_comparisons(result: Result, plot: Axes) -> None:
    shown = result.duels[: 1 if result.trials else COMPARISONS_IN_OVERVIEW]
    plot_seeds(plot, shown, [wrapped(_title(result, c), 36 if result.trials else 52) for c in shown])
    part = "" if result.trials or shown == result.duels else f", {len(shown)} of {len(result.duels)} tests"
    plot.set_title(f"Seeds, interval and margin (dashed){part}")


def _plot_trials(trials: Trials, plot: Axes) -> None:
    panels(trials)[0](plot)
    plot.set_title("Trials (dotted: assumed seed noise)" if trials.assumed_band else "Trials")


def _plot_noise(result: Result, spectrum: Spectrum | None, plot: Axes) -> None:
    plots.weights_over_spectrum(plot, _operators(result), result.protocol.size or plots.SIZE_SHOWN, spectrum)
    plot.set_title("Noise")
    plot.legend(fontsize=6, labelspacing=0.2).set_in_layout(False)


def _operators(result: Result) -> Mapping[str, Operator]:
    """Return the operators to draw by their names in a figure, with the baseline last."""
    baseline = result.duels[0].rival.operator if result.duels else result.baseline_spec
    specs = [*result.compared, *([result.chosen_spec] if result.trials else [])]
    return {_name(result, s): result.operators[s] for s in sorted(specs, key=lambda spec: spec == baseline)}


def _name(result: Result, spec: str) -> str:
    """Name a search's operators by their roles, since a figure has no room for their parameters."""
    if not result.trials:
        return spec
    baseline = result.baseline_title if result.baseline.is_white else BASELINE
    return {result.candidate_spec: CANDIDATE, result.baseline_spec: baseline}.get(spec, "earlier winner")


def _title(result: Result, comparison: Comparison) -> str:
    challenger = _name(result, comparison.challenger.operator)
    return f"{challenger} against {comparison.rival_title}: {comparison.verdict.replace('_', ' ')}"
