"""Presets, and the order in which settings override them: preset, then file, then `--set` and flags."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from freqdiff.errors import InputError, unknown
from freqdiff.schema import parse_yaml, read_yaml
from freqdiff.settings.sections import RETIRED, Settings

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "data": {"limit": 6000},
        "network": {"widths": [8, 16, 32], "layers": 1, "attention": 0, "groups": 1},
        "train": {
            "steps": 400,
            "batch": 16,
            "optimizer": "muon",
            "lr": 0.007,
            "cooldown": 1.0,
            "ema": 0.9,
            "as_sampled": True,
        },
        "eval": {"samples": 100, "references": 200, "sampler": "sde_dpm_solver", "steps": 22},
        "search": {"trials": 8},
        "confirm": {"margin": 0.1, "control_trials": 0},
        "run": {"checkpoint_seconds": 15, "evaluations": 1},
    },
    "standard": {},
    "paper": {
        "train": {"steps": 100_000, "lr": 2e-4, "warmup": 0.01, "ema": 0.9999},
        "eval": {"extractor": "inception-fid-768", "sampler": "ddim", "steps": 250},
        "search": {"trials": 27},
        "run": {"evaluations": 4},
    },
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested values to dotted keys, as `--set` writes them."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` texts, reading each value as YAML."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set train.steps=800.")
        # YAML would take a pattern such as *.png for an alias.
        values[key.strip()] = text if text.startswith("*") else parse_yaml(text, f"--set {assignment}")
    return values


def read_settings_file(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, Mapping):
        raise InputError(f"{path} should hold settings, one a line, as in `train.steps: 800`.")
    return flatten(values)


def preset_settings(preset: str) -> Settings:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    return Settings.model_validate(PRESETS[preset])


def from_preset(preset: str, changes: Mapping[str, Any]) -> Settings:
    if flatten(changes).get("eval.sampler") == "stock":  # A stock scheduler visits every noise level.
        changes = {"train.as_sampled": False} | flatten(changes)
    settings = override(preset_settings(preset), changes)
    if not (settings.own.unet or settings.own.network):
        network = settings.network
        # This check is not in NetworkSettings, so that models already saved with such groups still load.
        if network.groups in network.widths:
            raise InputError(
                f"network.groups={network.groups} leaves one channel a group, and normalising that removes "
                f"the timestep: set network.groups={min(network.widths) // 4}."
            )
        return settings
    untouched = [preset_settings(name).network for name in PRESETS]
    if settings.own.network and settings.network not in untouched:
        raise InputError("network.* settings describe our network, and --network replaces it: drop them.")
    if settings.own.unet and settings.network.model_copy(update={"unshuffle": 1}) not in untouched:
        raise InputError("network.* settings describe our network, and --unet replaces it: edit its config.")
    # A preset's training is tuned for the small built-in network, and would ruin pretrained weights.
    rate = min(preset_settings(preset).train.lr, 1e-4 if settings.own.weights else 5e-4)
    stock = {"train.optimizer": "adam", "train.lr": rate, "train.as_sampled": False}
    return override(preset_settings(preset), stock | flatten(changes))


def override(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return `settings` with `changes` applied. The changes may be nested or use dotted keys."""
    values = settings.model_dump()
    known = flatten(values)
    for key, value in flatten(changes).items():
        if key in RETIRED:
            continue
        if key in values and key not in known and value is None:
            continue  # YAML reads a section as None when all of its lines are commented out.
        if key not in known:
            # A bare `steps` means a key such as `train.steps`, which spelling distance would not suggest.
            same_ending = [name for name in known if name.endswith(f".{key}")]
            raise unknown("setting", key, same_ending or known)
        if isinstance(value, bool) and not isinstance(known[key], bool):
            raise InputError(f"bad setting: {key} is not a switch, so it cannot be {str(value).lower()}.")
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    return Settings.checked(values, "bad setting")
