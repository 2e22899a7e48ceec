"""The settings by section, and the reading of users' diffusers configs. Defaults are preset `standard`."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from freqdiff.data.bands import BandSettings
from freqdiff.data.settings import DataSettings, Size
from freqdiff.diffusion.recipes import RECIPES
from freqdiff.metrics.weights import input_size
from freqdiff.schema import Section
from freqdiff.user_code import FUNCTION, names_a_file

UNET_FILES = "unet/config.json", "config.json"
SCHEDULER_FILES = "scheduler/scheduler_config.json", "scheduler_config.json"
# An exported prediction_type gets this prefix if the recipe has its own target, so no sampler takes it for ε.
OWN_TARGET = "freqdiff_"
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

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
SECONDS_A_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
# Earlier releases stored these settings with models and reports. None of them affects a score.
RETIRED = {"launcher"}
# A protocol lists these only where they are changed, so it keeps its name and its registered model otherwise.
LISTED_IF_CHANGED = {"train": ("flip", "label_dropout", "all_images"), "eval": ("guidance",)}
MOST_SAMPLER_STEPS = 1000  # one for each timestep
FIRST_STOP, STOP_GROWTH = 4, 1.6  # Confirmation tests after 4, 6, 10, 16, ... seeds.


class OwnSettings(Section):
    """The user's network, scheduler and weights. Configs are kept as JSON, so they need no files."""

    network: str | None = None  # a function that builds a torch module, as `my.py:fn`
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
        # Weights are valid only under their training schedule, so use the scheduler of their pipeline.
        weights = values.get("weights")
        if (
            not values.get("scheduler")
            and _is_path(weights)
            and (pipeline := pipeline_around(Path(str(weights))))
        ):
            values["scheduler"] = _file_in(pipeline, SCHEDULER_FILES)
        return values

    @field_validator("network", mode="before")
    @classmethod
    def _names_a_function(cls, given: Any) -> str | None:
        if given is None:
            return None
        if not (_is_path(given) and FUNCTION.fullmatch(str(given))):
            raise ValueError("name a file and the function in it that builds the network, as in my.py:fn.")
        return str(Path(given).expanduser().resolve())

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
    def _there_is_one_network(self) -> "OwnSettings":
        if self.network and (self.unet or self.weights):
            raise ValueError(
                "--network replaces the U-Net: drop --unet and --weights, and load weights in your function."
            )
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
    """Return a config mapping, or a diffusers object's config, as JSON. Other values pass unchanged."""
    if hasattr(given, "config") and not isinstance(given, Mapping):
        # A diffusers config does not name its class until it is saved.
        given = {**given.config, "_class_name": type(given).__name__}
    return (
        json.dumps(dict(given), default=lambda array: array.tolist()) if isinstance(given, Mapping) else given
    )


