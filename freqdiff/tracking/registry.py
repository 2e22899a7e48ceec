"""Finding an operator by any of its names, the MLflow registry's among them."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import unstamped
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.forms import (
    FORMAT,
    OPERATOR_FILE,
    operator_from_json,
    parse_operator,
    read_operator,
    require_known_class,
)
from freqdiff.noise.operator import Operator
from freqdiff.settings.own import with_scheduler_as_ddpm
from freqdiff.tracking.backup import Backup, download_files, kept_files
from freqdiff.tracking.store import Store, unless_missing
from freqdiff.training.model import MODEL_FILE, read_about
from freqdiff.user_code import names_a_file

AnyOperator = Operator | str | Path
BEST, CANDIDATE = "best", "candidate"
MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")


class BestIsWhite(UserWarning):
    """No operator has beaten white noise under this protocol."""


def model_uri(name: str, alias: str = BEST) -> str:
    return f"models:/{name}@{alias}"


def find_operator(given: AnyOperator, store: Store) -> Operator:
    if isinstance(given, Operator):
        require_known_class(given)
        return given
    if isinstance(given, str):
        if given.startswith("models:"):
            return _load_registered(given, store)
        if (
            given.partition(":")[0].strip() in FAMILIES
            or names_a_file(given)
            or not _looks_like_a_path(given)
        ):
            return parse_operator(given)
    path = Path(given).expanduser()
    if (path / MODEL_FILE).is_file():
        return _trained_under(read_operator(path / OPERATOR_FILE), read_about(path)["settings"])
    return read_operator(path / OPERATOR_FILE if path.is_dir() else path)


def operator_of(client: Any, version: Any, store: Store) -> Operator:
    """A version's, from its artifacts or else from the ledgers."""
    with suppress(KeyError, ValueError):
        return _operator_in(download_files(client, version), version.tags)
    if OPERATOR_FILE not in (files := kept_files(version, store, Backup.latest(store, version.name))):
        raise FreqdiffError(
            f"{version.source}/{OPERATOR_FILE} is lost or damaged, and no ledger here holds it: run the "
            f"search {version.tags['search']} again, from the home that it ran in."
        )
    return _operator_in(files, version.tags)


def _looks_like_a_path(text: str) -> bool:
    return "/" in text or text.lower().endswith(".json") or Path(text).exists()


def _load_registered(uri: str, store: Store) -> Operator:
    if not (parts := MODEL_URI.fullmatch(uri)):
        raise InputError(f"{uri!r} is not a model URI: write models:/NAME@best, @candidate or /VERSION.")
    name, alias, number = parts.groups()
    operator = _from_store(store, name, alias, number) if store.exists else None
    if operator is None and (backup := Backup.latest(store, name)):
        wanted = _number(backup.aliases, alias, number)
        operator = next(
            (_operator_in(v.contents(), v.tags) for v in backup.versions if v.number == wanted), None
        )
    if operator is None:
        raise _no_such(uri, name, store)
    if alias == BEST and operator == White():
        message = f"{uri} is still white noise: no operator has beaten it under this protocol."
        warnings.warn(message, BestIsWhite, stacklevel=4)
    return operator


def _from_store(store: Store, name: str, alias: str | None, number: str | None) -> Operator | None:
    with store.reading() as client:
        if not (model := unless_missing(client.get_registered_model, name)) or not model.aliases:
            return None
        wanted = _number(model.aliases, alias, number)
        if not (version := unless_missing(client.get_model_version, name, str(wanted))):
            raise InputError(f"{name} has no version {wanted}.")
        return operator_of(client, version, store)


def _number(aliases: Mapping[str, Any], alias: str | None, number: str | None) -> int:
    if alias and alias not in aliases:
        raise unknown("alias", alias, aliases)
    return int(number or aliases[str(alias)])


def _no_such(uri: str, name: str, store: Store) -> InputError:
    with store.reading() as client:
        known = [model.name for model in client.search_registered_models()]
    if name in known:
        return InputError(f"{name} holds no operator yet: let its first search finish.")
    if known:
        return unknown("registered model", name, known)
    return InputError(f"no operator is registered here yet, so there is no {uri}: run a search first.")


def _operator_in(files: Mapping[str, bytes], tags: Mapping[str, str]) -> Operator:
    operator = operator_from_json(unstamped(json.loads(files[OPERATOR_FILE]), OPERATOR_FILE, *FORMAT))
    protocol = json.loads(tags["protocol"])
    if "recipe" not in protocol:  # a user's own objective
        return operator
    return _trained_under(operator, protocol if "method" in protocol else with_scheduler_as_ddpm(protocol))


def _trained_under(operator: Operator, settings: Mapping[str, Any]) -> Operator:
    """Operators that were saved before format 3 do not say this themselves."""
    return replace(operator, recipe=settings["recipe"], scheduler=settings.get("own", {}).get("scheduler"))
