"""Findings as sentences: the terminal, the report and the registry all say the same."""

import math
import re

from freqdiff.metrics.duel import Duel, Side
from freqdiff.report.findings import Findings
from freqdiff.training.protocol import OwnProtocol, Protocol
from freqdiff.training.run import Run


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def outcome(run: Run, metric: str) -> str:
    return figure(run.score(metric)) if run.state == "complete" else f"{run.state}: {run.error}"


def change(metric: str, difference: float) -> str:
    """A difference on the test scale, as people read it."""
    return f"{100 * math.expm1(difference):+.1f} %" if metric == "fid" else f"{difference:+.3g}"


def duel_sentence(duel: Duel) -> str:
    rival = (
        duel.rival_title
        if duel.rival_title.startswith(duel.rival.spec)
        else f"{duel.rival_title} ({duel.rival.spec})"
    )
    means = f"mean {duel.metric.upper()} {_mean(duel.challenger)} against {_mean(duel.rival)}"
    sentence = (
        f"{duel.verdict}: {duel.challenger.spec} against {rival}, {duel.seeds} fresh seeds a side: {means}"
    )
    if gap := duel.difference:
        estimate, low, high = (change(duel.metric, value) for value in (gap.estimate, gap.low, gap.high))
        sentence += f", {estimate} ({100 - 200 * duel.error:.4g} % interval {low} to {high})"
    return f"{sentence}. {_outlook(duel)}".strip()


def verdict_lines(findings: Findings) -> list[str]:
    if not findings.duels:
        return [f"undecided: {findings.candidate} was not confirmed, since confirm.seeds is 0."]
    return [duel_sentence(duel) for duel in findings.duels]


def measurement(protocol: Protocol, split: str, floor: float, metric: str) -> str:
    real = figure(floor) + protocol.floor_caveat()
    return f"{metric.upper()}: {protocol.describe(split)}. Real images score {real}."


def measured(findings: Findings, split: str) -> str:
    if isinstance(findings.protocol, OwnProtocol):
        return f"Score: {findings.protocol.describe(split)}."
    return measurement(findings.protocol, split, findings.floors[split], findings.metric)


def plain(text: str) -> str:
    """`text` as Markdown that shows it unchanged."""
    return re.sub(r"[\\`*_\[\]<>&#~|$]", lambda match: f"&#{ord(match[0])};", text)


def _mean(side: Side) -> str:
    return figure(side.mean) + (f" ({side.diverged} diverged)" if side.diverged else "")


def _outlook(duel: Duel) -> str:
    if duel.verdict != "undecided":
        return ""
    if duel.diverged:
        return "A diverged seed bars a win."
    if duel.seeds_to_settle is None:
        return "A difference this small cannot be settled by any practical number of seeds."
    return f"About {duel.seeds_to_settle} seeds a side would settle a difference of this size."