def with_scheduler_as_ddpm(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade settings from before model format 4, when every scheduler trained as DDPM with `DDPM_KEYS`."""
    own = dict(settings.get("own", {}))
    if own.get("scheduler"):
        config = {key: value for key, value in json.loads(own["scheduler"]).items() if key in DDPM_KEYS}
        own["scheduler"] = json.dumps(config, sort_keys=True)
    return {**settings, "own": own}


def with_attention_as_trained(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade settings from before `network.attention_size`, when maps of any size had attention."""
    return {**settings, "network": {"attention_size": None, **settings.get("network", {})}}


def pipeline_around(path: Path) -> Path | None:
    """Return the diffusers pipeline folder that `path` is, or whose network `path` is, or None."""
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
    if str(config.get("prediction_type")).startswith(OWN_TARGET):
        del config["prediction_type"]  # The `recipe` setting already determines this target.
    # Drop the other private keys: they record where and when the config was saved, and affect no score.
    return json.dumps({k: v for k, v in config.items() if k == "_class_name" or k[:1] != "_"}, sort_keys=True)


class NetworkSettings(Section):
    widths: tuple[Count, ...] = Field(default=(32, 64, 128, 256), min_length=1, max_length=8)
    layers: Count = 2
    attention: int = Field(default=3, ge=0)
    attention_size: Count | None = 16  # None allows attention on maps of any size.
    groups: Count = 8
    unshuffle: Count = 1

    @model_validator(mode="after")
    def _widths_divide(self) -> Self:
        if any(width % self.groups for width in self.widths):
            raise ValueError(f"groups ({self.groups}) must divide each of widths {list(self.widths)}.")
        if any(width % 8 for width in self.widths):
            raise ValueError(f"each of widths {list(self.widths)} must be a multiple of 8.")
        return self

    def at(self, size: Size) -> dict[str, Any]:
        """Describe the network for images of `size`, with `attention` lowered to the levels that have it."""
        values = self.model_dump(mode="json", exclude={"attention_size"})
        if self.attention_size is None:
            return values
        levels = len(self.widths)
        deepest = math.prod(math.ceil(side / (self.unshuffle * 2 ** (levels - 1))) for side in size)
        small = sum(deepest * 4**level <= self.attention_size**2 for level in range(levels))
        # A count that loses no level stays as given, so the same network keeps the same protocol.
        return values | {"attention": small} if small < min(self.attention, levels) else values


class TrainSettings(Section):
    steps: Count = 10_000
    batch: Count = 128
    optimizer: Literal["adam", "muon"] = "adam"
    lr: float = Field(default=5e-4, gt=0)
    warmup: Share = 0.05
    cooldown: float = Field(default=0.0, ge=0, le=1)
    ema: Share = 0.999
    as_sampled: bool = False
    flip: bool = False
    label_dropout: Share = 0.1
    all_images: bool = False  # whether a final model also trains on the validation and test images


class EvalSettings(Section):
    objective: Annotated[Literal["fid", "kid"], BeforeValidator(lambda name: str(name).lower())] = "fid"
    extractor: str = "inception"
    decoder: str | None = None
    input_size: Count | None = None
    samples: int = Field(default=10_000, ge=8)
    references: int = Field(default=10_000, ge=8)
    sampler: Literal["ddpm", "ddim", "dpm_solver", "sde_dpm_solver", "stock"] = "dpm_solver"
    guidance: float = Field(default=1.0, ge=0)  # 1 follows the label without guidance, and 0 ignores it.
    steps: int = Field(default=20, ge=2, le=MOST_SAMPLER_STEPS)

    @field_validator("extractor", "decoder")
    @classmethod
    def _as_absolute_path(cls, named: str | None) -> str | None:
        return str(Path(str(named)).expanduser().resolve()) if names_a_file(named) else named

    @model_validator(mode="after")
    def _extractor_takes_the_size(self) -> Self:
        if not names_a_file(self.extractor):
            input_size(self.extractor, self.input_size)
        elif self.decoder:
            raise ValueError("your own extractor sees the data itself: decode inside it, and drop decoder.")
        return self

    @property
    def pretrained(self) -> str | None:
        """Return the built-in extractor whose weights are needed, or None if the user supplies one."""
        return None if names_a_file(self.extractor) else self.extractor

    @property
    def own_function(self) -> str | None:
        return self.decoder if self.pretrained else self.extractor

    @property
    def input_px(self) -> int:
        return input_size(self.extractor, self.input_size) if self.pretrained else 0

    def describe_features(self, pictures: bool = True) -> str:
        if not self.pretrained:
            return f"features from {Path(self.extractor).name}"
        channels = "" if pictures else " on each channel"
        of = f" through {Path(self.decoder).name}" if self.decoder else channels
        return f"{self.extractor} at {self.input_px} px{of}"

    @property
    def confirmation_steps(self) -> int:
        return min(2 * self.steps, MOST_SAMPLER_STEPS)


class SearchSettings(Section):
    trials: int = Field(default=24, ge=2)


class ConfirmSettings(Section):
    seeds: int | None = Field(default=None, ge=0)  # None adds seeds until there is a decision.
    max_seeds: int = Field(default=16, ge=2)
    margin: float = Field(default=0.03, gt=0, lt=1)
    control_trials: int = Field(default=4, ge=0)

    @model_validator(mode="after")
    def _spread_can_be_measured(self) -> Self:
        if self.seeds == 1:
            raise ValueError(
                "one seed shows no spread: set seeds to 2 or more, or to 0 to skip confirmation."
            )
        return self

    @property
    def skipped(self) -> bool:
        return self.seeds == 0

    @property
    def stops(self) -> list[int]:
        """Return the seed counts at which to test the scores. Each test spends part of the error rate."""
        if self.seeds is not None:
            return [self.seeds]
        stops = [FIRST_STOP]
        while stops[-1] < self.max_seeds:
            stops.append(round(STOP_GROWTH * stops[-1]))
        return [*stops[:-1], self.max_seeds]


class RunSettings(Section):
    """How the work is carried out. Changing these settings does not start a new search."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    cores: Count | None = None
    parallel: Count | None = None
    trials_per_gpu: Count = 4
    workers: Count = 1
    storage: str | None = None
    budget: str | None = None
    wait_minutes: float = Field(default=30, gt=0)
    compile: bool = True
    micro_batches: Count = 1
    evaluations: Count = 2
    checkpoint_seconds: float = Field(default=60, ge=0)

    @field_validator("storage")
    @classmethod
    def _is_shared_storage(cls, storage: str | None) -> str | None:
        if storage is not None and not re.fullmatch(r"s3://[^@/?]+(/[^?]*)?|/.*", storage):
            raise ValueError(
                "write s3://BUCKET/PREFIX, with no credentials, or a shared folder's absolute path."
            )
        return storage

    @field_validator("budget", mode="before")
    @classmethod
    def _is_a_duration(cls, budget: Any) -> str | None:
        if budget is not None and not _seconds_in(str(budget)):
            raise ValueError(f"write a time with its unit, such as 90m, 1.5h or 1h30m, not {budget!r}.")
        return budget

    @property
    def budget_seconds(self) -> float:
        return _seconds_in(self.budget) if self.budget else math.inf


def _seconds_in(text: str) -> float:
    """Return the seconds in a time such as `1h30m`, or 0 if the text is not one."""
    part = r"\s*(\d+\.?\d*|\.\d+)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    parts = re.findall(part, text.lower()) if re.fullmatch(f"({part})+", text.lower()) else []
    return sum(float(number) * SECONDS_A_UNIT[unit[0]] for number, unit in parts)


class Settings(Section):
    recipe: Literal[*RECIPES] = "ddpm"  # type: ignore[valid-type]
    seed: int = Field(default=0, ge=0)
    data: DataSettings = Field(default_factory=DataSettings)
    band: BandSettings = Field(default_factory=BandSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    own: OwnSettings = Field(default_factory=OwnSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    search: SearchSettings = Field(default_factory=SearchSettings)
    confirm: ConfirmSettings = Field(default_factory=ConfirmSettings)
    run: RunSettings = Field(default_factory=RunSettings)

    @classmethod
    def checked(cls, values: Any, where: str) -> Self:
        if isinstance(values, Mapping):
            values = {key: value for key, value in values.items() if key not in RETIRED}
        return super().checked(values, where)

    @model_validator(mode="after")
    def _workers_share_the_batch(self) -> Self:
        if self.train.batch % self.run.workers:
            raise ValueError(
                f"--workers {self.run.workers} must divide train.batch, which is {self.train.batch}."
            )
        return self

    @model_validator(mode="after")
    def _only_a_stock_network_follows_diffusers(self) -> Self:
        predicts = self.own.scheduler_config.get("prediction_type", "epsilon")
        if not self.stock_network and (self.own.weights or predicts != "epsilon"):
            raise ValueError(
                f"the {self.recipe} recipe starts at zero and has its own target: "
                "drop --weights, and v prediction."
            )
        return self

    @model_validator(mode="after")
    def _guidance_has_labels(self) -> Self:
        guides, dropout = self.eval.guidance != 1, self.train.label_dropout
        if not self.data.labels and (guides or dropout != TrainSettings().label_dropout):
            key = "eval.guidance" if guides else "train.label_dropout"
            raise ValueError(f"{key} needs a model with labels, which trains with data.labels=true.")
        if guides and not dropout:
            raise ValueError(
                "eval.guidance needs a model that also learns without labels, which train.label_dropout=0 "
                "rules out."
            )
        return self

    @property
    def stock_network(self) -> bool:
        return RECIPES[self.recipe].stock

    def scored(self, size: Size | None = None) -> dict[str, Any]:
        """Return the settings that affect a score. `data` is left out: the images' fingerprint covers it.

        Given the images' `size`, the network is described as it is built for them.
        """
        values = self.model_dump(mode="json", include={"recipe", "network", "train", "eval", "band"})
        for name, keys in LISTED_IF_CHANGED.items():
            changed = getattr(self, name).model_dump(exclude_defaults=True)
            values[name] = {k: v for k, v in values[name].items() if k not in keys or k in changed}
        values["own"] = self.own.model_dump(include={"unet", "scheduler"}, exclude_none=True)
        values["eval"] |= {
            "input_size": self.eval.input_px,
            "extractor": Path(self.eval.extractor).name,
            "decoder": self.eval.decoder and Path(self.eval.decoder).name,
        }
        if self.own.network:
            values["network"] = {"function": Path(self.own.network).name}
        elif self.own.unet:
            values["network"] = {"unshuffle": self.network.unshuffle}
        elif size:
            values["network"] = self.network.at(size)
        return values

    def describe_training(self) -> str:
        own = " and ".join(self.own.model_dump(exclude_none=True))
        parts = [f"recipe {self.recipe}", own and f"your own {own}", self.band.describe()]
        switches = {"labels": self.data.labels, "flips": self.train.flip, "all splits": self.train.all_images}
        parts += [f"with {name}" for name, is_on in switches.items() if is_on]
        return ", ".join([f"{self.train.steps:,} steps of {self.train.batch} images", *filter(None, parts)])
