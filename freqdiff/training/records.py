"""The record of a run (one operator trained on one seed), its reports, and the derivation of seeds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from freqdiff.files import digest
from freqdiff.noise.families import White
from freqdiff.noise.operator import Operator
from freqdiff.noise.serialization import operator_from_json, operator_json, parse_operator
from freqdiff.user_code import names_a_file

Role = Literal["trial", "control", "confirm", "train"]
State = Literal["running", "complete", "diverged", "failed"]
STORED = "name", "role", "group", "number", "seed", "state", "step", "seconds", "curves", "error"
WHITE = str(White())


@dataclass(frozen=True)
class Run:
    name: str
    role: Role
    group: str  # the search space that proposed the run, or an experiment's condition
    number: int  # its index among the runs of its role, or among a confirmed operator's seeds
    operator: Operator
    seed: int
    state: State = "running"
    step: int = 0
    seconds: float = 0.0
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict, repr=False)
    error: str = ""
    alias: str = field(default="", repr=False)  # the spec to use if the operator's own text is ambiguous
    metric: str = field(default="fid", repr=False)  # the metric that the search minimises

    @cached_property
    def spec(self) -> str:
        """Return the text that identifies the operator in a job's tables and results."""
        return self.alias or str(self.operator)

    @property
    def title(self) -> str:
        condition = f", {self.group}" if self.role == "confirm" and self.group else ""
        return f"{self.role} {self.number}: {self.spec}{condition}"

    @property
    def split(self) -> str:
        """Return the split that the run is scored against. Only confirmation sees the test images."""
        return "test" if self.role == "confirm" else "validation"

    @property
    def settled(self) -> bool:
        """Return whether a rerun would change nothing. A failure may have been the machine's fault."""
        return self.state in ("complete", "diverged")

    @property
    def exploratory(self) -> bool:
        """Return whether the operator is a search's guess, which the training may be unable to use."""
        return self.role == "control" or (self.role == "trial" and self.number > 0)

    def final(self, metric: str) -> float | None:
        """Return the last value of the metric's curve, or None unless the run is complete and has one."""
        return self.curves[metric][-1][1] if self.state == "complete" and metric in self.curves else None

    fid = property(lambda run: run.final("fid"))
    kid = property(lambda run: run.final("kid"))
    score = property(lambda run: run.final(run.metric))

    def as_stored(self) -> dict[str, Any]:
        """Return the run for storage. The operator is text, plus JSON if it has a table of weights."""
        saved = json.dumps(operator_json(replace(self.operator, recipe=None))) if self.operator.table else ""
        return {name: getattr(self, name) for name in STORED} | {"spec": self.spec, "saved": saved}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        spec, saved = stored["spec"], stored.get("saved")
        # A spec that names a file is never parsed, because parsing would run that file.
        from_json = saved or names_a_file(spec)
        operator = operator_from_json(json.loads(saved or "{}")) if from_json else parse_operator(spec)
        values = {name: stored[name] for name in STORED}
        values["curves"] = {name: list(map(tuple, curve)) for name, curve in stored["curves"].items()}
        return cls(**values, operator=operator, alias="" if spec == str(operator) else spec)


@dataclass(frozen=True)
class WrittenFile:
    """A file that a user's objective wrote on a node that shares no folder with the driver."""

    path: Path  # the node's name, and then the path that the objective used
    content: bytes


@dataclass(frozen=True)
class Report:
    """A progress report. It holds the whole run so far, so a listener that misses one loses nothing."""

    run: Run
    samples_png: bytes | None = None
    weights: bytes | None = None  # as safetensors, at the end of a run that trains a final model
    file: WrittenFile | None = None


def spec_among(operator: Operator, size: tuple[int, int] | None, named: Mapping[str, Operator]) -> str:
    """Return the operator's spec, with a fingerprint added if `named` has another table under that spec.

    That happens, for example, after the user edits the function that computes the table.
    """
    spec = operator.text_at(size)
    return (
        f"{spec} #{operator.table.fingerprint}"
        if operator.table and named.get(spec, operator) != operator
        else spec
    )


def derive_seed(*parts: object) -> int:
    # torch's CPU generator reads only a seed's low 32 bits, which a hash mixes as well as the rest.
    return int(digest(*parts)[:13], 16)
