"""Finding a family by name, parsing `power_law:alpha=-0.5`, and saving operators as versioned JSON."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqdiff.errors import InputError, unknown
from freqdiff.files import read_stamped, stamp, write_json
from freqdiff.noise.custom import CustomFamily, CustomOperator, custom_operator
from freqdiff.noise.families import FAMILIES, DataMatched
from freqdiff.noise.grid import Table
from freqdiff.noise.operator import Operator, split_settings
from freqdiff.user_code import FUNCTION, UserFunction, names_a_file

OPERATOR_FORMAT = "operator", 4
OPERATOR_FILE = "operator.json"
OPTIONAL_KEYS = "size", "carry", "recipe", "scheduler", "stock"
# The JSON key under which each of these families saves its table.
TABLES = {
    CustomOperator.family: "amplitudes",
    DataMatched.family: "spectrum",
}


@dataclass(frozen=True)
class BuiltinFamily:
    """A built-in family, with the same interface as a user's `CustomFamily`."""

    name: str

    def check_names(self, names: Collection[str]) -> None:
        known = FAMILIES[self.name].parameter_names()
        for name in names:
            if name not in known:
                raise unknown(f"{self.name} parameter", name, known)
        if missing := [name for name in FAMILIES[self.name].required_parameters() if name not in names]:
            raise InputError(f"{self.name} needs a value for {' and '.join(missing)}.")

    def operator(self, parameters: Mapping[str, Any], **rest: Any) -> Operator:
        self.check_names(parameters)
        return FAMILIES[self.name](**parameters, **rest)


Family = BuiltinFamily | CustomFamily


def find_family(name: Any) -> Family:
    return CustomFamily(UserFunction.read(name)) if names_a_file(name) else _builtin(name)


def parse_operator(text: str) -> Operator:
    own = FUNCTION.match(text)
    family = own[0] if own else text.partition(":")[0]
    # Text pasted from a paper has a minus sign in place of a hyphen.
    values = text[len(family) + 1 :].replace("−", "-")
    given: dict[str, Any] = {}
    for pair in filter(str.strip, values.split(",")):
        name, _, value = map(str.strip, pair.partition("="))
        if name in given:
            raise InputError(f"operator {text!r} gives {name} twice: keep one.")
        try:
            given[name] = _size(value) if name == "size" else value if name == "carry" else float(value)
        except ValueError:
            raise InputError(
                f"operator {text!r}: {pair!r} is not NAME=NUMBER, as in power_law:alpha=-0.5,dc_gain=2."
            ) from None
    rest = {name: given.pop(name) for name in ("size", "carry") if name in given}
    if rest.get("carry", "formula") != "formula" and "size" not in rest:
        raise InputError(f"operator {text!r} has a carry but no size to carry from: add one, as in size=32.")
    parameters, settings = split_settings(given)
    return find_family(family.strip()).operator(parameters, **rest).with_settings(settings)


def require_known_class(operator: Operator) -> None:
    """Refuse a user's subclass: workers and files identify an operator only by its family's name."""
    if type(operator) not in (CustomOperator, *FAMILIES.values()):
        raise InputError(
            f"{type(operator).__name__} is a subclass of your own, which cannot be trained or saved with "
            "its changes: write a weighting function instead, as in my.py:fn."
        )


def operator_json(operator: Operator) -> dict[str, Any]:
    require_known_class(operator)
    content: dict[str, Any] = {"family": operator.family, "parameters": operator.parameters}
    if operator.settings:
        content["settings"] = dict(operator.settings)
    if operator.size:
        content |= {"size": list(operator.size), "carry": operator.carry}
    if operator.recipe:
        content |= {"recipe": operator.recipe, "scheduler": json.loads(operator.scheduler or "null")}
        content |= {"stock": True} if operator.stock else {}
    if isinstance(operator, CustomOperator):
        content["function"] = operator.function
    if operator.family in TABLES:
        if not operator.table:
            raise InputError(
                f"{operator} has no weights to save yet: get it from freqdiff.load_operator(..., images=...)."
            )
        content[TABLES[operator.family]] = operator.table.values.tolist()
    return content


def operator_from_json(content: Mapping[str, Any]) -> Operator:
    """Rebuild an operator from its JSON. No user code is run, whatever the content."""
    rest = dict(content)
    family, parameters = rest.pop("family", None), rest.pop("parameters", None)
    if not isinstance(family, str) or not isinstance(parameters, dict):
        raise InputError('it must hold a "family" and an object of "parameters".')
    if not _are_numbers(settings := rest.pop("settings", {})):
        raise InputError('its "settings" must be an object of numbers.')
    if key := TABLES.get(family):
        rest["table"] = Table.of(rest.pop(key, None), f'its "{key}"')
    function = str(rest.pop("function", family))
    for name in rest.keys() - {*OPTIONAL_KEYS, "table" if key else "size"}:
        raise unknown("key", name, ["family", "parameters", "settings", *OPTIONAL_KEYS])
    if (scheduler := rest.get("scheduler")) is not None:
        if not isinstance(scheduler, dict):
            raise InputError('its "scheduler" must be a diffusers config.')
        rest["scheduler"] = json.dumps(scheduler, sort_keys=True)
    if isinstance(rest.get("size"), list):
        rest["size"] = tuple(rest["size"])
    if family != CustomOperator.family:
        return _builtin(family).operator(parameters, **rest).with_settings(settings)
    if not _are_numbers(parameters):
        raise InputError('its "parameters" must be numbers.')
    return custom_operator(function, parameters, **rest).with_settings(settings)


def operator_text(operator: Operator) -> str:
    """Return the text of the operator's JSON file."""
    return json.dumps(stamp(*OPERATOR_FORMAT, operator_json(operator)), indent=1) + "\n"


def write_operator(operator: Operator, path: Path) -> None:
    write_json(path, stamp(*OPERATOR_FORMAT, operator_json(operator)))


def read_operator(path: Path) -> Operator:
    content = read_stamped(path, *OPERATOR_FORMAT)
    try:
        return operator_from_json(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _are_numbers(named: Any) -> bool:
    return isinstance(named, dict) and all(isinstance(value, int | float) for value in named.values())


def _builtin(name: Any) -> BuiltinFamily:
    if not isinstance(name, str) or name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    return BuiltinFamily(name)


def _size(text: str) -> tuple[int, int]:
    sides = [int(side) for side in re.split("[x×]", text, maxsplit=1)]
    return sides[0], sides[-1]
