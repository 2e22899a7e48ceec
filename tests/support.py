"""What tests in several folders share."""

import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from freqdiff import cli
from freqdiff.noise.families import FAMILIES
from freqdiff.noise.grid import cycles_per_pixel
from freqdiff.settings.presets import override, preset_settings
from freqdiff.tuning.space import builtin_space

ROOT = Path(__file__).parents[1]

# The real path at a size that takes a second.
TINY = {
    "network": {"widths": [8, 8], "unshuffle": 2},
    "train": {"steps": 12, "batch": 4},
    "eval": {"samples": 16, "references": 32, "steps": 3, "input_size": 43},
    "search": {"trials": 3},
    "confirm": {"seeds": 2},
    "run": {"device": "cpu", "cores": 1, "evaluations": 2},
}


def off_centre(family):
    """A point of the shipped space, so that a new family is tested unasked."""
    space = builtin_space(family)
    operator = space.at([0.85 - 0.2 * (axis % 2) for axis in range(len(space.searched))])
    power = 1 / (cycles_per_pixel(16, 16)[None] ** 2 + 0.01)
    return operator.fixed_at((16, 16), power) if family == "data_matched" else operator


every_family = pytest.mark.parametrize("operator", list(map(off_centre, FAMILIES)), ids=FAMILIES)


def mean_square(operator):
    """Offset noise alone is not rescaled."""
    return operator.gain**2 * (1 + operator.strength**2 if operator.family == "offset" else 1)


def tiny_settings(**changes):
    """Keywords write `train.steps` as `train__steps`."""
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return override(override(preset_settings("quick"), TINY), dotted)


def shared_data(name):
    if not (path := ROOT.parent / "shared" / "data" / name).exists():
        pytest.skip(f"the real sample data (../shared/data/{name}) is absent")
    return path


def as_json(*arguments):
    """What a command prints under `--json`."""
    with redirect_stdout(io.StringIO()) as out:
        assert cli.run([*map(str, arguments), "--json"]) == 0
    return json.loads(out.getvalue())


def example(page, language, number):
    """A code block of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)[number]


def refusal(capsys, *arguments):
    """The error with which a command refuses its input."""
    assert cli.run(list(map(str, arguments))) == 2
    return capsys.readouterr().err.splitlines()[-1]
