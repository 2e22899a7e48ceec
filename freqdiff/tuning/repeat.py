"""The files that let someone repeat a job: its command, all its settings, and the versions used."""

import io
import json
import platform
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from ruamel.yaml import YAML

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


def search_files(request: Request, spaces: Sequence[Space], trials: int, seeds: int) -> dict[str, str]:
    counts = {"search.trials": trials, "confirm.seeds": seeds}
    if len(spaces) > 1:
        return _files(request, counts, "search", "--family", "auto")
    space = _yaml({"family": spaces[0].family, "parameters": spaces[0].as_json()})
    return _files(request, counts, "search", "--space", "space.yaml") | {"space.yaml": space}


def comparison_files(request: Request, specs: Sequence[str], seeds: int) -> dict[str, str]:
    operators = [word for spec in specs for word in ("--operator", spec)]
    return _files(request, {"confirm.seeds": seeds}, "compare", *operators)


def _files(request: Request, counts: Mapping[str, int], command: str, *flags: str) -> dict[str, str]:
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
