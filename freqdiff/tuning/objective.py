"""Fingerprints a user's objective, finds what it imports, and pickles it for the workers.

Any edit that the function can see changes its fingerprint. A hash of the pickle would not work, because a
pickle holds addresses, line numbers and a notebook's cell names.
"""

import dis
import hashlib
import inspect
import io
import marshal
import random
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions, packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from freqdiff.errors import InputError

Plain = str | bytes | int | float | complex | None
SEEDED_BY_EACH_RUN = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Library:
    """A library that the user's code refers to. The walk does not descend into it."""

    package: str


@dataclass(frozen=True)
class _Import:
    """An import statement inside a function."""

    module: str
    names: tuple[str, ...] | None


def fingerprint(function: Callable[..., Any]) -> str:
    total, libraries = hashlib.sha256(), set()
    for item in _walk(function):
        if isinstance(item, _Library):
            libraries.add(item.package)
        total.update(repr(item).encode() + b"\0")
    total.update(repr([editable_source(package) for package in sorted(libraries)]).encode())
    return total.hexdigest()[:12]


def imported_inside(function: Callable[..., Any]) -> set[str]:
    """Return the packages imported inside `function`, or inside any user function that it reaches."""
    return {item.module.partition(".")[0] for item in _walk(function) if isinstance(item, _Import)}


def logs_to_default_mlflow(function: Callable[..., Any]) -> bool:
    """Return whether `function` uses MLflow without choosing a tracking store."""
    reached = [item for item in _walk(function) if isinstance(item, str | _Library)]
    return _Library("mlflow") in reached and not {"set_tracking_uri", "MlflowClient"} & set(reached)


def _walk(function: Callable[..., Any]) -> Iterator[Plain | _Library | _Import]:
    # Each value is kept alive here, so that its id cannot be reused by another.
    seen: dict[int, tuple[int, Any]] = {}
    pending: list[Any] = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, Plain | _Library | _Import):
            yield value
            pending += _imported(value) if isinstance(value, _Import) else []
        elif id(value) in seen:
            yield f"#{seen[id(value)][0]}"
        else:
            seen[id(value)] = len(seen), value
            parts = _parts(value)
            pending += [type(value).__name__, len(parts), *parts]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8)
        return [str(value.dtype), value.requires_grad, *value.shape, raw.numpy()]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), *value.shape, hashlib.sha256(value.tobytes()).digest()]
    if any(value is generator for generator in SEEDED_BY_EACH_RUN):
        return []
    if isinstance(value, CodeType | ModuleType | type | property | classmethod | staticmethod) or (
        inspect.isroutine(value) and not isinstance(value, MethodType | partial)
    ):
        return _parts_of_code(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock, for example, cannot be reduced. cloudpickle later handles or refuses it.
        return []
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _parts_of_code(value: Any) -> list[Any]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, property | classmethod | staticmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__", "__main__")):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            cells,
            *_reached(value.__code__, value.__globals__),
        ]
    module = (
        value.__name__
        if isinstance(value, ModuleType)
        else str(getattr(value, "__module__", None) or "builtins")
    )
    if isinstance(value, ModuleType | type) and is_users(module):
        # Use the members in memory, because the file may have been edited since it was imported.
        members = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc")) or callable(v)}
        members.pop("__annotate_func__", None)  # It reaches the line at which the class starts.
        return [value.__name__, value.__bases__ if isinstance(value, type) else None, members]
    wrapped = None if isinstance(value, ModuleType) else getattr(value, "__wrapped__", None)
    return [_Library(module.partition(".")[0]), module, value.__name__, wrapped]


def _reached(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that `code` loads and its imports, but not attributes named like a global."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
            yield scope[step.argval]
        elif step.opname == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in steps[index - 2 : index])
            with suppress(ImportError):
                yield _Import(resolve_name("." * level + step.argval, scope.get("__package__")), names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reached(constant, scope)


def _imported(statement: _Import) -> list[Any]:
    # A failing import is either optional, or will fail in every trial and be reported there.
    with suppress(ImportError):
        if is_users(statement.module):
            return [__import__(statement.module, fromlist=statement.names or ())]
    return [_Library(statement.module.partition(".")[0])]


def is_users(module: str) -> bool:
    """Return whether `module` is the user's own uninstalled code, which other nodes do not have."""
    return module == "__main__" or (_outside_site(module) is not None and _top(module) not in _distributed())


def editable_source(module: str) -> str | None:
    """Return a digest of the source of the module's package if `pip install -e` installed it, else None."""
    if (file := _outside_site(module)) is None or _top(module) not in _distributed():
        return None
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _top(module: str) -> str:
    return module.partition(".")[0]


def _outside_site(module: str) -> Path | None:
    """Return the module's source file if it lies outside the installed libraries, without importing it.

    This is the top-level package's file, or the module's own if that package is a bare folder.
    """
    for name in _top(module), module:
        if name in sys.modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        else:
            file = (spec := find_spec(name)) and spec.origin
        if isinstance(file, str):
            outside = file.endswith(".py") and not file.startswith(_installed()) and Path(file).is_file()
            return Path(file) if outside else None
        if name not in sys.modules and not spec:
            break
    return None


@cache
def _installed() -> tuple[str, ...]:
    ours = Path(__file__).parents[1]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), ours]
    return tuple(f"{folder}/" for folder in folders)


@cache
def _distributed() -> set[str]:
    """Return installed package names, and distribution names too, as editable installs may list no files."""
    return {
        *packages_distributions(),
        *(str(found.name).lower().replace("-", "_") for found in distributions()),
    }


class _Pickler(cloudpickle.Pickler):
    """A pickler that keeps file names for error messages. cloudpickle renames all to `<dynamic-code>`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(function: Callable[..., Any]) -> bytes:
    """Pickle `function` and the user's modules that it imports by value, since other nodes lack the code."""
    packages = imported_inside(function)
    with ExitStack() as undo:
        own = {
            name: m
            for name, m in sys.modules.copy().items()
            if is_users(name) and name == m.__name__ != "__main__"
        }
        for module in own.values():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            modules = {name: m for name, m in own.items() if name.split(".")[0] in packages}
            _Pickler(sent := io.BytesIO()).dump((function, modules))
            return sent.getvalue()
        except Exception as error:
            raise InputError(
                f"the objective cannot be sent to a worker ({error}): make that object inside the function."
            ) from error
