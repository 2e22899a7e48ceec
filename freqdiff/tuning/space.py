"""Search spaces, which say what operators and settings may be tried, and the reading of their files."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from freqdiff.data.bands import Band, kept_frequencies
from freqdiff.errors import InputError, unknown
from freqdiff.files import SEARCH_SPACES, digest
from freqdiff.noise.custom import CustomFamily
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.operator import Operator, Size, split_settings
from freqdiff.noise.serialization import BuiltinFamily, Family, find_family
from freqdiff.report.result import Edge
from freqdiff.schema import Section, read_yaml
from freqdiff.settings.searchable import require_searchable, with_searched
from freqdiff.settings.sections import Settings
from freqdiff.user_code import names_a_file

AUTO, BASELINE = "auto", "baseline"
EDGE = 0.05  # the share of a range, at each end, that counts as its edge
MOST_CORNERS = 512
Number = Annotated[float, Field(strict=True)]
KEYS = "low", "high", "log", "choices", "same_as"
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
        return self.tidy(self.unrounded(position))

    def unrounded(self, position: float) -> float:
        if self.log:
            return self.low * (self.high / self.low) ** position
        return self.low + position * (self.high - self.low)

    def position(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def nearest(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def tidy(self, value: float) -> float:
        """Round to about 1 % of the range, so that the printed operator is exactly the one trained."""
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

    def nearest(self, value: float) -> float:
        return min(self.values, key=lambda choice: abs(choice - value))


class _Tie(Section):
    same_as: str


class _SpaceFile(Section):
    family: str | None = None
    parameters: dict[str, Any]
    settings: dict[str, Any] | None = None  # YAML reads a block whose lines are commented out as None.


@dataclass(frozen=True)
class OneOperator:
    """A family with no parameters, whose only member is a search's baseline."""

    member: Operator

    @property
    def name(self) -> str:
        return self.member.name

    def operator(self, parameters: Mapping[str, Any]) -> Operator:
        return self.member


@dataclass(frozen=True)
class Space:
    name: str
    kind: Family | OneOperator
    searched: Mapping[str, Range | Choice]  # parameters, and settings by their dotted names
    fixed: Mapping[str, float]
    ties: Mapping[str, str]
    size: Size | None = None  # the size of the images, once it is known
    power: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def family(self) -> str:
        return self.kind.name

    @property
    def settings(self) -> dict[str, Range | Choice]:
        return split_settings(self.searched)[1]

    def on(self, size: Size | None, power: Tensor | None) -> Self:
        """Return this space for images of the given size and spectrum."""
        return replace(self, size=size, power=power)

    def operator(self, values: Mapping[str, float]) -> Operator:
        values, settings = split_settings({**self.fixed, **values})
        tied = {name: values[other] for name, other in self.ties.items()}
        operator = self.kind.operator(values | tied).with_settings(settings)
        return operator.fixed_at(self.size, self.power) if self.size else operator

    def at(self, positions: Iterable[float]) -> Operator:
        """Return the operator at a point of the unit cube."""
        pairs = zip(self.searched.items(), positions, strict=True)
        return self.operator({name: dimension.at(float(position)) for (name, dimension), position in pairs})

    def values(self, operator: Operator) -> dict[str, float]:
        return {name: operator.values[name] for name in self.searched}

    def positions(self, operator: Operator) -> list[float]:
        return [self.searched[name].position(value) for name, value in self.values(operator).items()]

    def edges(self, operator: Operator, settings: Settings) -> list[Edge]:
        """Return the bounds that `operator` lies near, except those beyond which no operator is valid."""
        edges, values = [], self.values(operator)
        for (name, dimension), position in zip(self.searched.items(), self.positions(operator), strict=True):
            if isinstance(dimension, Range) and not EDGE < position < 1 - EDGE:
                bound, beyond = ("low", -EDGE) if position < 0.5 else ("high", 1 + EDGE)
                with suppress(InputError):
                    outside = self.operator(values | {name: dimension.unrounded(beyond)})
                    with_searched(settings, dict(outside.settings))
                    edges.append(Edge(name, bound, getattr(dimension, bound)))
        return edges

    def landmarks(self) -> Iterator[Operator]:
        """Yield the operators at the corners (a sample, if many) and along each axis through the centre."""
        count = len(self.searched)
        if 2**count <= MOST_CORNERS:
            yield from map(self.at, itertools.product((0, 1), repeat=count))
        else:
            drawn = np.random.default_rng(0).integers(2, size=(MOST_CORNERS - 2, count))
            yield from map(self.at, [[0] * count, [1] * count, *drawn])
        for axis, step in itertools.product(range(count), range(17)):
            yield self.at([step / 16 if index == axis else 0.5 for index in range(count)])

    def check_trainable(self, omitted: Sequence[Band] = ()) -> None:
        """Raise if any landmark cannot train at the space's image size. Do nothing if that is unknown."""
        if not self.size:
            return
        (height, width), kept = self.size, kept_frequencies(omitted, *self.size)
        for operator in self.landmarks():
            try:
                operator.trainable(height, width, kept)
            except InputError as error:
                raise InputError(
                    f"the {self.name} space holds an operator that cannot train: {error}"
                ) from None

    def check_settings(self, settings: Settings) -> None:
        """Raise if a searched setting can take a value that training would refuse."""
        for key, dimension in self.settings.items():
            for end in 0, 1:
                try:
                    with_searched(settings, {key: dimension.at(end)})
                except InputError as error:
                    raise InputError(f"the {self.name} space cannot search {key}: {error}") from None

    def as_file(self) -> dict[str, Any]:
        parameters, settings = split_settings(self.as_json())
        return {"family": self.family, "parameters": parameters, "settings": settings}

    def as_json(self) -> dict[str, Any]:
        searched = {name: dimension.model_dump() for name, dimension in self.searched.items()}
        return searched | dict(self.fixed) | {name: {"same_as": other} for name, other in self.ties.items()}

    def identity(self) -> dict[str, Any]:
        """Return what identifies a search of this space.

        For a custom family this includes the weights, since its function may import code that has changed.
        """
        if not isinstance(self.kind, CustomFamily):
            return self.as_json()
        weights = digest([operator.table.fingerprint for operator in self.landmarks() if operator.table])[:12]
        return self.as_json() | {"function": f"{self.kind.code.fingerprint}-{weights}"}

    def __str__(self) -> str:
        def describe(dimension: Range | Choice) -> str:
            if isinstance(dimension, Choice):
                return "one of " + "/".join(f"{value:g}" for value in dimension.values)
            return f"{dimension.low:g} to {dimension.high:g}" + (" (log)" if dimension.log else "")

        return f"{self.family}: " + ", ".join(f"{name} {describe(d)}" for name, d in self.searched.items())


