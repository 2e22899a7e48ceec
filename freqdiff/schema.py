"""Validated sections of named values, and the reading and writing of YAML."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from freqdiff.errors import InputError, unknown


class Section(BaseModel):
    """Immutable named values. A misspelt name is an error with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise unknown("key", key, cls.model_fields)
        return values

    @classmethod
    def checked(cls, values: Any, where: str) -> Self:
        """Validate `values`, or raise an InputError that starts with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{where}: {first_problem(error)}") from None


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{name} is missing: give it a value."
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return f"{name}: {message}" if name else message
    rule = problem["msg"].removeprefix("Input ").split(" or instance of ")[0]
    return f"{name} {rule}, not {problem['input']!r}.".lstrip()


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML 1.2, in which `1e-3` is a number and a repeated key is an error."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{where}{line}: not valid YAML: {problem}.") from None


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def yaml_text(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.dump(content, text)
    return text.getvalue()
