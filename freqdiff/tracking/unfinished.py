"""The report of a job that has no result: why it stopped, and what ran."""

from freqdiff.report.unfinished import page_without_verdict
from freqdiff.terminal import counted
from freqdiff.tracking.ledger import ERROR_TAG, Ledger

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
    return page_without_verdict(ledger.folder.name, lines, list(ledger.runs.values()), ledger.metric)


def failure_page(ledger: Ledger) -> str:
    lines = ["This job did not finish.", *unfinished_lines(ledger), "To go on, run its command again."]
    return unfinished_page(ledger, lines)
