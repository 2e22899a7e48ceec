"""The settings, by section. The defaults here are the `standard` preset's."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from freqdiff.data.bands import BandSettings
from freqdiff.data.settings import DataSettings
from freqdiff.metrics.weights import input_size
from freqdiff.schema import Section
from freqdiff.settings.own import OwnSettings
from freqdiff.user_code import names_a_file

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
MOST_SAMPLER_STEPS = 1000  # one for each timestep
FIRST_STOP, STOP_GROWTH = 4, 1.6  # confirmation looks after 4, 6, 10, 16, ... seeds


class NetworkSettings(Section):
    widths: tuple[Count, ...] = Field(default=(32, 64, 128, 256), min_length=1, max_length=8)
    layers: Count = 2
    attention: int = Field(default=3, ge=0)
    groups: Count = 8
    unshuffle: Count = 1

    @model_validator(mode="after")
    def _widths_divide(self) -> Self:
        if any(width % self.groups for width in self.widths):
            raise ValueError(f"groups ({self.groups}) must divide each of widths {list(self.widths)}.")
        if any(width % 8 for width in self.widths):
            raise ValueError(f"each of widths {list(self.widths)} must be a multiple of 8.")
        return self


class TrainSettings(Section):
    steps: Count = 10_000
    batch: Count = 128
    optimizer: Literal["adam", "muon"] = "adam"
    lr: float = Field(default=5e-4, gt=0)
    warmup: Share = 0.05
    cooldown: float = Field(default=0.0, ge=0, le=1)
    ema: Share = 0.999
    as_sampled: bool = False


class EvalSettings(Section):
    objective: Annotated[Literal["fid", "kid"], BeforeValidator(lambda name: str(name).lower())] = "fid"
    extractor: str = "inception"
    decoder: str | None = None
    input_size: Count | None = None
    samples: int = Field(default=10_000, ge=8)
    references: int = Field(default=10_000, ge=8)
    sampler: Literal["ddpm", "ddim", "dpm_solver", "sde_dpm_solver"] = "dpm_solver"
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
        """The extractor of ours whose weights are needed."""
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
        of = f" through {Path(self.decoder).name}" if self.decoder else " on each channel" * (not pictures)
        return f"{self.extractor} at {self.input_px} px{of}"

    @property
    def confirmation_steps(self) -> int:
        return min(2 * self.steps, MOST_SAMPLER_STEPS)


class SearchSettings(Section):
    trials: int = Field(default=24, ge=2)


class ConfirmSettings(Section):
    seeds: int | None = Field(default=None, ge=0)  # None adds seeds until there is a decision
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
        """The seed counts at which to look at the scores. Each look costs some of the error rate."""
        if self.seeds is not None:
            return [self.seeds]
        stops = [FIRST_STOP]
        while stops[-1] < self.max_seeds:
            stops.append(round(STOP_GROWTH * stops[-1]))
        return [*stops[:-1], self.max_seeds]


class RunSettings(Section):
    """How the work is carried out. None of these starts a new search."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    cores: Count | None = None
    parallel: Count | None = None
    trials_per_gpu: Count = 3
    workers: Count = 1
    storage: str | None = None
    wait_minutes: float = Field(default=30, gt=0)
    compile: bool = True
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


class Settings(Section):
    recipe: Literal["ddpm", "spectral"] = "ddpm"
    seed: int = Field(default=0, ge=0)
    launcher: Literal["train", "inline"] = "train"
    data: DataSettings = Field(default_factory=DataSettings)
    band: BandSettings = Field(default_factory=BandSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    own: OwnSettings = Field(default_factory=OwnSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    search: SearchSettings = Field(default_factory=SearchSettings)
    confirm: ConfirmSettings = Field(default_factory=ConfirmSettings)
    run: RunSettings = Field(default_factory=RunSettings)

    @model_validator(mode="after")
    def _workers_share_the_batch(self) -> Self:
        if self.train.batch % self.run.workers:
            raise ValueError(
                f"--workers {self.run.workers} must divide train.batch, which is {self.train.batch}."
            )
        return self

    @model_validator(mode="after")
    def _spectral_has_its_own_target(self) -> Self:
        predicts = self.own.scheduler_config.get("prediction_type", "epsilon")
        if self.recipe == "spectral" and (self.own.weights or predicts != "epsilon"):
            raise ValueError(
                "the spectral recipe starts at zero and has its own target: drop --weights, and v prediction."
            )
        return self

    @property
    def uses_train(self) -> bool:
        return self.launcher == "train" or self.run.workers > 1

    def scored(self) -> dict[str, Any]:
        """The settings that move a score. The `data` section counts through the images it prepares."""
        values = self.model_dump(mode="json", include={"recipe", "network", "train", "eval", "band"})
        values["own"] = self.own.model_dump(include={"unet", "scheduler"}, exclude_none=True)
        values["eval"] |= {
            "input_size": self.eval.input_px,
            "extractor": Path(self.eval.extractor).name,
            "decoder": self.eval.decoder and Path(self.eval.decoder).name,
        }
        if self.own.unet:
            values["network"] = {"unshuffle": self.network.unshuffle}
        return values

    def describe_training(self) -> str:
        own = " and ".join(self.own.model_dump(exclude_none=True))
        parts = f"recipe {self.recipe}", own and f"your own {own}", self.band.describe()
        return ", ".join([f"{self.train.steps:,} steps of {self.train.batch} images", *filter(None, parts)])
