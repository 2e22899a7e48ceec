"""A run: one operator trained on one seed, with all that is known of it so far."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from freqdiff.noise.operator import Operator

Role = Literal["trial", "control", "confirm", "train"]
State = Literal["running", "complete", "diverged", "failed"]


@dataclass(frozen=True)
class Run:
    name: str
    role: Role
    group: str  # the space that proposed it
    number: int  # counts the runs of its role, or a confirmed operator's seeds
    spec: str  # the operator, as `--operator` takes it
    seed: int
    state: State = "running"
    step: int = 0
    seconds: float = 0.0
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    error: str = ""

    @property
    def operator(self) -> "Operator":
        from freqdiff.noise.forms import parse_operator  # processes that only pass runs on need no torch

        return parse_operator(self.spec)

    @property
    def split(self) -> str:
        """What it is scored against. Only confirmation sees the test images."""
        return "test" if self.role == "confirm" else "validation"

    @property
    def settled(self) -> bool:
        """Whether running it again would change nothing. A failure may have been the machine's fault."""
        return self.state in ("complete", "diverged")

    def score(self, metric: str) -> float | None:
        """The final value, which only a complete run has."""
        return self.curves[metric][-1][1] if self.state == "complete" else None


@dataclass(frozen=True)
class Report:
    """The whole run so far, so that a listener who misses one report loses nothing."""

    run: Run
    samples_png: bytes | None = None
    weights: bytes | None = None  # as safetensors, at the end of a run that trains a final model
