"""The report of a job that has no result: why it stopped, and what ran."""

from freqdiff.report.page import document, table, tag
from freqdiff.report.words import figure
from freqdiff.terminal import counted
from freqdiff.tracking.ledger import ERROR_TAG, Ledger
from freqdiff.training.objective import SCORE

NO_VERDICT = "This job is unfinished, and has no verdict yet."
FAILURE_FILE = "failure.html"  # in the ledger's folder, since a `report` folder means that there is a result


def unfinished_lines(ledger: Ledger) -> list[str]:
    error = ledger.summary.tags.get(ERROR_TAG)
    return [
        *([f"It ended in an error: {error}"] if error else []),
        f"It has finished {counted(ledger.settled, 'run')}. Their scores alone do not show that any operator "
        "beats white noise.",
    ]


def unfinished_page(ledger: Ledger, lines: list[str]) -> str:
    runs = sorted(ledger.runs.values(), key=lambda run: (run.split == "test", run.name))
    metrics = [name for name in ("fid", "kid", SCORE) if any(run.final(name) is not None for run in runs)]
    rows = [
        [run.title, run.split, "unfinished" if run.state == "running" else run.state]
        + ["" if (value := run.final(name)) is None else figure(value) for name in metrics]
        + [run.error]
        for run in runs
    ]
    parts = [*(tag("p", line) for line in lines), table(["run", "split", "state", *metrics, ""], *rows)]
    return document(ledger.folder.name, parts)


def failure_page(ledger: Ledger) -> str:
    lines = ["This job did not finish.", *unfinished_lines(ledger), "To go on, run its command again."]
    return unfinished_page(ledger, lines)
