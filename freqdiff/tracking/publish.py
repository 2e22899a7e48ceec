"""Publishing a result in MLflow: the parent run's summary, and the best operators in the registry."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from freqdiff.files import digest
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import OPERATOR_FILE, operator_text
from freqdiff.report import words
from freqdiff.report.page import VERDICT_FILE, verdict_json
from freqdiff.report.plots import weights_png
from freqdiff.report.result import INCUMBENT_TITLE, Result
from freqdiff.report.tables import Sheet
from freqdiff.tracking.descriptions import bold, table, text
from freqdiff.tracking.ledger import NOTE_TAG, Look, Summary
from freqdiff.tracking.mirror import Mirror
from freqdiff.tracking.recorder import Recorder
from freqdiff.tracking.registry import (
    BASELINE,
    BASELINE_VERSION,
    BEST,
    CANDIDATE,
    CHOSEN_TAG,
    DISPLACED_TAG,
    ORIGIN_TAG,
    TESTS_TAG,
    add_loading_lines,
    back_up,
    create_version,
    folder_of,
    operator_of,
    restore,
)
from freqdiff.tracking.store import unless_missing
from freqdiff.training.records import WHITE, Run, spec_among

BASELINE_TEXT = "`best` stays on the baseline until an operator beats it."
# These are the verdicts of a candidate that beat the baseline, but not the incumbent.
LOST, LEVEL = "lost_to_best", "not_above_best"


def summary_of(result: Result) -> Summary:
    headline, lines = words.headline(result), words.evidence(result)
    summary = Summary(tags={NOTE_TAG: f"{bold(headline)}\n\n{_paragraphs(result, lines)}"})
    if result.trials:
        shown = result.candidate_spec
        summary.tags |= {"candidate": shown, "verdict": _standing(result), CHOSEN_TAG: result.best_origin}
        baseline = WHITE if result.baseline_spec == WHITE else "baseline"
        for spec, title in (shown, "candidate"), (result.baseline_spec, baseline):
            if (mean := _test_mean(result, spec)) is not None:
                summary.metrics[f"{title}_test_{result.metric}"] = mean
    else:
        shown = (best := words.best_challenger(result)).challenger.operator
        summary.tags |= {"operator": shown, "verdict": best.verdict}
    if (mean := _test_mean(result, shown)) is not None:
        summary.metrics[f"test_{result.metric}"] = mean
    trials = [(run.name, run.state) for run in result.trials]
    edition = digest(
        result.candidate_spec, result.chosen_spec, trials, verdict_json(result), result.best_origin
    )
    return replace(summary, edition=edition)


def summary_of_experiment(
    title: str, sheets: Sequence[Sheet], notes: Sequence[str], runs: Sequence[Run]
) -> Summary:
    """Summarise an experiment. Its row shows the operator with the lowest FID, if all share one condition."""
    tables = [f"{bold(sheet.heading)}\n\n{table(*sheet.texts())}" for sheet in sheets if sheet.heading]
    note = "\n\n".join([bold(title), *tables, *map(text, notes)])
    summary = Summary(digest(note), {NOTE_TAG: note})
    scores = {run.spec: [other.fid for other in runs if other.spec == run.spec] for run in runs}
    means = {spec: fmean(fids) for spec, fids in scores.items() if None not in fids}
    if means and len({run.group for run in runs}) == 1:
        summary.tags["operator"] = best = min(means, key=means.__getitem__)
        summary.metrics["test_fid"] = means[best]
    return summary


class Registration:
    """Enters a search's candidate in its protocol's registered model, unless the server is unreachable."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder, self.store, self.ledger, self.name = recorder, recorder.store, recorder.ledger, name
        self.look: Look | None = None

    def number(self, look: Look) -> None:
        """Give a look its place among the model's tests, which share one error rate."""
        self.look = look
        self._when_connected(self._number_looks)
        # The test counts even if this search never ends and its cluster is lost.
        self._when_connected(lambda: back_up(self.mirror, self.name))

    def name_incumbent(self, result: Result) -> dict[str, Operator]:
        """Return the incumbent by its spec if the winner has yet to meet it, and note it in the look."""

        def unmet() -> dict[str, Operator]:
            spec, operator = self._described(self._incumbent(result), result)
            if not (self.look and self._must_meet(spec, result)):
                return {}
            self.look.holder = spec
            self.ledger.save()
            return {spec: operator}

        return self._when_connected(unmet) or {}

    def enter(self, result: Result) -> Result | None:
        """Register the candidate, and return `result` with the model's `best`, or None to confirm again.

        Confirmation must be repeated if another search has taken `best` meanwhile, or if the look was judged
        while the registry was unreachable, at an error rate that another test has since spent.
        """

        def settle() -> Result | Literal[False]:
            if self._number_looks():
                return False
            incumbent = self._incumbent(result)
            spec, operator = self._described(incumbent, result)
            # A winner that had no time to meet the incumbent is entered when the search goes on.
            if (unmet := self._must_meet(spec, result)) and INCUMBENT_TITLE not in result.skipped:
                return False
            if not unmet and not self._is_settled(result):
                incumbent = self._move_aliases(result, incumbent, spec)
                spec, operator = self._described(incumbent, result)
            add_loading_lines(self.client, self.name, self.store)
            back_up(self.mirror, self.name)
            return replace(
                result,
                best_spec=spec,
                best_origin=incumbent.tags.get(ORIGIN_TAG, ""),
                operators={**result.operators, spec: result.protocol.recorded(operator)},
            )

        settled = self._when_connected(settle)
        return result if settled is None else settled or None

    def _when_connected[Value](self, action: Callable[[], Value]) -> Value | None:
        def connected(mirror: Mirror) -> Value:
            self.mirror, self.client = mirror, mirror.client
            with self.store.lock():
                restore(mirror, self.name, self.store)
                if not unless_missing(self.client.get_registered_model, self.name):
                    # The list of models shows the tags in this order.
                    self.client.create_registered_model(
                        self.name, {BEST: "none yet", "dataset": self.ledger.subject}
                    )
                return action()

        return self.recorder.when_caught_up(connected)

    def _number_looks(self) -> bool:
        """Number the looks from the registry. Return whether this look's number, and error rate, changed."""
        if not self.look:
            return False
        before = self.look.number
        tests = json.loads(self.client.get_registered_model(self.name).tags.get(TESTS_TAG, "{}"))
        self.ledger.number_looks(tests)
        self.client.set_registered_model_tag(self.name, TESTS_TAG, json.dumps(tests))
        self.ledger.save()
        return self.look.number != before

    def _must_meet(self, incumbent: str, result: Result) -> bool:
        unmet = incumbent != result.candidate_spec and not result.comparison_with(incumbent)
        return result.verdict == "better" and unmet and not self._is_settled(result)

    def _is_settled(self, result: Result) -> bool:
        version = self._existing(result.candidate_spec, result)
        return bool(version) and "settled" in version.tags

    def _move_aliases(self, result: Result, incumbent: Any, incumbent_spec: str) -> Any:
        """Point `candidate` at the candidate, update `best`, and return the version that holds `best`."""
        client, name, candidate = self.client, self.name, result.candidate_spec
        version = self._existing(candidate, result) or self._create(candidate, result)
        client.set_registered_model_alias(name, CANDIDATE, version.version)
        holds_best, met = incumbent_spec == candidate, result.comparison_with(incumbent_spec)
        displaced = incumbent.tags.get(DISPLACED_TAG, BASELINE_VERSION) if holds_best else incumbent.version
        if result.verdict == "better" and (met is None or met.verdict == "better"):
            client.set_model_version_tag(name, version.version, DISPLACED_TAG, displaced)
            incumbent = version
        elif result.verdict == "worse" and holds_best:  # More seeds overturned the candidate's earlier win.
            incumbent = client.get_model_version(name, displaced)
        client.set_registered_model_alias(name, BEST, incumbent.version)
        # The model's page shows the incumbent, so that the answer is there without opening a version.
        evidence = (incumbent.description or "").partition("\n\n")[2]
        client.update_registered_model(name, f"{bold(_advice(incumbent.tags, result))}\n\n{evidence}")
        client.set_registered_model_tag(name, BEST, incumbent.tags["operator"])
        client.set_model_version_tag(name, version.version, "settled", "yes")
        return incumbent

    def _incumbent(self, result: Result) -> Any:
        if BEST not in self.client.get_registered_model(self.name).aliases:
            first = self._existing(result.baseline_spec, result) or self._create(result.baseline_spec, result)
            self.client.set_registered_model_alias(self.name, BEST, first.version)
        return self.client.get_model_version_by_alias(self.name, BEST)

    def _described(self, version: Any, result: Result) -> tuple[str, Operator]:
        operator = operator_of(self.client, version, self.store)
        return spec_among(operator, result.protocol.size, result.operators), operator

    def _origin(self, spec: str, result: Result) -> str:
        return digest(self.ledger.id, spec, result.duels[0].seeds if result.duels else 0, result.verdict)[:16]

    def _existing(self, spec: str, result: Result) -> Any:
        found = self.client.search_model_versions(f"tags.`{ORIGIN_TAG}` = '{self._origin(spec, result)}'")
        return found[0] if found else None

    def _create(self, spec: str, result: Result) -> Any:
        operator, origin, run_id = result.operators[spec], self._origin(spec, result), self.mirror.parent_id
        files = {
            OPERATOR_FILE: operator_text(operator).encode(),
            VERDICT_FILE: json.dumps(verdict_json(result), indent=1).encode(),
            "weights.png": weights_png(operator, result.protocol.size),
        }
        if spec in result.samples:
            files["samples.png"] = result.samples[spec].read_bytes()
        self.mirror.log_files(run_id, files, folder := folder_of(origin))

        verdict = BASELINE if spec == result.baseline_spec else _standing(result)
        tags = {"operator": spec, "verdict": verdict, "search": result.name, ORIGIN_TAG: origin}
        tags["protocol"] = json.dumps(result.protocol.as_json())
        if (mean := _test_mean(result, spec)) is not None:
            tags[f"test_{result.metric}"] = words.figure(mean)
        headline = bold(_version_headline(spec, verdict, result))
        evidence = BASELINE_TEXT if verdict == BASELINE else _paragraphs(result, words.evidence(result))
        pictures = " ".join(_picture(f"{folder}/{name}") for name in files if name.endswith(".png"))
        number = create_version(
            self.client, self.name, 1, run_id, tags, f"{headline}\n\n{evidence}\n\n{pictures}"
        )
        return self.client.get_model_version(self.name, number)


