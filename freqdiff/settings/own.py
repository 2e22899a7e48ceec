"""The `own.*` settings: a user's diffusers network, schedule and starting weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import field_validator, model_validator

from freqdiff.schema import Section

UNET_FILES = "unet/config.json", "config.json"
SCHEDULER_FILES = "scheduler/scheduler_config.json", "scheduler_config.json"
SPECTRAL_PREDICTION = "spectral"  # in an exported scheduler, so that no stock sampler takes the network for ε
DDPM_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
    "prediction_type",
    "clip_sample",
)


class OwnSettings(Section):
    """A config may come as a file or a folder. It is kept as JSON, so that a saved model needs neither."""

    unet: str | None = None
    scheduler: str | None = None
    weights: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_the_rest_from_a_saved_model(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = dict(values)
        for given in values.get("unet"), values.get("weights"):
            for key, names in ("unet", UNET_FILES), ("scheduler", SCHEDULER_FILES):
                if not values.get(key) and _is_path(given) and Path(given).expanduser().is_dir():
                    values[key] = _file_in(Path(given).expanduser(), names)
        # Trained weights mean nothing under another schedule, so those inside a pipeline bring its own.
        weights = values.get("weights")
        if (
            not values.get("scheduler")
            and _is_path(weights)
            and (pipeline := pipeline_around(Path(str(weights))))
        ):
            values["scheduler"] = _file_in(pipeline, SCHEDULER_FILES)
        return values

    @field_validator("unet", mode="before")
    @classmethod
    def _read_unet(cls, given: Any) -> str | None:
        return _config_text(given, UNET_FILES)

    @field_validator("scheduler", mode="before")
    @classmethod
    def _read_scheduler(cls, given: Any) -> str | None:
        return _config_text(given, SCHEDULER_FILES)

    @field_validator("weights", mode="before")
    @classmethod
    def _as_absolute_path(cls, given: Any) -> Any:
        return str(Path(given).expanduser().absolute()) if _is_path(given) else given

    @model_validator(mode="after")
    def _weights_have_a_network(self) -> "OwnSettings":
        if self.weights and not self.unet:
            raise ValueError(f"there is no config.json at {self.weights}: give the network's as --unet.")
        return self

    @property
    def unet_config(self) -> dict[str, Any] | None:
        return json.loads(self.unet) if self.unet else None

    @property
    def scheduler_config(self) -> dict[str, Any]:
        return json.loads(self.scheduler or "{}")


def as_setting(given: Any) -> Any:
    """From Python a config may be a mapping, or the diffusers object that has one."""
    if hasattr(given, "config") and not isinstance(given, Mapping):
        # Its config names no class until it is saved.
        given = {**given.config, "_class_name": type(given).__name__}
    return (
        json.dumps(dict(given), default=lambda array: array.tolist()) if isinstance(given, Mapping) else given
    )


def with_scheduler_as_ddpm(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from before model format 4, when any scheduler trained as DDPM's with these of its keys."""
    own = dict(settings.get("own", {}))
    if own.get("scheduler"):
        config = {key: value for key, value in json.loads(own["scheduler"]).items() if key in DDPM_KEYS}
        own["scheduler"] = json.dumps(config, sort_keys=True)
    return {**settings, "own": own}


def pipeline_around(path: Path) -> Path | None:
    """The diffusers pipeline that `path` is, or whose network it is."""
    path = path.expanduser().resolve()
    folders = [path, *path.parents[: 2 if path.is_file() else 1]]
    return next((folder for folder in folders if (folder / "model_index.json").is_file()), None)


def _is_path(given: Any) -> bool:
    return isinstance(given, Path) or (isinstance(given, str) and not given.lstrip().startswith("{"))


def _file_in(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _config_text(given: Any, names: tuple[str, ...]) -> str | None:
    if given is None:
        return None
    path = Path(given).expanduser() if _is_path(given) else None
    if path and path.is_dir() and not (path := _file_in(path, names)):
        raise ValueError(f"{given} holds no {' or '.join(names)}.")
    try:
        config = json.loads(path.read_bytes() if path else str(given))
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. A hub model must be downloaded first."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path or 'the config'} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path or 'the config'} should hold an object, as diffusers saves it.")
    if config.get("prediction_type") == SPECTRAL_PREDICTION:
        del config["prediction_type"]  # the recipe is a setting of its own
    # Its other private keys say where and when it was saved, which moves no score.
    return json.dumps({k: v for k, v in config.items() if k == "_class_name" or k[:1] != "_"}, sort_keys=True)
