"""The page of a job that has no verdict, because it is running, was stopped or ended in an error."""

from collections.abc import Sequence

from freqdiff.report.figures import metric_name, png
from freqdiff.report.markup import document, paragraph, table, tag
from freqdiff.report.page import causes, trial_section, without_logins
from freqdiff.report.trial_plots import trials_figure
from freqdiff.report.trials import Trials, outcome
from freqdiff.training.records import Run


def page_without_verdict(name: str, lines: Sequence[str], runs: Sequence[Run], metric: str) -> str:
    """Return a page that opens on the first of `lines`, and then shows the runs so far."""
    parts = [paragraph(without_logins(line)) for line in lines[1:]]
    if searched := sorted((run for run in runs if run.role == "trial"), key=lambda run: run.number):
        trials = Trials(searched, metric, searched[0].spec if searched[0].number == 0 else None)
        parts += trial_section(
            trials, png(trials_figure(trials)), "Trials are scored on the validation split."
        )
    if others := sorted((run for run in runs if run.role != "trial"), key=lambda run: (run.role, run.name)):
        rows = [(run.title, run.split, outcome(run, metric)) for run in others]
        parts += [tag("h2", "Other runs" if searched else "Runs")]
        parts += [table(("run", "split", metric_name(metric)), *rows), *causes(others)]
    return document(name, parts, lines[0])
