"""Turns the shared options into flags, and what was typed back into options."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Context, Option

from freqdiff.errors import InputError
from freqdiff.settings.options import FOLLOWING_A_CLUSTER, ON_IMAGES, OPTIONS, Flag, Options, spelling_of

Command = Callable[..., None]
# The Python functions have no keywords for these.
FLAGS = OPTIONS | {
    "set": Flag(
        "One setting, as in train.steps=800.", "KEY=VALUE", list[str], (*ON_IMAGES, "sample", "fetch")
    ),
    "cluster": Flag(
        "Use this file's cluster. Default: cluster.yaml's, if it is up.", "FILE", Path, FOLLOWING_A_CLUSTER
    ),
    # This hidden flag tells the head that the command was typed on another machine.
    "relay": Flag("", "", bool, FOLLOWING_A_CLUSTER),
    "json": Flag(
        "Print one JSON object on stdout, and all else on stderr.",
        "",
        bool,
        (*ON_IMAGES, "sample", "fetch", "export", "list"),
    ),
}


def with_shared_flags(command: Command) -> Command:
    """Add the shared flags that apply to a command. The command reads their values from its context."""
    own = inspect.signature(command).parameters
    typed = command.__name__.removesuffix("_")  # The underscore keeps `list_` from hiding the built-in.
    added = [_parameter(name, flag) for name, flag in FLAGS.items() if typed in flag.commands]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        command(**{name: values[name] for name in own})

    with_flags.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
    return with_flags


def as_typed(context: Context, *but: str) -> list[tuple[str | None, str | None]]:
    """Return what was given, except `but`, in a fixed order. A switch has no value, an argument no flag."""
    given: list[tuple[str | None, str | None]] = []
    for parameter in context.command.params:
        flag = parameter.opts[0] if parameter.param_type_name == "option" else None
        values = context.params[str(parameter.name)] if parameter.name not in but else None
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                given.append((flag, None if value is True else str(value)))
    return given


def typed_again(typed: Mapping[str, Any], *names: str) -> list[str]:
    """Return those of the named flags that were given, as the words of a command line."""
    words = []
    for name in names:
        given = typed.get(name) or []
        for value in given if isinstance(given, list | tuple) else [given]:
            words += [spelling_of(name)] if value is True else [spelling_of(name), str(value)]
    return words


def typed_settings(context: Context) -> dict[str, Any]:
    from freqdiff.settings.presets import parse_assignments, read_settings_file

    file = context.params.get("settings")
    from_file = read_settings_file(Path(file).expanduser()) if file else {}
    return from_file | parse_assignments(context.params.get("set") or [])


def typed_storage(context: Context) -> str | None:
    """Return the storage that a flag or a setting names."""
    from freqdiff.settings.presets import flatten, parse_assignments

    try:
        settings = typed_settings(context)
    except InputError:  # The settings file may exist only on the head.
        settings = parse_assignments(context.params.get("set") or [])
    return context.params["storage"] or flatten(settings).get("run.storage")


def job_options(context: Context) -> Options:
    """Return the shared flags as the keywords that the Python functions take."""
    from freqdiff.settings.presets import parse_assignments

    typed = context.params
    layers = [typed.get("settings") or {}, parse_assignments(typed.get("set") or [])]
    return cast(Options, {name: typed.get(name) for name in OPTIONS} | {"settings": layers})


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    option = Option(spelling_of(name), metavar=flag.metavar or None, help=flag.help, hidden=not flag.help)
    kind, default = (bool, False) if flag.type is bool else (flag.type | None, None)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
