"""The Markdown that MLflow shows on a page. Only its first lines are in view, so they hold the answer."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from freqdiff.report import words
from freqdiff.terminal import counted, duration
from freqdiff.tracking.ledger import ERROR_TAG, NOTE_TAG, Ledger

END = "<!-- freqdiff rewrites the text above this line, and keeps what is below it. -->"
LOADING_LINE = re.compile(r"\n`import freqdiff; [^`\n]*`")
MOST_TAG_CHARACTERS = 8000  # MLflow's limit on a run's tag, of which its description is one
RUNS_SHOWN = 5
MOST_ERROR_CHARACTERS = 400
RESUME = "To resume it, run the same command again, in the same folder. Nothing that finished is lost."


@dataclass(frozen=True)
class Progress:
    label: str
    done: int
    runs: int
    ends_at: float | None  # the time by `time.monotonic`, or None if it is not known yet

    def __str__(self) -> str:
        text = f"{self.label}: {self.done} of {counted(self.runs, 'run')} done"
        if self.ends_at is None:
            return f"{text}. The time left is known once a run has finished."
        # Whole minutes spare the store a new description every few seconds.
        left = self.ends_at - time.monotonic()
        return f"{text}, {f'about {duration(left)}' if left >= 90 else 'a minute or so'} left."


def state_line(ledger: Ledger, state: str, progress: Progress | None) -> str:
    """Return a line on a job that has not finished, or nothing for one that has."""
    if state == "finished":
        return ""
    if state == "failed":
        cause = text(ledger.summary.tags.get(ERROR_TAG, "")[:MOST_ERROR_CHARACTERS])
        return f"**Failed:** {cause}\nMend the cause. {RESUME}"
    if state == "killed":
        return f"**Killed before it finished.** {RESUME}"
    if state == "unfinished":
        return f"**Unfinished when it was copied here.** If it is not running elsewhere: {RESUME}"
    lines = [f"**Running.** {progress or ''}"]
    for best in ledger.ranked()[:1]:
        score = words.figure(best.final(ledger.metric))
        lines.append(f"Best so far: {text(best.spec)}, with {ledger.metric.upper()} {score}.")
    return "\n".join(lines)


def result_of(ledger: Ledger) -> tuple[str, str]:
    """Return the first line and the rest of what a job found, or else a table of its best runs so far."""
    headline, _, rest = without_pictures(ledger.summary.tags.get(NOTE_TAG, "")).partition("\n\n")
    if headline or not ledger.ranked():
        return headline, rest
    rows = [[run.title, words.figure(run.final(ledger.metric))] for run in ledger.ranked()[:RUNS_SHOWN]]
    return "", table(["best runs", ledger.metric.upper()], *rows)


def without_pictures(markdown: str) -> str:
    """Leave out the figures that earlier releases put on a run's page, which are wider than the screen."""
    return re.sub(r"!\[[^]]*]\(get-artifact[^)]*\)", "", markdown).strip()


def with_loading_line(markdown: str, model_uri: str, tracking_uri: str) -> str:
    """Return `markdown` with the text that loads `model_uri` as its second line, in place of any other."""
    # Markdown or HTML would change these characters, so the path spells them as Python's escapes.
    code = re.sub(
        r"[`<&]|(?<= ) ", lambda found: f"\\x{ord(found[0]):02x}", words.loading_text(model_uri, tracking_uri)
    )
    first, newline, rest = LOADING_LINE.sub("", markdown).partition("\n")
    return f"{first}\n`{code}`{newline}{rest}"


def keeping_notes(ours: str, present: str) -> str:
    """Return a description that starts with `ours`, and keeps the user's notes from the `present` one."""
    notes = f"\n\n{END}\n\n{present.split(END)[-1].strip()}"
    return ours.strip()[: max(0, MOST_TAG_CHARACTERS - len(notes))] + notes


def links_line(routes: Mapping[str, str]) -> str:
    return " · ".join(f"[{text(title)}]({route})" for title, route in routes.items())


def text(written: str) -> str:
    """Escape any text, on one line. MLflow's Markdown would also find links, mentions and emoji in it."""
    escaped = re.sub(r"(?<=[A-Za-z0-9])&#95;(?=[A-Za-z0-9])", "_", words.plain(" ".join(written.split())))
    return re.sub(r"@|:(?=//|\S*:)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", escaped)


def bold(written: str) -> str:
    return f"**{text(written)}**"


def table(header: Sequence[str], *body: Sequence[str]) -> str:
    # MLflow gives cells no padding, so each ends in a wide space.
    head, *rows = ("| " + "".join(f"{text(cell)}&emsp; | " for cell in row) for row in (header, *body))
    return "\n".join([head, "|:--" * len(header) + "|", *rows])
