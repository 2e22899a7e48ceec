"""The sentences under the report's figures, which say how to read each one."""

from freqdiff.noise.custom import CustomOperator
from freqdiff.report import words
from freqdiff.report.figures import metric_name
from freqdiff.report.plots import SIZE_SHOWN
from freqdiff.report.result import Result
from freqdiff.report.trials import Trials


def of_seeds(result: Result) -> str:
    first, tested = result.duels[0], "candidate" if result.trials else "operator named first"
    lines = [
        f"Each dot is one fresh seed on which both sides were trained. Left of zero, the {tested} scored "
        "better. The diamond is the mean, and the bar its interval, with an arrow if it runs on.",
        "A bar wholly left of zero shows a gain. The dashed line is the margin: a bar wholly right of it "
        f"rules out a gain of {words.percent(first.margin)}.",
    ]
    if any(comparison.diverged for comparison in result.duels):
        lines.append("A cross is a seed on which either side diverged.")
    if not all(comparison.difference for comparison in result.duels):
        lines.append("A row has no bar if too few seeds finished, or if their scores repeat.")
    return " ".join(lines)


def of_samples(result: Result) -> str:
    data = result.protocol.images
    assert data
    real = " before their corruption" if data.settings.band.corrupt else ""
    values = " Each channel is in grey, with black to white at ±3 standard deviations."
    return (
        f"Real training images{real}, beside the first samples of each operator's first finished run. "
        "Nothing was picked by eye or by score. Look for gross faults here, and leave small differences to "
        "the scores." + (values if data.dataset.units else "")
    )


def of_noise(result: Result) -> str:
    lines = ["Each line is the noise's amplitude, from coarse detail on the left to fine on the right."]
    lines.append("White noise is flat at 1.")
    if result.protocol.images:
        lines.append(
            "Green is the images' own amplitude. The higher a line is over it, the sooner that detail drowns."
        )
    if any(operator.family == CustomOperator.family for operator in result.compared.values()):
        lines.append("The square shows your own weights at every frequency, and brighter is more noise.")
    if not result.protocol.size:
        lines.append("The objective gives no image size, so {}×{} is assumed.".format(*SIZE_SHOWN))
    return " ".join(lines)


def of_forward(result: Result) -> str:
    data = result.protocol.images
    assert data
    channels = " Only the first channel is shown." if data.dataset.units else ""
    return (
        "One training image as each operator noises it, under DDPM's schedule. The rows share one random "
        f"draw, so they differ only in the shape of the noise.{channels}"
    )


def of_trials(trials: Trials) -> str:
    lines = [f"Each mark is one trial's {metric_name(trials.metric)}, and lower is better."]
    if trials.candidate_spec:
        lines.append(
            "The star is the candidate, chosen by a fit that allows for luck, so it need not be lowest."
        )
    if len(trials.families) > 1 and trials.candidate_axes:
        lines.append("Parameters are shown for the candidate's family only.")
    has_line = trials.baseline_score is not None
    lines.append("The solid line is the baseline." if has_line else "The baseline has no score.")
    if trials.assumed_band:
        lines.append(
            "The dotted lines were not measured on these trials: they assume that trials vary with the seed "
            "as the confirmation runs did, and lie two such standard deviations from the baseline."
        )
    if any(run.state in ("diverged", "failed") for run in trials.runs):
        lines.append("Trials that diverged or failed have no score, and are marked along the top.")
    return " ".join(lines)
