"""The options that commands share. Each field is a keyword of the Python functions and a flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

Location = str | Path
# Data is a name, a path, an array, a tensor or a data set, whose classes share no base.
Data = Any
Layer = Mapping[str, Any] | Location  # settings, or a file of them
TRAINING = "search", "compare", "train", "reproduce"
ON_IMAGES = *TRAINING, "evaluate", "inspect"
# `reproduce` is left out because it has its own --corrupt.
WITH_BANDS = tuple(command for command in ON_IMAGES if command != "reproduce")
FOLLOWING_A_CLUSTER = *TRAINING, "export", "list", "ui", "stop"


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str = ""
    type: Any = str  # the type on the command line; `bool` makes a switch
    commands: tuple[str, ...] = TRAINING
    setting: str = ""  # the dotted setting that this flag sets, if any
    repeated: bool = False  # whether suggested follow-up commands repeat this flag
    copied: Literal["by content", "by place", None] = None  # how its path is sent to a cluster's head


# fmt: off
class Options(TypedDict, total=False):
    preset: Annotated[str | None, Flag(
        "quick (default on a CPU), standard (GPU) or paper.", "NAME", commands=ON_IMAGES, repeated=True
    )]
    recipe: Annotated[str | None, Flag(
        "How the model is trained, such as spectral. Default: ddpm.", "NAME",
        commands=(*TRAINING, "inspect"), setting="recipe", repeated=True,
    )]
    network: Annotated[str | None, Flag(
        "Your function that builds a PyTorch network.", "my.py:fn",
        commands=(*TRAINING, "evaluate", "sample"), setting="own.network", repeated=True, copied="by content",
    )]
    unet: Annotated[Any, Flag(
        "Your diffusers UNet2DModel's config.", "FILE|DIR", Path,
        setting="own.unet", repeated=True, copied="by content",
    )]
    scheduler: Annotated[Any, Flag(
        "Your diffusers scheduler's config.", "FILE|DIR", Path,
        commands=(*TRAINING, "inspect"), setting="own.scheduler", repeated=True, copied="by content",
    )]
    weights: Annotated[Location | None, Flag(
        "Start from these saved U-Net weights.", "FILE|DIR", Path,
        setting="own.weights", repeated=True, copied="by place",
    )]
    continue_from: Annotated[Location | None, Flag(
        "Train this saved model for more steps. Its settings and operator are the defaults.", "MODEL", Path,
        commands=("train",), copied="by place",
    )]
    corrupt: Annotated[str | None, Flag(
        "Add noise in this band to the training images. Scores use clean ones.", "A:B[:STRENGTH]",
        commands=WITH_BANDS, setting="band.corrupt", repeated=True,
    )]
    omit: Annotated[str | None, Flag(
        "Train without this band. 0 is DC, 1 the corner.", "A:B",
        commands=WITH_BANDS, setting="band.omit", repeated=True,
    )]
    seed: Annotated[int | None, Flag(
        "Seeds everything but the data's split. Default: 0.", "N", int,
        commands=(*TRAINING, "evaluate"), setting="seed",
    )]
    data_dir: Annotated[Location | None, Flag(
        "A local copy of the data or weights: see fetch.", "DIR", Path,
        commands=ON_IMAGES, repeated=True, copied="by place",
    )]
    home: Annotated[Location | None, Flag(
        "Where the record is kept. Default: ./freqdiff-runs.", "DIR", Path,
        commands=(*ON_IMAGES, "export", "list", "ui"), repeated=True,
    )]
    name: Annotated[str | None, Flag("Names the record. Default: from the settings.", "NAME")]
    workers: Annotated[int | None, Flag(
        "Workers that share each model's batch. Default: 1.", "N", int, setting="run.workers"
    )]
    storage: Annotated[str | None, Flag(
        "Keeps checkpoints and the record beyond any one machine.", "s3://...", setting="run.storage"
    )]
    budget: Annotated[str | None, Flag(
        "Fit the trials and seeds into this time, such as 90m.", "TIME",
        commands=("search", "compare"), setting="run.budget",
    )]
    dry_run: Annotated[bool, Flag(
        "Print the plan and its time, make every check that needs no download, and stop.",
        type=bool, commands=(*ON_IMAGES, "fetch"),
    )]
    local: Annotated[bool, Flag(
        "Use this machine, whatever cluster there is.", type=bool, commands=ON_IMAGES + FOLLOWING_A_CLUSTER
    )]
    settings: Annotated[Layer | list[Layer] | None, Flag(
        "Settings as YAML. --set wins.", "FILE", Path,
        commands=(*ON_IMAGES, "fetch"), repeated=True, copied="by content",
    )]
# fmt: on


OPTIONS: dict[str, Flag] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


def spelling_of(name: str) -> str:
    return "--" + name.replace("_", "-")
