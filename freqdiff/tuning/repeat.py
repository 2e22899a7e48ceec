"""The files that let someone repeat a job: its command, all its settings, and the versions used."""

import io
import json
import platform
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import decode_source
from typing import Any

from ruamel.yaml import YAML

from freqdiff.files import stamp
from freqdiff.noise.forms import FORMAT, operator_json
from freqdiff.noise.operator import Operator
from freqdiff.noise.own import Weighting
from freqdiff.settings.presets import override
from freqdiff.tracking.ledger import Look
from freqdiff.tuning.request import Request
from freqdiff.tuning.space import Space

PACKAGES = (
    "freqdiff",
    "torch",
    "torchvision",
    "torchmetrics",
    "diffusers",
    "ray",
    "optuna",
    "mlflow",
    "numpy",
    "pillow",
)


def search_files(
    request: Request, spaces: Sequence[Space], trials: int, look: Look | None, own_objective: bool
) -> dict[str, str]:
    counts = {"search.trials": trials} | _seeds_of(look)
    if len(spaces) > 1:
        files = repeat_files(
            request, counts, "search", "--family", ",".join(space.family for space in spaces)
        )
    else:
        space = spaces[0]
        files = repeat_files(request, counts, "search", "--space", "space.yaml")
        files["space.yaml"] = _yaml({"family": space.family, "parameters": space.as_json()})
        if isinstance(space.kind, Weighting):
            files[space.kind.code.path.name] = decode_source(space.kind.code.code)
    return {name: text for name, text in files.items() if not (own_objective and name == "repeat.sh")}


def comparison_files(
    request: Request, operators: Mapping[str, Operator], look: Look | None
) -> dict[str, str]:
    files, flags = {}, []
    for number, (spec, operator) in enumerate(operators.items()):
        if operator.table:
            spec = f"operator-{number}.json"
            files[spec] = json.dumps(stamp(*FORMAT, operator_json(operator)))
        flags += ["--operator", spec]
    return files | repeat_files(request, _seeds_of(look), "compare", *flags)


def repeat_files(
    request: Request, counts: Mapping[str, int | None], command: str, *flags: str
) -> dict[str, str]:
    """The settings are spelt out, so that a later change to a preset changes nothing."""
    settings = override(request.settings, counts).model_dump(mode="json", exclude={"run"})
    words = ["freqdiff", command, "--dataset", request.dataset, *flags, "--settings", "settings.yaml"]
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    return {
        "repeat.sh": f'#!/bin/sh\ncd "$(dirname "$0")" && {shlex.join(words)} "$@"\n',
        "settings.yaml": _yaml(settings),
        "versions.json": json.dumps(versions, indent=1) + "\n",
    }


def _seeds_of(look: Look | None) -> dict[str, int | None]:
    """The settings under which confirmation runs this look's seeds."""
    if look is None or len(look.stops) == 1:
        return {"confirm.seeds": look.seeds if look else 0}
    return {"confirm.seeds": None, "confirm.max_seeds": look.stops[-1]}


def _yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.dump(content, text)
    return text.getvalue()
