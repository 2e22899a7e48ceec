"""Search spaces: which operators of a family may be tried."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from freqdiff.errors import InputError, unknown
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.forms import build_operator, check_names
from freqdiff.noise.operator import Operator
from freqdiff.schema import Section, read_yaml

AUTO = "auto"
Number = Annotated[float, Field(strict=True)]
FORMS = "a number, {low: A, high: B}, {low: A, high: B, log: true}, {choices: [A, B]} or {same_as: NAME}"


class Range(Section):
    low: Number
    high: Number
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError(
                f"low ({self.low:g}) must be below high ({self.high:g}); one number fixes a value."
            )
        if self.log and self.low <= 0:
            raise ValueError(f"a log scale needs low above 0, not {self.low:g}.")
        return self

    def at(self, position: float) -> float:
        if self.log:
            return self.tidy(self.low * (self.high / self.low) ** position)
        return self.tidy(self.low + position * (self.high - self.low))

    def position(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def tidy(self, value: float) -> float:
        """Rounded to about 1 % of the range, so that the operator we print is the one we trained."""
        width = min(self.high - self.low, value) if self.log else self.high - self.low
        return min(max(round(value, 2 - math.floor(math.log10(width))), self.low), self.high)


class Choice(Section):
    choices: list[Number] = Field(min_length=1)

    @property
    def values(self) -> list[float]:
        return sorted(set(self.choices))

    def at(self, position: float) -> float:
        return self.values[min(int(position * len(self.values)), len(self.values) - 1)]

    def position(self, value: float) -> float:
        return (self.values.index(value) + 0.5) / len(self.values)


class _Tie(Section):
    same_as: str


class _SpaceFile(Section):
    family: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Space:
    name: str
    family: str
    searched: Mapping[str, Range | Choice]
    fixed: Mapping[str, float]
    ties: Mapping[str, str]

    def operator(self, values: Mapping[str, float]) -> Operator:
        values = {**self.fixed, **values}
        return build_operator(
            self.family, values | {name: values[other] for name, other in self.ties.items()}
        )

    def at(self, positions: Iterable[float]) -> Operator:
        """The operator at a point of the unit cube."""
        pairs = zip(self.searched.items(), positions, strict=True)
        return self.operator({name: dimension.at(float(position)) for (name, dimension), position in pairs})

    def values(self, operator: Operator) -> dict[str, float]:
        return {name: operator.parameters[name] for name in self.searched}

    def positions(self, operator: Operator) -> list[float]:
        return [self.searched[name].position(value) for name, value in self.values(operator).items()]

    def landmarks(self) -> Iterator[Operator]:
        """Every corner, and each dimension along its length through the centre."""
        count = len(self.searched)
        yield from map(self.at, itertools.product((0, 1), repeat=count))
        for axis, step in itertools.product(range(count), range(17)):
            yield self.at([step / 16 if index == axis else 0.5 for index in range(count)])

    def check_trainable(self, height: int, width: int) -> None:
        for operator in self.landmarks():
            try:
                operator.trainable_weights(height, width)
            except InputError as error:
                raise InputError(
                    f"the {self.name} space holds an operator that cannot train: {error}"
                ) from None

    def as_json(self) -> dict[str, Any]:
        searched = {name: dimension.model_dump() for name, dimension in self.searched.items()}
        return searched | dict(self.fixed) | {name: {"same_as": other} for name, other in self.ties.items()}

    def __str__(self) -> str:
        def describe(dimension: Range | Choice) -> str:
            if isinstance(dimension, Choice):
                return "one of " + "/".join(f"{value:g}" for value in dimension.values)
            return f"{dimension.low:g} to {dimension.high:g}" + " (log)" * dimension.log

        return f"{self.family}: " + ", ".join(f"{name} {describe(d)}" for name, d in self.searched.items())


def read_space(path: Path) -> Space:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(
            f"{path} should hold `family:` and `parameters:`, as the files in search_spaces/ do."
        )
    described = _SpaceFile.checked(content, str(path))
    try:
        space = _build(described.family, described.parameters)
        list(space.landmarks())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return space


def shipped_space(family: str) -> Space:
    if family not in FAMILIES:
        raise unknown("family", family, [*FAMILIES, AUTO])
    package = Path(__file__).parents[1]
    in_wheel = package / "search_spaces"
    return read_space(
        (in_wheel if in_wheel.is_dir() else package.parent / "search_spaces") / f"{family}.yaml"
    )


def find_spaces(family: str | None, file: str | Path | None) -> list[Space]:
    if file is None:
        shaped = [name for name in FAMILIES if name != "white"]
        return [shipped_space(name) for name in (shaped if family in (None, AUTO) else [str(family)])]
    space = read_space(Path(file).expanduser())
    if family not in (None, space.family):
        raise InputError(f"--family is {family}, but {file} is a {space.family} space: leave --family out.")
    return [space]


def control_spaces() -> list[Space]:
    """White noise with one knob tuned: gains that need no shape."""
    knobs = shipped_space("white").searched
    return [Space(f"tuned {name}", "white", {name: knob}, {}, {}) for name, knob in knobs.items()]


def _build(family: str, parameters: dict[str, Any]) -> Space:
    check_names(family, parameters)
    searched: dict[str, Range | Choice] = {}
    fixed, ties = {}, {}
    for name, value in sorted(parameters.items()):  # the order of a file's lines changes nothing
        if isinstance(value, int | float) and not isinstance(value, bool):
            fixed[name] = float(value)
        elif not isinstance(value, dict):
            raise InputError(f"{name} should be {FORMS}, not {value!r}.")
        elif strange := [key for key in value if key not in ("low", "high", "log", "choices", "same_as")]:
            raise unknown(f"key of {name},", strange[0], ["low", "high", "log", "choices", "same_as"])
        elif "same_as" in value:
            ties[name] = _Tie.checked(value, name).same_as
        else:
            searched[name] = (Choice if "choices" in value else Range).checked(value, name)
    if not searched:
        raise InputError(
            "nothing is searched: give a parameter a range or choices, or use `freqdiff compare`."
        )
    for name, other in ties.items():
        if other not in searched and other not in fixed:
            raise unknown(f"same_as of {name},", other, [*searched, *fixed])
    return Space(family, family, searched, fixed, ties)
