"""Finding an operator by any of its names, the MLflow registry's among them."""

import re
import tempfile
import warnings
from pathlib import Path
from textwrap import shorten
from typing import Any

from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.noise.families import FAMILIES, White
from freqdiff.noise.forms import OPERATOR_FILE, parse_operator, read_operator
from freqdiff.noise.operator import Operator
from freqdiff.tracking.store import Store
from freqdiff.user_code import names_a_file

AnyOperator = Operator | str | Path
BEST, CANDIDATE = "best", "candidate"
MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")


class BestIsWhite(UserWarning):
    """No operator has beaten white noise under this protocol."""


def model_uri(name: str, alias: str = BEST) -> str:
    return f"models:/{name}@{alias}"


def find_model(client: Any, name: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def find_operator(given: AnyOperator, store: Store) -> Operator:
    if isinstance(given, Operator):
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
    return read_operator(path / OPERATOR_FILE if path.is_dir() else path)


def _looks_like_a_path(text: str) -> bool:
    return "/" in text or text.lower().endswith(".json") or Path(text).exists()


def _load_registered(uri: str, store: Store) -> Operator:
    if not (parts := MODEL_URI.fullmatch(uri)):
        raise InputError(f"{uri!r} is not a model URI: write models:/NAME@best, @candidate or /VERSION.")
    store.require_existing()
    client = store.connect()
    from mlflow.exceptions import MlflowException

    try:
        operator = download_operator(client, _find_version(client, **parts.groupdict()))
    except MlflowException as error:
        kind = InputError if error.error_code == "RESOURCE_DOES_NOT_EXIST" else FreqdiffError
        raise kind(f"cannot load {uri} from the tracking store: {shorten(error.message, 200)}") from None
    if parts["alias"] == BEST and operator == White():
        message = f"{uri} is still white noise: no operator has beaten it under this protocol."
        warnings.warn(message, BestIsWhite, stacklevel=4)
    return operator


def _find_version(client: Any, name: str, alias: str | None, version: str | None) -> Any:
    if (model := find_model(client, name)) is None:
        if known := [other.name for other in client.search_registered_models()]:
            raise unknown("registered model", name, known)
        raise InputError(f"no operator is registered here yet, so there is no {name!r}: run a search first.")
    if not model.aliases:
        raise InputError(f"{name} holds no operator yet: let its first search finish.")
    if alias and alias not in model.aliases:
        raise unknown("alias", alias, model.aliases)
    return client.get_model_version(name, str(version or model.aliases[alias]))


def download_operator(client: Any, version: Any) -> Operator:
    folder = version.source.removeprefix(f"runs:/{version.run_id}/")
    with tempfile.TemporaryDirectory() as scratch:
        return read_operator(
            Path(client.download_artifacts(version.run_id, f"{folder}/{OPERATOR_FILE}", scratch))
        )
