"""What a command says last: the result, and what to type next."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freqdiff.progress import console

if TYPE_CHECKING:
    from freqdiff.metrics.duel import Duel
    from freqdiff.tuning.fetch import Fetch
    from freqdiff.tuning.results import Comparison, Evaluation, SearchResult

Flags = Mapping[str, Any]
TRIALS_SHOWN = 5
PLACE = "cluster", "local"


def report(flags: Flags, text: str, content: dict[str, Any]) -> None:
    if flags.get("relay"):
        print(json.dumps({"text": text, "content": content}))
    elif flags.get("as_json"):
        console.print(text)
        print(json.dumps(content))
    else:
        print(text)


def of_search(result: SearchResult, flags: Flags) -> str:
    from freqdiff.report import words

    findings = result.findings
    white = findings.trials[0]
    shown = [
        run
        for rank, run in enumerate(findings.ranked_trials())
        if rank < TRIALS_SHOWN or run is white or run.spec == findings.candidate
    ]
    rows = [["trial", "operator", findings.metric.upper(), ""]]
    for run in shown + [white] * (white not in shown):
        mark = "baseline" if run is white else "candidate" * (run.spec == findings.candidate)
        rows.append([str(run.number), run.spec, words.outcome(run, findings.metric), mark])
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(run.state for run in findings.trials).items()
    )
    lines = ["", f"Best trials ({states})", *_table(rows), words.measurement(findings, "validation")]
    lines += _verdict(result)
    if result.best is not None:
        still = " is still white noise" if str(result.best) == white.spec else f" is {result.best}"
        lines += ["", f"{result.model_uri}{still}."]
    shared = _repeat(flags, "dataset", "preset", "data_dir", "home", "settings_file", "assignments", *PLACE)
    steps = [_ui(flags), ["freqdiff", "train", *shared, "--operator", result.model_uri, "--out", "model"]]
    return "\n".join(
        [*lines, "", "Next", *(f"  {shlex.join(step)}" for step in steps), *_more_seeds(result.duels[:1])]
    )


def of_comparison(result: Comparison, flags: Flags) -> str:
    return "\n".join(
        [*_verdict(result), "", "Next", f"  {shlex.join(_ui(flags))}", *_more_seeds(result.duels, "--seeds ")]
    )


def of_evaluation(result: Evaluation, flags: Flags) -> str:
    rows = [["", "score", "real images"]]
    rows += [
        [name, f"{getattr(result, name):.4g}", f"{real:.4g}"] for name, real in result.real_images.items()
    ]
    return "\n".join(["", *_table(rows), f"Measured by {result.measured}."])


def of_training(result: Evaluation, flags: Flags) -> str:
    model = str(flags["out"])
    sample = ["freqdiff", "sample", model, "-n", "64", "--out", "samples"]
    evaluate = ["freqdiff", "evaluate", model, *_repeat(flags, "dataset", "data_dir")]
    downloaded_to_head = flags.get("relay") and not Path(flags["dataset"]).exists()
    steps = [sample] if downloaded_to_head else [sample, evaluate]
    return "\n".join([of_evaluation(result, flags), "", "Next", *(f"  {shlex.join(step)}" for step in steps)])


def of_fetch(result: Fetch, flags: Flags) -> str:
    return f"Copy {result.to} to the other machine, and pass it there as --data-dir."


def of_export(name: str, out: Path) -> str:
    return f"Exported {name} to {out}.\n\nNext\n  {shlex.join(_ui({'home': out, 'local': True}))}"


def of_links(links: Mapping[str, str]) -> str:
    return "\n".join(f"{title}: {address}" for title, address in links.items())


def _verdict(result: Comparison) -> list[str]:
    from freqdiff.report import words

    findings = result.findings
    measured = [words.measurement(findings, "test")] if findings.duels else []
    sentences = [f"  {line}" for line in words.verdict_lines(findings)]
    return ["", f"Verdict at {words.budget(findings)}", *sentences, *measured, f"Report: {result.report}"]


def _more_seeds(duels: Sequence[Duel], flag: str = "--set confirm.seeds=") -> list[str]:
    counts = [count for duel in duels if (count := duel.seeds_to_settle)]
    return [f"  the same command with {flag}{min(counts)}, which runs only the new seeds"] if counts else []


def _ui(flags: Flags) -> list[str]:
    return ["freqdiff", "ui", *_repeat(flags, "home", *PLACE)]


def _repeat(flags: Flags, *names: str) -> list[str]:
    """Those of the named flags that were given, as they would be typed again."""
    spelling = {"assignments": "--set", "settings_file": "--settings", "data_dir": "--data-dir"}
    words = []
    for name in names:
        given = flags.get(name) or []
        for value in given if isinstance(given, list | tuple) else [given]:
            words += [spelling.get(name, f"--{name}"), *([] if value is True else [str(value)])]
    return words


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
