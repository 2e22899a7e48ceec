"""Findings as sentences: the terminal, the report and the registry all say the same."""

import math
import re

from freqdiff.metrics.duel import Duel, Side
from freqdiff.report.findings import WHITE, Findings
from freqdiff.training.protocol import OwnProtocol, Protocol
from freqdiff.training.run import Run


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def outcome(run: Run, metric: str) -> str:
    return figure(run.score(metric)) if run.state == "complete" else f"{run.state}: {run.error}"


def change(metric: str, difference: float) -> str:
    """A difference on the test scale, as people read it."""
    return f"{100 * math.expm1(difference):+.1f} %" if metric == "fid" else f"{difference:+.3g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g} %"


def duel_sentence(duel: Duel) -> str:
    rival = (
        duel.rival_title
        if duel.rival_title.startswith(duel.rival.spec)
        else f"{duel.rival_title} ({duel.rival.spec})"
    )
    means = f"{mean_name(duel.metric)} {_mean(duel.challenger)} against {_mean(duel.rival)}"
    sentence = f"{duel.verdict}: {duel.challenger.spec} against {rival}, on {duel.seeds} fresh seeds: {means}"
    if gap := duel.difference:
        estimate, low, high = (change(duel.metric, value) for value in (gap.estimate, gap.low, gap.high))
        sentence += f", {estimate} ({percent(duel.confidence)} interval {low} to {high})"
    return f"{sentence}. {_outlook(duel)}".strip()


def mean_name(metric: str) -> str:
    return "geometric mean FID" if metric == "fid" else f"mean {metric.upper()}"


def verdict_lines(findings: Findings) -> list[str]:
    """A search's decision, and then the evidence for it."""
    if not findings.trials:
        return evidence(findings)
    return [
        "Train longer before you rely on this. " * findings.learnt_too_little + decision(findings),
        *evidence(findings),
    ]


def evidence(findings: Findings) -> list[str]:
    unconfirmed = f"undecided: {findings.candidate} was not confirmed, since confirm.seeds is 0."
    return (list(map(duel_sentence, findings.duels)) or [unconfirmed]) + limits(findings)


def decision(findings: Findings) -> str:
    if findings.chosen == findings.candidate and findings.verdict == "better":
        return f"Train with {findings.chosen}: it beats white noise."
    if findings.chosen != WHITE:
        return f"Train with {findings.chosen}: it was confirmed earlier, and this search did not beat it."
    found = "the best operator that this search found"
    if findings.verdict == "no_gain":
        return f"Train with white noise: {found} does not gain {percent(findings.duels[0].margin)}."
    if findings.verdict == "worse":
        return f"Train with white noise: {found} is worse."
    return f"Keep to white noise for now: {found} has not been shown to beat it."


def limits(findings: Findings) -> list[str]:
    """What a reader should know before acting on the verdict."""
    lines = [
        f"The candidate's {edge.parameter} is at the edge of the space, so a better operator may lie beyond: "
        f"in a space file, set its {edge.bound} {'below' if edge.bound == 'low' else 'above'} {edge.value:g}."
        for edge in findings.edges
        if findings.verdict != "worse"
    ]
    if any(duel.ignores_seeds for duel in findings.duels):
        lines.append(
            "The scores repeat from seed to seed, so the difference may be one seed's luck. The objective "
            "seems to ignore or pin its seed: draw all of its randomness from the seed that it is given."
        )
    if findings.learnt_too_little:
        lines.append(
            f"These models have learnt too little for the comparison to mean much: the best scores "
            f"{figure(findings.best_mean)}, and Gaussian noise with the images' spectrum scores "
            f"{figure(findings.untrained)} with no training. Raise train.steps."
        )
    return lines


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
    if duel.ignores_seeds:
        return "Seeds that change nothing bar a decision."
    if duel.difference is None or not duel.needs_seeds:
        return "Diverged seeds bar a decision."
    gain, loss = (change(duel.metric, end)[1:] for end in (duel.difference.low, duel.difference.high))
    margin = percent(duel.margin)
    ruled_out = f"That rules out a gain above {gain} and a loss above {loss}, but not a gain of {margin}."
    if duel.seeds_to_settle is None:
        return f"{ruled_out} No practical number of seeds would decide it: raise confirm.margin."
    advice = f"confirm.seeds={duel.seeds_to_settle} would probably decide"
    return f"{ruled_out} {advice}, in about {duel.minutes_to_settle} min more."
