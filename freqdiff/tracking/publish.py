"""Findings in MLflow: the parent run's report, and the best operators in the registry."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from freqdiff.files import digest
from freqdiff.noise.forms import OPERATOR_FILE, write_operator
from freqdiff.noise.operator import Operator
from freqdiff.report import words
from freqdiff.report.findings import WHITE, Findings
from freqdiff.report.page import OVERVIEW_FILE, VERDICT_FILE, verdict_json
from freqdiff.report.plots import weights_png
from freqdiff.tracking.backup import (
    DISPLACED_TAG,
    ORIGIN_TAG,
    TESTS_TAG,
    WHITE_VERSION,
    back_up,
    folder_of,
    restore,
)
from freqdiff.tracking.ledger import Look, Summary
from freqdiff.tracking.mirror import NOTE_TAG, Mirror
from freqdiff.tracking.registry import BEST, CANDIDATE, operator_of
from freqdiff.tracking.store import Store, linked_to, unless_missing
from freqdiff.training.run import spec_among

BASELINE_TEXT = "The baseline: `best` stays white noise until an operator beats it."


@dataclass(frozen=True)
class Standing:
    best: str
    operator: Operator
    must_meet_best: bool = False  # the candidate beat white noise, but has not yet met this holder
    renumbered: bool = False  # it was judged while the registry was away, at an error rate already spent


def summary_of(findings: Findings) -> Summary:
    trials = [(run.name, run.state) for run in findings.trials]
    summary = Summary(digest(findings.candidate, findings.chosen, trials, verdict_json(findings)))
    if findings.trials:
        summary.tags = {"candidate": findings.candidate, "verdict": findings.verdict}
        for spec, title in (findings.candidate, "candidate"), (WHITE, "white"):
            if (mean := _test_mean(findings, spec)) is not None:
                summary.metrics[f"{title}_test_{findings.metric}"] = mean
    summary.tags[NOTE_TAG] = f"{_text(findings, words.verdict_lines(findings))}\n\n{_picture(OVERVIEW_FILE)}"
    return summary


def summary_of_experiment(markdown: str, figures: Sequence[str]) -> Summary:
    pictures = " ".join(_picture(f"{stem}.png") for stem in figures)
    return Summary(digest(markdown), {NOTE_TAG: f"{pictures}\n\n{markdown}"})


def enter_look(mirror: Mirror, store: Store, name: str, look: Look) -> bool:
    """Give a look its place among the tests of the registered model `name`, which share one error rate.

    Returns whether that changed its number, and with it the error rate that it may spend.
    """
    ledger, before = mirror.ledger, look.number
    with store.lock():
        tests = json.loads(_registered_model(mirror, store, name).tags.get(TESTS_TAG, "{}"))
        ledger.number_looks(tests)
        mirror.client.set_registered_model_tag(name, TESTS_TAG, json.dumps(tests))
        ledger.save()
    return look.number != before


class Registration:
    """Enters a search's candidate in its protocol's registered model."""

    def __init__(self, findings: Findings, store: Store, look: Look | None) -> None:
        self.findings, self.store, self.look, self.name = findings, store, look, findings.protocol.name

    def settle(self, mirror: Mirror) -> Standing:
        self.mirror, self.client = mirror, mirror.client
        with self.store.lock():
            renumbered = self.look and enter_look(mirror, self.store, self.name, self.look)
            standing = (
                replace(self._standing(self._holder()), renumbered=True) if renumbered else self._enter()
            )
            back_up(mirror, self.name)
        return standing

    def _enter(self) -> Standing:
        holder = self._holder()
        findings, standing = self.findings, self._standing(holder)
        best = standing.best
        version = self._existing(self._origin(findings.candidate))
        if version and "settled" in version.tags:
            return standing
        duel = findings.duel_with(best)
        if findings.verdict == "better" and duel is None and best != findings.candidate:
            return replace(standing, must_meet_best=True)
        version = version or self._create(findings.candidate)
        self.client.set_registered_model_alias(self.name, CANDIDATE, version.version)
        if findings.verdict == "better" and (duel is None or duel.verdict == "better"):
            displaced = (
                holder.tags.get(DISPLACED_TAG, WHITE_VERSION)
                if best == findings.candidate
                else holder.version
            )
            self.client.set_model_version_tag(self.name, version.version, DISPLACED_TAG, displaced)
            holder = version
        elif findings.verdict == "worse" and best == findings.candidate:  # more seeds overturned its win
            holder = self.client.get_model_version(self.name, holder.tags.get(DISPLACED_TAG, WHITE_VERSION))
        self.client.set_registered_model_alias(self.name, BEST, holder.version)
        self._describe_model(holder)
        self.client.set_model_version_tag(self.name, version.version, "settled", "yes")
        return self._standing(holder)

    def _standing(self, holder: Any) -> Standing:
        operator = operator_of(self.client, holder, self.store)
        return Standing(spec_among(operator, None, self.findings.operators), operator)

    def _holder(self) -> Any:
        if BEST not in _registered_model(self.mirror, self.store, self.name).aliases:
            white = self._existing(self._origin(WHITE)) or self._create(WHITE)
            self.client.set_registered_model_alias(self.name, BEST, white.version)
        return self.client.get_model_version_by_alias(self.name, BEST)

    def _origin(self, spec: str) -> str:
        seeds = self.findings.duels[0].seeds if self.findings.duels else 0
        return digest(self.mirror.ledger.id, spec, seeds, self.findings.verdict)[:16]

    def _existing(self, origin: str) -> Any:
        found = self.client.search_model_versions(f"tags.`{ORIGIN_TAG}` = '{origin}'")
        return found[0] if found else None

    def _create(self, spec: str) -> Any:
        findings, run_id = self.findings, self.mirror.parent_id
        folder = folder_of(self._origin(spec))
        with tempfile.TemporaryDirectory() as scratch:
            write_operator(findings.operators[spec], Path(scratch, OPERATOR_FILE))
            files = {OPERATOR_FILE: Path(scratch, OPERATOR_FILE).read_bytes()}
        files[VERDICT_FILE] = json.dumps(verdict_json(findings), indent=1).encode()
        files["weights.png"] = weights_png(findings.operators[spec], findings.protocol.size)
        if spec in findings.samples:
            files["samples.png"] = findings.samples[spec].read_bytes()
        self.mirror.log_files(run_id, files, folder)

        verdict = "baseline" if spec == WHITE else findings.verdict
        tags = {"operator": spec, "verdict": verdict, "search": findings.name, ORIGIN_TAG: self._origin(spec)}
        tags["protocol"] = json.dumps(findings.protocol.as_json())
        if (mean := _test_mean(findings, spec)) is not None:
            tags[f"test_{findings.metric}"] = words.figure(mean)
        text = BASELINE_TEXT if spec == WHITE else _text(findings, words.evidence(findings))
        pictures = " ".join(_picture(f"{folder}/{name}") for name in files if name.endswith(".png"))
        description = linked_to(run_id, f"`{spec}`\n\n{text}\n\n{pictures}")
        return self.client.create_model_version(
            self.name, f"runs:/{run_id}/{folder}", run_id, tags, description=description
        )

    def _describe_model(self, holder: Any) -> None:
        """The model's page shows the holder, so the answer is there without opening a version."""
        data = words.plain(self.findings.protocol.subject)
        heading = f"Best operator for {data} at {self.findings.protocol.budget}:"
        self.client.update_registered_model(self.name, f"{heading} {holder.description}")
        self.client.set_registered_model_tag(self.name, BEST, holder.tags["operator"])


def _registered_model(mirror: Mirror, store: Store, name: str) -> Any:
    restore(mirror, name, store)
    found = unless_missing(mirror.client.get_registered_model, name)
    return found or mirror.client.create_registered_model(name, {"dataset": mirror.ledger.subject})


def _test_mean(findings: Findings, spec: str) -> float | None:
    return next((side.mean for side in findings.sides if side.spec == spec), None)


def _text(findings: Findings, lines: list[str]) -> str:
    measured = [words.measured(findings, "test")] if findings.duels else []
    return "\n\n".join(lines + measured)


def _picture(path: str) -> str:
    """`linked_to` fills in the run."""
    return f"![{Path(path).stem}](get-artifact?run_uuid=&path={path})"
