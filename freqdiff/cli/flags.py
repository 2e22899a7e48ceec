"""The flags that commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

if TYPE_CHECKING:
    from freqdiff.tuning.request import Options

OPERATOR_FORMS = "white, power_law:alpha=-0.5, my.py:fn:angle=1, a JSON file, or models:/NAME@best."
NAMED_SETS = "mnist-5k, mnist, fashion-mnist, cifar10, quickdraw, wikiart, celeba"

Dataset = Annotated[
    str, Option(metavar="NAME|PATH", help=f"{NAMED_SETS}, hf:OWNER/NAME, or your own images.")
]
Preset = Annotated[
    str | None, Option(metavar="NAME", help="quick (default on a CPU), standard (GPU) or paper.")
]
Recipe = Annotated[
    str | None, Option(metavar="NAME", help="How the model is trained: ddpm (default) or spectral.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds everything but the data's split. Default: 0.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, as in train.steps=800.")
]
SettingsFile = Annotated[
    Path | None, Option("--settings", metavar="FILE", help="Settings as YAML. --set wins.")
]
Home = Annotated[
    Path | None, Option(metavar="DIR", help="Where the record is kept. Default: ./freqdiff-runs.")
]
Name = Annotated[
    str | None, Option("--name", metavar="NAME", help="Names the record. Default: from the settings.")
]
DataDir = Annotated[
    Path | None, Option(metavar="DIR", help="A local copy of the data or weights: see fetch.")
]
Workers = Annotated[
    int | None, Option(metavar="N", help="Workers that share each model's batch. Default: 1.")
]
Storage = Annotated[
    str | None, Option(metavar="s3://...", help="Keeps checkpoints where a lost node cannot take them.")
]
Corrupt = Annotated[
    str | None,
    Option(
        metavar="A:B[:STRENGTH]", help="Add noise in this band to the training images. Scores use clean ones."
    ),
]
Omit = Annotated[str | None, Option(metavar="A:B", help="Train without this band. 0 is DC, 1 the corner.")]
Unet = Annotated[Path | None, Option(metavar="FILE|DIR", help="Your diffusers UNet2DModel's config.")]
Scheduler = Annotated[Path | None, Option(metavar="FILE|DIR", help="Your diffusers scheduler's config.")]
Weights = Annotated[Path | None, Option(metavar="FILE|DIR", help="Start from these saved U-Net weights.")]
Local = Annotated[bool, Option("--local", help="Use this machine, whatever cluster there is.")]
Cluster = Annotated[
    Path | None, Option(metavar="FILE", help="Use this file's cluster. Default: cluster.yaml's, if it is up.")
]
Relay = Annotated[bool, Option("--relay", hidden=True)]  # on a head, for a command typed on another machine
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the plan, make every check that needs no download, and stop.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and all else on stderr.")]


Command = Callable[..., None]


def of_training(
    preset: Preset = None,
    recipe: Recipe = None,
    unet: Unet = None,
    scheduler: Scheduler = None,
    weights: Weights = None,
    seed: Seed = None,
    assignments: Set = None,
    settings_file: SettingsFile = None,
    home: Home = None,
    name: Name = None,
    data_dir: DataDir = None,
    workers: Workers = None,
    storage: Storage = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """The flags of every command that trains."""


def of_bands(corrupt: Corrupt = None, omit: Omit = None) -> None:
    """The flags of selective learning."""


def of_place(cluster: Cluster = None, local: Local = False, relay: Relay = False) -> None:
    """The flags of every command that follows a cluster."""


def shared(*groups: Command) -> Callable[[Command], Command]:
    """Give a command the flags of `groups` too. It finds their values in its context."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        added = [flag for group in groups for flag in inspect.signature(group).parameters.values()]

        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(**{name: values[name] for name in own})

        with_flags.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def as_typed(context: Context, *but: str) -> list[tuple[str, str | None]]:
    """Each flag that was given with its value, or None for a switch, in an order that does not vary."""
    given: list[tuple[str, str | None]] = []
    for flag in context.command.params:
        values = context.params[str(flag.name)] if flag.name not in but else None
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                given.append((flag.opts[0], None if value is True else str(value)))
    return given


def typed_settings(context: Context) -> dict[str, Any]:
    from freqdiff.settings.presets import parse_assignments, read_settings_file

    file = context.params.get("settings_file")
    from_file = read_settings_file(Path(file).expanduser()) if file else {}
    return from_file | parse_assignments(context.params.get("assignments") or [])


def job_options(context: Context) -> "Options":
    """The shared flags, as the keywords of the Python functions."""
    flag = context.params.get
    return {
        "preset": flag("preset"),
        "recipe": flag("recipe"),
        "corrupt": flag("corrupt"),
        "omit": flag("omit"),
        "unet": flag("unet"),
        "scheduler": flag("scheduler"),
        "weights": flag("weights"),
        "seed": flag("seed"),
        "settings": typed_settings(context),
        "home": flag("home"),
        "name": flag("name"),
        "data_dir": flag("data_dir"),
        "workers": flag("workers"),
        "storage": flag("storage"),
        "local": bool(flag("local")),
    }
