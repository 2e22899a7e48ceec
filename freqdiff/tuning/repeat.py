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
    request: Request, spaces: Sequence[Space], trials: int, seeds: int, own_objective: bool
) -> dict[str, str]:
    counts = {"search.trials": trials, "confirm.seeds": seeds}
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


def comparison_files(request: Request, operators: Mapping[str, Operator], seeds: int) -> dict[str, str]:
    files, flags = {}, []
    for number, (spec, operator) in enumerate(operators.items()):
        if operator.table:
            spec = f"operator-{number}.json"
            files[spec] = json.dumps(stamp(*FORMAT, operator_json(operator)))
        flags += ["--operator", spec]
    return files | repeat_files(request, {"confirm.seeds": seeds}, "compare", *flags)


def repeat_files(request: Request, counts: Mapping[str, int], command: str, *flags: str) -> dict[str, str]:
    """The settings are spelt out, so that a later change to a preset changes nothing."""
    settings = override(request.settings, counts).model_dump(mode="json", exclude={"run"})
    words = ["freqdiff", command, "--dataset", request.dataset, *flags, "--settings", "settings.yaml"]
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    return {
        "repeat.sh": f'#!/bin/sh\ncd "$(dirname "$0")" && {shlex.join(words)} "$@"\n',
        "settings.yaml": _yaml(settings),
        "versions.json": json.dumps(versions, indent=1) + "\n",
    }


def _yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.dump(content, text)
    return text.getvalue()
