"""Publishing a result in MLflow: the parent run's summary, and the best operators in the registry."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from freqdiff.files import digest
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import OPERATOR_FILE, operator_text
from freqdiff.report import words
from freqdiff.report.page import OVERVIEW_FILE, VERDICT_FILE, verdict_json
from freqdiff.report.plots import weights_png
from freqdiff.report.result import INCUMBENT_TITLE, Result
from freqdiff.tracking.ledger import Look, Summary
from freqdiff.tracking.mirror import NOTE_TAG, Mirror, Recorder
from freqdiff.tracking.registry import (
    BASELINE,
    BASELINE_VERSION,
    BEST,
    CANDIDATE,
    DISPLACED_TAG,
    ORIGIN_TAG,
    TESTS_TAG,
    back_up,
    create_version,
    folder_of,
    operator_of,
    restore,
)
from freqdiff.tracking.store import unless_missing
from freqdiff.training.records import WHITE, spec_among

Value = TypeVar("Value")
BASELINE_TEXT = "The baseline: `best` stays here until an operator beats it."


def summary_of(result: Result) -> Summary:
    trials = [(run.name, run.state) for run in result.trials]
    summary = Summary(digest(result.candidate_spec, result.chosen_spec, trials, verdict_json(result)))
    if result.trials:
        summary.tags = {"candidate": result.candidate_spec, "verdict": result.verdict}
        baseline = WHITE if result.baseline_spec == WHITE else "baseline"
        for spec, title in (result.candidate_spec, "candidate"), (result.baseline_spec, baseline):
            if (mean := _test_mean(result, spec)) is not None:
                summary.metrics[f"{title}_test_{result.metric}"] = mean
    summary.tags[NOTE_TAG] = f"{_text(result, words.verdict_lines(result))}\n\n{_picture(OVERVIEW_FILE)}"
    return summary


def summary_of_experiment(markdown: str, figures: Sequence[str]) -> Summary:
    pictures = " ".join(_picture(f"{stem}.png") for stem in figures)
    return Summary(digest(markdown), {NOTE_TAG: f"{pictures}\n\n{markdown}"})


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
                spec, operator = self._described(self._move_aliases(result, incumbent, spec), result)
            back_up(self.mirror, self.name)
            return replace(
                result,
                best_spec=spec,
                operators={**result.operators, spec: result.protocol.recorded(operator)},
            )

        settled = self._when_connected(settle)
        return result if settled is None else settled or None

    def _when_connected(self, action: Callable[[], Value]) -> Value | None:
        def connected(mirror: Mirror) -> Value:
            self.mirror, self.client = mirror, mirror.client
            with self.store.lock():
                restore(mirror, self.name, self.store)
                if not unless_missing(self.client.get_registered_model, self.name):
                    self.client.create_registered_model(self.name, {"dataset": self.ledger.subject})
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
        heading = f"Best operator for {words.plain(result.protocol.subject)} at {result.protocol.budget}:"
        client.update_registered_model(name, f"{heading} {incumbent.description}")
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

        verdict = BASELINE if spec == result.baseline_spec else result.verdict
        tags = {"operator": spec, "verdict": verdict, "search": result.name, ORIGIN_TAG: origin}
        tags["protocol"] = json.dumps(result.protocol.as_json())
        if (mean := _test_mean(result, spec)) is not None:
            tags[f"test_{result.metric}"] = words.figure(mean)
        text = BASELINE_TEXT if verdict == BASELINE else _text(result, words.evidence(result))
        pictures = " ".join(_picture(f"{folder}/{name}") for name in files if name.endswith(".png"))
        number = create_version(self.client, self.name, 1, run_id, tags, f"`{spec}`\n\n{text}\n\n{pictures}")
        return self.client.get_model_version(self.name, number)


def _test_mean(result: Result, spec: str) -> float | None:
    return next((side.mean for side in result.sides if side.operator == spec), None)


def _text(result: Result, lines: list[str]) -> str:
    measured = [words.measured(result, "test")] if result.duels else []
    return "\n\n".join(lines + measured)


def _picture(path: str) -> str:
    """Return a Markdown picture of an artifact. `linked_to` fills in the run's id later."""
    return f"![{Path(path).stem}](get-artifact?run_uuid=&path={path})"
