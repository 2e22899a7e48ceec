"""A result as sentences, shared so that the terminal, the report and the registry all say the same."""

import math
import re
from typing import TYPE_CHECKING

from freqdiff.metrics.significance import Comparison, Scores
from freqdiff.noise.nearest_offset import NearestOffset
from freqdiff.system import without_secrets
from freqdiff.terminal import change_text
from freqdiff.training.protocol import ObjectiveProtocol, Protocol
from freqdiff.training.records import WHITE, Run

if TYPE_CHECKING:
    from freqdiff.report.result import Result


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def outcome(run: Run, metric: str) -> str:
    return figure(run.final(metric)) if run.state == "complete" else f"{run.state}: {run.error}"


def percent(share: float) -> str:
    return f"{100 * share:.3g} %"


def comparison_sentence(comparison: Comparison) -> str:
    challenger, rival, title = comparison.challenger, comparison.rival, comparison.rival_title
    against = title if title.startswith(rival.operator) else f"{title} ({rival.operator})"
    sentence = (
        f"{comparison.verdict}: {challenger.operator} against {against}, on {comparison.seeds} fresh seeds: "
        f"{mean_name(comparison.metric)} {_mean(challenger)} against {_mean(rival)}"
    )
    if gap := comparison.difference:
        estimate, low, high = (
            change_text(comparison.metric, value) for value in (gap.estimate, gap.low, gap.high)
        )
        sentence += f", {estimate} ({percent(comparison.confidence)} interval {low} to {high})"
    return f"{sentence}. {_outlook(comparison)}".strip()


def mean_name(metric: str) -> str:
    return "geometric mean FID" if metric == "fid" else f"mean {metric.upper()}"


def verdict_lines(result: "Result") -> list[str]:
    """Return the decision, if the result is a search's, and then the evidence."""
    return ([headline(result)] if result.trials else []) + evidence(result)


def headline(result: "Result") -> str:
    """Return a search's decision, or a comparison's outcome, in one sentence."""
    if result.trials:
        warning = "Train longer before you rely on this. " if result.learnt_too_little else ""
        return warning + decision(result)
    best = best_challenger(result)
    if best.verdict != "better":
        return f"No operator has been shown to beat {best.rival_title}."
    winners = sum(comparison.verdict == "better" for comparison in result.duels)
    among = ", and has the best score of those that do" if winners > 1 else ""
    return f"{best.challenger.operator} beats {best.rival_title}{among}."


def best_challenger(result: "Result") -> Comparison:
    def rank(comparison: Comparison) -> tuple[bool, float]:
        side = comparison.challenger
        return comparison.verdict != "better", side.mean if side.scores else math.inf

    return min(result.duels, key=rank)


def evidence(result: "Result") -> list[str]:
    unconfirmed = f"undecided: {result.candidate_spec} was not confirmed, since confirm.seeds is 0."
    offsets = [offset_sentence(*pair) for pair in result.nearest_offsets.items()]
    return (list(map(comparison_sentence, result.duels)) or [unconfirmed]) + offsets + limits(result)


def offset_sentence(spec: str, nearest: NearestOffset) -> str:
    if not nearest.strength:
        return f"Offset noise cannot imitate {spec}: no strength is nearer to it than white noise is."
    return (
        f"The offset noise nearest to {spec} is --noise_offset {nearest.strength:g}, "
        f"which captures {100 * nearest.captured:.0f} % of its departure from white noise."
    )


def decision(result: "Result") -> str:
    chosen, title = result.chosen_spec, result.baseline_title
    if chosen == result.candidate_spec and result.verdict == "better":
        return f"Train with {chosen}: it beats {title}."
    if not result.keeps_baseline:
        return f"Train with {chosen}: it was confirmed earlier, and this search did not beat it."
    kept = title if chosen == WHITE else f"{title} ({chosen})"
    found = "the best operator that this search found"
    if result.verdict == "no_gain":
        return f"Train with {kept}: {found} does not gain {percent(result.duels[0].margin)}."
    if result.verdict == "worse":
        return f"Train with {kept}: {found} is worse."
    return f"Keep to {kept} for now: {found} has not been shown to beat it."


def limits(result: "Result") -> list[str]:
    """Return the caveats that a reader should know before acting on the verdict."""
    lines = [
        f"The candidate's {edge.parameter} is at the edge of the space, so a better operator may lie beyond: "
        f"in a space file, set its {edge.bound} {'below' if edge.bound == 'low' else 'above'} {edge.value:g}."
        for edge in result.edges
        if result.verdict != "worse"
    ]
    if result.skipped:
        lines.append(
            f"The budget left no time to test the candidate against {' or '.join(result.skipped)}: "
            "raise --budget, or drop it, to go on."
        )
    if any(comparison.ignores_seeds for comparison in result.duels):
        lines.append(
            "The scores repeat from seed to seed, so the difference may be one seed's luck. The objective "
            "seems to ignore or pin its seed: draw all of its randomness from the seed that it is given."
        )
    if result.learnt_too_little:
        lines.append(
            f"These models have learnt too little for the comparison to mean much: the best scores "
            f"{figure(result.best_mean)}, and Gaussian noise with the images' spectrum scores "
            f"{figure(result.untrained)} with no training. Raise train.steps."
        )
    return lines


def measurement(protocol: Protocol, split: str, floor: float, metric: str) -> str:
    real = figure(floor) + protocol.floor_caveat()
    return f"{metric.upper()}: {protocol.describe(split)}. Real images score {real}."


def measured(result: "Result", split: str) -> str:
    if isinstance(result.protocol, ObjectiveProtocol):
        return f"Score: {result.protocol.describe(split)}."
    return measurement(result.protocol, split, result.floors[split], result.metric)


def loading_text(operator: str, tracking_uri: str = "") -> str:
    """Return one line of Python that loads `operator` in any folder. It is safe to show to anyone."""
    arguments = filter(None, [operator, without_secrets(tracking_uri)])
    return f"import freqdiff; op = freqdiff.load_operator({', '.join(map(repr, arguments))})"


def plain(text: str) -> str:
    """Escape `text` so that Markdown shows it unchanged."""
    return re.sub(r"[\\`*_\[\]<>&#~|$]", lambda match: f"&#{ord(match[0])};", text)


def _mean(side: Scores) -> str:
    return figure(side.mean) + (f" ({side.diverged} diverged)" if side.diverged else "")


def _outlook(comparison: Comparison) -> str:
    if comparison.verdict != "undecided":
        return ""
    if comparison.ignores_seeds:
        return "Seeds that change nothing bar a decision."
    if comparison.difference is None or not comparison.needs_seeds:
        return "Diverged seeds bar a decision."
    gap = comparison.difference
    gain, loss = (change_text(comparison.metric, end)[1:] for end in (gap.low, gap.high))
    margin = percent(comparison.margin)
    ruled_out = f"That rules out a gain above {gain} and a loss above {loss}, but not a gain of {margin}."
    if comparison.seeds_to_settle is None:
        return f"{ruled_out} No practical number of seeds would decide it: raise confirm.margin."
    advice = f"confirm.seeds={comparison.seeds_to_settle} would probably decide"
    return f"{ruled_out} {advice}, in about {comparison.minutes_to_settle} min more."
