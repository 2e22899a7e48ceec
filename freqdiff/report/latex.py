"""The confirmation as a LaTeX table that fits a journal's column."""

import math
import re
import unicodedata
from collections.abc import Sequence

from freqdiff.metrics.significance import Comparison, Difference, ErrorRates, Scores, on_test_scale
from freqdiff.report import words
from freqdiff.report.figures import metric_name
from freqdiff.report.result import Result
from freqdiff.terminal import change_text

MEAN_CONFIDENCE = 0.95
GREEK = (  # noqa: SIM905
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
).split()
SYMBOLS = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    **{chr(ord("α") + place): f"$\\{name}$" for place, name in enumerate(GREEK) if name != "o"},
    "$": r"{\char36}",  # `\$` would bring in a bitmap font, which is Type 3.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": "{`}",  # After ! or ?, it would make a Spanish mark.
    "×": r"$\times$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def latex_table(result: Result) -> str:
    """Return a table with both sides of each comparison, and their difference. It needs booktabs."""
    lines = [
        r"% This table needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(_caption(result))}}}",
        r"\smallskip\footnotesize",
        r"\setlength{\tabcolsep}{3pt}",
        r"\begin{tabular}{@{}p{0.31\linewidth}rp{0.32\linewidth}r@{}}",
        r"\toprule",
        _row("Operator", metric_name(result.metric), "Interval", "Seeds"),
    ]
    for comparison in result.duels:
        sides = comparison.challenger, comparison.rival
        lines += [r"\midrule", *(_side(comparison, side) for side in sides), _change(comparison)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _caption(result: Result) -> str:
    protocol, first = result.protocol, result.duels[0]
    tails = first.errors.shared_by(first.looks)
    size = " at {}×{}".format(*protocol.size) if protocol.size else ""
    return (
        f"{protocol.subject}{size}, {protocol.budget}. {words.measured(result, 'test')} "
        f"Each operator has its {words.mean_name(result.metric)} over shared seeds, with Student's "
        f"{words.percent(MEAN_CONFIDENCE)} interval. Each change has a paired interval that leaves "
        f"{words.percent(tails.false_loss)} below and {words.percent(tails.false_win)} above. "
        f"The margin is {words.percent(first.margin)}."
    )


def _side(comparison: Comparison, side: Scores) -> str:
    ends = _mean_interval(comparison, side)
    mean = _number(words.figure(side.mean)) if side.scores else "diverged"
    seeds = f"{side.seeds}/{comparison.seeds}" if side.diverged else str(side.seeds)
    return _row(side.operator, mean, _interval([words.figure(end) for end in ends or ()]), seeds)


def _mean_interval(comparison: Comparison, side: Scores) -> tuple[float, float] | None:
    """Return Student's interval for one side's mean, over the same seeds as that mean."""
    index, metric = comparison.specs.index(side.operator), comparison.metric
    scores = [pair[index] for pair in comparison._pairs] or side.scores
    if len(scores) < 2 or comparison.ignores_seeds:
        return None
    tail = (1 - MEAN_CONFIDENCE) / 2
    found = Difference.of([on_test_scale(metric, score) for score in scores], ErrorRates(tail, tail))
    return (math.exp(found.low), math.exp(found.high)) if metric == "fid" else (found.low, found.high)


def _change(comparison: Comparison) -> str:
    gap, title = comparison.difference, f"Change: {comparison.verdict.replace('_', ' ')}"
    texts = [change_text(comparison.metric, v) for v in (gap.estimate, gap.low, gap.high)] if gap else []
    return _row(title, _number(texts[0]) if gap else "--", _interval(texts[1:]), str(len(comparison._pairs)))


def _interval(ends: Sequence[str]) -> str:
    return f"[{', '.join(map(_number, ends))}]" if ends else "--"


def _number(text: str) -> str:
    """Set a number as mathematics, for a true minus sign."""
    return "$" + re.sub(r"e([-+])0?(\d+)", r"\\mathrm{e}{\1\2}", text).replace(" %", r"\,\%") + "$"


def _row(title: str, mean: str, interval: str, seeds: str) -> str:
    # An operator's text has no spaces, so it needs places to break.
    breakable = r"\allowbreak{}".join(map(_escaped, re.findall(r"[^:,]{1,14}[:,]?|[:,]", title)))
    return rf"\raggedright\hangindent=0.5em {breakable} & {mean} & \raggedleft {interval} & {seeds} \\"


def _escaped(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", re.sub(r"\s+", " ", text))))


def _character(character: str) -> str:
    """Return LaTeX for a character. One that pdfLaTeX has no glyph for is given by its code point."""
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
    return f"[U+{ord(character):04X}]"
