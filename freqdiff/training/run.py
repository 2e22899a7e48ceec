"""A run: one operator trained on one seed, with all that is known of it so far."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from freqdiff.user_code import names_a_file

if TYPE_CHECKING:
    from freqdiff.noise.operator import Operator

Role = Literal["trial", "control", "confirm", "train"]
State = Literal["running", "complete", "diverged", "failed"]


@dataclass(frozen=True)
class Run:
    name: str
    role: Role
    group: str  # the space that proposed it, or an experiment's condition
    number: int  # counts the runs of its role, or a confirmed operator's seeds
    spec: str  # the operator, as `--operator` takes it
    seed: int
    state: State = "running"
    step: int = 0
    seconds: float = 0.0
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    error: str = ""
    saved: str = field(default="", repr=False)  # the operator's JSON, where `spec` cannot hold its table

    @property
    def operator(self) -> "Operator":
        return _operator(self.spec, self.saved)

    @property
    def title(self) -> str:
        condition = f", {self.group}" * (self.role == "confirm" and bool(self.group))
        return f"{self.role} {self.number}: {self.spec}{condition}"

    @property
    def split(self) -> str:
        """What it is scored against. Only confirmation sees the test images."""
        return "test" if self.role == "confirm" else "validation"

    @property
    def settled(self) -> bool:
        """Whether running it again would change nothing. A failure may have been the machine's fault."""
        return self.state in ("complete", "diverged")

    @property
    def exploratory(self) -> bool:
        """Whether its operator is a guess, which may be one that the training cannot take."""
        return self.role in ("trial", "control") and self.spec != "white"

    def score(self, metric: str) -> float | None:
        """The final value, which only a complete run has."""
        return self.curves[metric][-1][1] if self.state == "complete" else None


@dataclass(frozen=True)
class WrittenFile:
    """What a user's objective wrote on a node that shares no folder with the driver."""

    path: Path  # the node's name, and then the path that the objective used
    content: bytes


@dataclass(frozen=True)
class Report:
    """The whole run so far, so that a listener who misses one report loses nothing."""

    run: Run
    samples_png: bytes | None = None
    weights: bytes | None = None  # as safetensors, at the end of a run that trains a final model
    file: WrittenFile | None = None


def saved_form(operator: "Operator") -> str:
    from freqdiff.noise.forms import operator_json

    return json.dumps(operator_json(replace(operator, recipe=None))) if operator.table else ""


def spec_among(operator: "Operator", size: tuple[int, int] | None, named: Mapping[str, "Operator"]) -> str:
    """Its text, marked if that already names another table, such as an earlier edit of one function."""
    spec = operator.text_at(size)
    return (
        f"{spec} #{operator.table.fingerprint}"
        if operator.table and named.get(spec, operator) != operator
        else spec
    )


@lru_cache(maxsize=64)
def _operator(spec: str, saved: str) -> "Operator":
    from freqdiff.noise import forms  # processes that only pass runs on need no torch

    if saved or names_a_file(spec):  # a stored run never runs a file that it names
        return forms.operator_from_json(json.loads(saved or "{}"))
    return forms.parse_operator(spec)