def read_space(path: Path, family: str | None = None) -> Space:
    """Read a space file. If `family` is given, the file need not name it."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(
            f"{path} should hold `family:` and `parameters:`, as the files in search_spaces/ do."
        )
    described = _SpaceFile.checked(content, str(path))
    written = described.family
    if written and names_a_file(written):
        written = str(path.parent / Path(written).expanduser())
    if family and written and Path(family).name != Path(written).name:
        raise InputError(
            f"--family is {family}, but {path} is a {described.family} space: leave --family out."
        )
    if not (family or written):
        raise InputError(f"{path}: family is missing: give it a value.")
    kind = find_family(family) if family else None
    try:
        space = _build(kind or find_family(written), described.parameters, _dotted(described.settings or {}))
        list(space.landmarks())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return space


def builtin_space(family: str) -> Space:
    if family not in FAMILIES:
        raise unknown("family", family, [*FAMILIES, AUTO])
    return read_space(SEARCH_SPACES / f"{family}.yaml")


def find_spaces(family: str | None, file: str | Path | None) -> list[Space]:
    """Return the spaces to search. `family` may list several built-in families, separated by commas."""
    if file is not None:
        return [read_space(Path(file).expanduser(), family)]
    if names_a_file(family):
        raise InputError(f"--family {family} needs a --space file that gives its parameters' ranges.")
    if family in (None, AUTO):
        return [builtin_space(name) for name in FAMILIES if name != "white"]
    return [builtin_space(name) for name in dict.fromkeys(map(str.strip, str(family).split(",")))]


def baseline_space(operator: Operator = White(), beside: Space | None = None) -> Space:  # noqa: B008
    """Return the baseline as a space, in which only the settings that `beside` searches can vary."""
    return Space(BASELINE, OneOperator(operator), beside.settings if beside else {}, {}, {})


def control_spaces(settings: Mapping[str, float] = {}) -> list[Space]:
    """Return spaces that each tune one parameter of white noise, to measure gains that need no shaping."""
    knobs, white = builtin_space("white").searched, BuiltinFamily("white")
    return [Space(f"tuned {name}", white, {name: knob}, settings, {}) for name, knob in knobs.items()]


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the block by dotted keys. As in a settings file, `train:` may head a block of its own."""
    dotted: dict[str, Any] = {}
    for name, value in settings.items():
        nested = name in Settings.model_fields and isinstance(value, dict) and not value.keys() & set(KEYS)
        block = {f"{name}.{key}": inner for key, inner in value.items()} if nested else {name: value}
        for key, dimension in block.items():
            require_searchable(key)
            if key in dotted:
                raise InputError(f"settings gives {key} twice: keep one.")
            if not isinstance(dimension, dict) or "same_as" in dimension:
                forms = "{low: A, high: B} or {choices: [A, B]}"
                raise InputError(f"{key} needs {forms}. To fix its value, use --set {key}=VALUE.")
            dotted[key] = dimension
    return dotted


def _build(kind: Family, parameters: dict[str, Any], settings: dict[str, Any]) -> Space:
    if misplaced := split_settings(parameters)[1]:
        raise InputError(f"{min(misplaced)} is not a parameter: list it under `settings:`.")
    kind.check_names(parameters)
    searched: dict[str, Range | Choice] = {}
    fixed, ties = {}, {}
    # Sorting makes the order of the file's lines irrelevant.
    for name, value in sorted(parameters.items()) + sorted(settings.items()):
        if isinstance(value, int | float) and not isinstance(value, bool):
            fixed[name] = float(value)
        elif not isinstance(value, dict):
            raise InputError(f"{name} should be {FORMS}, not {value!r}.")
        elif strange := [key for key in value if key not in KEYS]:
            raise unknown(f"key of {name},", strange[0], KEYS)
        elif "same_as" in value:
            ties[name] = _Tie.checked(value, name).same_as
        else:
            searched[name] = (Choice if "choices" in value else Range).checked(value, name)
    if not searched:
        raise InputError(
            "nothing is searched: give a parameter a range or choices, or use `freqdiff compare`."
        )
    untied = [name for name in parameters if name not in ties]
    for name, other in ties.items():
        if other not in untied:
            raise unknown(f"same_as of {name},", other, untied)
    return Space(kind.name, kind, searched, fixed, ties)
