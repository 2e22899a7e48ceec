"""Which figures a result has, and the overview that gathers the chief of them."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from freqdiff.data.spectrum import Spectrum
from freqdiff.metrics.significance import Comparison
from freqdiff.noise.operator import Operator
from freqdiff.report import plots
from freqdiff.report.figures import column_figure, legend_above, png, save_figure, save_pdf, styled
from freqdiff.report.result import Result
from freqdiff.report.seed_plot import plot_seeds, seeds_figure
from freqdiff.report.trial_plots import panels, trials_figure
from freqdiff.report.trials import BASELINE, CANDIDATE, Trials

OVERVIEW_FILE = "overview.png"
FIGURES = "confirmation", "samples", "noise", "forward", "trials"
OVERVIEW_INCHES = 7, 1.9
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
    wide = _search_overview(result, spectrum, wide=True) if result.trials else _comparison_overview(result)
    tall = _search_overview(result, spectrum, wide=False) if result.trials else figures["confirmation"]
    (folder / OVERVIEW_FILE).write_bytes(png(wide))
    save_pdf(tall, (folder / OVERVIEW_FILE).with_suffix(".pdf"))
    return {name: save_figure(figure, folder / name) for name, figure in figures.items()}


@styled()
def _search_overview(result: Result, spectrum: Spectrum | None, wide: bool) -> Figure:
    """Plot the test against the baseline if there was one, the trials, and the operators."""
    count = 3 if result.duels else 2
    figure = Figure(OVERVIEW_INCHES, layout="constrained") if wide else column_figure(1.7 * count)
    *seeds, trials, noise = figure.subplots(*((1, count) if wide else (count, 1)))
    if seeds:
        plot_seeds(seeds[0], result.duels[:1], [f"verdict: {result.verdict.replace('_', ' ')}"])
    panels(Trials.of(result))[0](trials)
    plots.weights_over_spectrum(noise, _operators(result), result.protocol.size or plots.SIZE_SHOWN, spectrum)
    noise.legend(fontsize="small")
    legend_above(figure, columns=10 if wide else 3, fontsize="small")
    return figure


@styled()
def _comparison_overview(result: Result) -> Figure:
    shown = result.duels[:COMPARISONS_IN_OVERVIEW]
    figure = Figure((OVERVIEW_INCHES[0], 0.7 + 0.55 * len(shown)), layout="constrained")
    plot_seeds(plot := figure.add_subplot(), shown, [_title(result, comparison) for comparison in shown])
    if len(shown) < len(result.duels):
        plot.set_title(f"The first {len(shown)} of {len(result.duels)} comparisons")
    legend_above(figure, columns=4)
    return figure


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
