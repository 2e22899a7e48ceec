"""The text that each command ends with: its result, and what to type next."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freqdiff.cli.flags import typed_again
from freqdiff.settings.options import OPTIONS
from freqdiff.terminal import console

if TYPE_CHECKING:
    from freqdiff.commands.evaluate import Evaluation
    from freqdiff.commands.fetch import Fetch
    from freqdiff.commands.inspect import Inspection
    from freqdiff.experiments.design import Reproduction
    from freqdiff.metrics.significance import Comparison
    from freqdiff.report.result import Result
    from freqdiff.tracking.history import Listed

Flags = Mapping[str, Any]
TRIALS_SHOWN = 5
RINGS_SHOWN = 12
OF_A_PROTOCOL = "dataset", *(name for name, flag in OPTIONS.items() if flag.repeated), "set"
PLACE = "cluster", "local"


def report(flags: Flags, text: str, content: dict[str, Any]) -> None:
    if flags.get("relay"):
        print(json.dumps({"text": text, "content": content}))
    elif flags.get("json"):
        console.print(text)
        print(json.dumps(content))
    else:
        print(text)


def of_search(result: Result, flags: Flags) -> str:
    from freqdiff.report import words

    baseline = result.baseline_trial
    shown = [
        run
        for rank, run in enumerate(result.ranked_trials())
        if rank < TRIALS_SHOWN or run is baseline or run.spec == result.candidate_spec
    ]
    rows = [["trial", "operator", result.metric.upper(), ""]]
    for run in shown + ([baseline] if baseline not in shown else []):
        mark = "baseline" if run is baseline else ("candidate" if run.spec == result.candidate_spec else "")
        rows.append([str(run.number), run.spec, words.outcome(run, result.metric), mark])
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(run.state for run in result.trials).items()
    )
    lines = ["", f"Best trials ({states})", *_table(rows), words.measured(result, "validation")]
    lines += _verdict(result)
    if result.best is not None:
        holder = f"still {result.baseline_title}" if result.keeps_baseline else result.best
        lines += ["", f"{result.model_uri} is {holder}.", f"  {result.loading_text}"]
    # A searched setting's --set gave only its starting value, and would now override the tuned one.
    tuned = dict(result.operator.settings)
    untuned = [text for text in flags.get("set") or [] if text.partition("=")[0].strip() not in tuned]
    shared = typed_again({**flags, "set": untuned}, *OF_A_PROTOCOL, *PLACE)
    operator = result.model_uri if result.best_spec else str(result.operator_file)
    steps = [_ui(flags), ["freqdiff", "train", *shared, "--operator", operator, "--out", "model"]]
    return "\n".join(
        [*lines, "", "Next", *(f"  {shlex.join(step)}" for step in steps), *_more_seeds(result.duels[:1])]
    )


def of_comparison(result: Result, flags: Flags) -> str:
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
    evaluate = ["freqdiff", "evaluate", model, *typed_again(flags, "dataset", "data_dir")]
    downloaded_to_head = flags.get("relay") and not Path(flags["dataset"]).exists()
    steps = [sample] if downloaded_to_head else [sample, evaluate]
    return "\n".join([of_evaluation(result, flags), "", "Next", *(f"  {shlex.join(step)}" for step in steps)])


def of_inspection(result: Inspection, flags: Flags) -> str:
    snr_profile = result.snr_profile
    rings = list(zip(result.radii, result.power, snr_profile.drowns_at, snr_profile.final_snr, strict=True))
    # The rings shown are evenly spaced in log radius, because the power roughly follows a power law.
    shown = sorted({0, *(round((len(rings) - 1) ** (n / RINGS_SHOWN)) for n in range(RINGS_SHOWN + 1))})
    rows = [["radius", "power", "drowns at t", "SNR at T"]] + [
        [f"{radius:.3f}", f"{power:.3g}", "never" if t is None else str(t), f"{snr:.2g}"]
        for radius, power, t, snr in (rings[index] for index in shown if index < len(rings))
    ]
    slope = "" if result.slope is None else f" Power goes as ‖f‖^{result.slope:.2f}."
    lines = ["", f"The spectrum, under {result.operator}.{slope}", *_table(rows)]
    lines.append(f"The most signal left at T is an SNR of {snr_profile.worst_final_snr:.2g}.")
    if snr_profile.worst_final_snr > 1:
        lines[-1] += " That survives: the sampler's start, not the model, draws it."
    lines += ["", "Bands of excess power" if result.bands else "No narrow band has excess power."]
    lines += [f"  {e.band}  {e.ratio:,.0f} times the power around it" for e in result.bands]
    if result.may_be_shrunk:
        lines.append("Shrinking images hides fine patterns. If yours are larger, add --set data.crop=true.")
    lines += ["", f"Suggested for recipe {result.recipe}. A search tries its family's first."]
    lines += [f"  {operator}" for operator in result.suggestions]
    lines += ["", f"Check that these are your images: {result.contact_sheet}"]
    lines += [f"Figure: {Path(flags['out'], 'inspection.png')}"] if flags.get("out") else []
    omit = {"omit": result.omit} if result.omit else {}
    search = ["freqdiff", "search", *typed_again({**flags, **omit}, *OF_A_PROTOCOL)]
    return "\n".join([*lines, "", "Next", f"  {shlex.join(search)}"])


def of_pipeline(out: Path) -> str:
    index = json.loads((out.expanduser() / "model_index.json").read_text())
    if steps := index.get("_num_inference_steps"):
        return (
            f"Wrote {out}, which needs only diffusers. Sample it as it was scored with\n"
            f"  diffusers.DiffusionPipeline.from_pretrained({str(out)!r})(num_inference_steps={steps})"
        )
    load = f"diffusers.DiffusionPipeline.from_pretrained({str(out)!r}, trust_remote_code=True)"
    return f"Wrote {out}. Load it with\n  {load}"


def of_reproduction(result: Reproduction, flags: Flags) -> str:
    return f"\n{result.markdown}\nFiles: {result.folder}\n\nNext\n  {shlex.join(_ui(flags))}"


def of_fetch(result: Fetch, flags: Flags) -> str:
    return f"Copy {result.to} to the other machine, and pass it there as --data-dir."


def of_export(name: str, finished: bool, out: Path) -> str:
    state = "" if finished else " It is unfinished, and has no verdict yet."
    return f"Exported {name} to {out}.{state}\n\nNext\n  {shlex.join(_ui({'home': out, 'local': True}))}"


def of_list(jobs: Sequence[Listed], home: Path) -> str:
    if not jobs:
        return f"There is no search in {home} yet."
    rows = [["name", "changed", "verdict", "operator", "against", "change"]]
    for job in jobs:
        tests = [[t.verdict, t.operator, t.against, t.change] for t in job.comparisons]
        first, *others = tests or [[job.state, job.trained, "", ""]]
        rows += [[job.name, job.changed[:16].replace("T", " "), *first], *(["", "", *row] for row in others)]
    return "\n".join(line[2:] for line in _table(rows))


def of_links(links: Mapping[str, str]) -> str:
    return "\n".join(f"{title}: {address}" for title, address in links.items())


def _verdict(result: Result) -> list[str]:
    from freqdiff.report import words

    measured = [words.measured(result, "test")] if result.duels else []
    sentences = [f"  {line}" for line in words.verdict_lines(result)]
    return [
        "",
        f"Verdict at {result.protocol.budget}",
        *sentences,
        *measured,
        f"Report: {result.report}",
    ]


def _more_seeds(duels: Sequence[Comparison], flag: str = "--set confirm.seeds=") -> list[str]:
    counts = [count for comparison in duels if (count := comparison.seeds_to_settle)]
    return [f"  the same command with {flag}{max(counts)}, which runs only the new seeds"] if counts else []


def _ui(flags: Flags) -> list[str]:
    return ["freqdiff", "ui", *typed_again(flags, "home", *PLACE)]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