def _standing(result: Result) -> str:
    """Return the candidate's verdict, which is `better` only if it also beat any incumbent that it met."""
    met = next((comparison for comparison in result.duels if comparison.rival_title == INCUMBENT_TITLE), None)
    if result.verdict != "better" or not met or met.verdict == "better":
        return result.verdict
    return LOST if met.verdict == "worse" else LEVEL


def _version_headline(spec: str, verdict: str, result: Result) -> str:
    if verdict == BASELINE:
        return f"{spec} is the baseline."
    title = result.baseline_title
    outcomes = {
        "better": f"beat {title}, and became @{BEST}",
        LOST: f"beat {title}, but lost to @{BEST}: train with that",
        LEVEL: f"beat {title}, but not @{BEST}: train with that",
        "worse": f"is worse than {title}: train with @{BEST}",
    }
    return f"{spec} {outcomes.get(verdict, f'has not been shown to beat {title}: train with @{BEST}')}."


def _advice(tags: Mapping[str, str], result: Result) -> str:
    """Return the first line of the model's page, given the tags of the version that holds `best`."""
    scope = f"for {result.protocol.subject} at {result.protocol.budget}"
    if tags["verdict"] == BASELINE:
        return f"Keep to {tags['operator']}: no operator has beaten it {scope}."
    return f"Train with {tags['operator']}: it is the best operator {scope}."


def _test_mean(result: Result, spec: str) -> float | None:
    return next((side.mean for side in result.sides if side.operator == spec), None)


def _paragraphs(result: Result, lines: list[str]) -> str:
    measured = [words.measured(result, "test")] if result.duels else []
    return "\n\n".join(map(text, lines + measured))


def _picture(path: str) -> str:
    """Return a Markdown picture of an artifact. `linked_to` fills in the run's id later."""
    return f"![{Path(path).stem}](get-artifact?run_uuid=&path={path})"
