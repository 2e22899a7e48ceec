"""Operators as text (`power_law:alpha=-0.5`) and as versioned JSON."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from freqdiff.errors import InputError, unknown
from freqdiff.files import read_stamped, stamp, write_json
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.operator import Operator

FORMAT = "operator", 1
OPERATOR_FILE = "operator.json"


def check_names(family: Any, names: Collection[str]) -> None:
    """Refuse an unknown family, an unknown parameter or a missing one."""
    if not isinstance(family, str) or family not in FAMILIES:
        raise unknown("family", family, FAMILIES)
    known = [field.name for field in fields(FAMILIES[family])]
    for name in names:
        if name not in known:
            raise unknown(f"{family} parameter", name, known)
    if missing := [name for name in FAMILIES[family].required_parameters() if name not in names]:
        raise InputError(f"{family} needs a value for {' and '.join(missing)}.")


def build_operator(family: str, parameters: Mapping[str, Any]) -> Operator:
    check_names(family, parameters)
    return FAMILIES[family](**parameters)


def parse_operator(text: str) -> Operator:
    family, _, values = text.replace("−", "-").partition(":")  # papers print a minus sign, not a hyphen
    parameters: dict[str, float] = {}
    for pair in filter(str.strip, values.split(",")):
        name, _, value = map(str.strip, pair.partition("="))
        if name in parameters:
            raise InputError(f"operator {text!r} gives {name} twice: keep one.")
        try:
            parameters[name] = float(value)
        except ValueError:
            raise InputError(
                f"operator {text!r}: {pair!r} is not NAME=NUMBER, as in power_law:alpha=-0.5,dc_gain=2."
            ) from None
    return build_operator(family.strip(), parameters)


def write_operator(operator: Operator, path: Path) -> None:
    write_json(path, stamp(*FORMAT, {"family": operator.family, "parameters": operator.parameters}))


def read_operator(path: Path) -> Operator:
    content = read_stamped(path, *FORMAT)
    if set(content) != {"family", "parameters"} or not isinstance(content["parameters"], dict):
        raise InputError(f'{path} must hold a "family" and an object of "parameters", and nothing else.')
    try:
        return build_operator(content["family"], content["parameters"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
