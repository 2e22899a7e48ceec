"""A user's function as bytes for the workers, and as a fingerprint that any edit changes."""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from freqdiff.errors import InputError


def pickled(function: Callable[..., Any]) -> bytes:
    """With the code of the user's own modules, which a worker on another node could not import."""
    with ExitStack() as undo:
        for name, module in sys.modules.copy().items():
            if _is_users(name) and name == module.__name__ != "__main__":
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(function)
        except Exception as error:
            raise InputError(
                f"the objective cannot be sent to a worker ({error}): make that object inside the function."
            ) from error


def fingerprint(function: Callable[..., Any]) -> str:
    """Of its code and all that it refers to, short of installed packages and of files that it opens.

    Pickle's own bytes will not do: they hold addresses, line numbers and a notebook's cell names.
    """
    total, seen, alive = hashlib.sha256(), dict[int, int](), []
    pending: list[Any] = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes | int | float | complex | None):
            total.update(repr(value).encode() + b"\0")
        elif id(value) in seen:
            total.update(f"#{seen[id(value)]}".encode())
        else:
            seen[id(value)] = len(seen)
            alive.append(value)  # or its id could be given to another
            parts = _parts(value)
            pending += [type(value).__name__, len(parts), *parts]
    return total.hexdigest()[:12]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8)
        return [str(value.dtype), *value.shape, raw.numpy()]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [
            str(value.dtype),
            *value.shape,
            hashlib.sha256(np.ascontiguousarray(value).tobytes()).digest(),
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__, _is_users(value.__name__) and _source(value)]
    if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__", "__main__")):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, type) and _is_users(value.__module__):
        members = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc")) or callable(v)}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, property | classmethod | staticmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type) or (inspect.isroutine(value) and not inspect.ismethod(value)):
        return [str(getattr(value, "__module__", "")), value.__name__, getattr(value, "__wrapped__", None)]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # such as a lock: cloudpickle has its own ways, or has refused it already
        return []
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [
        list(part) if inspect.isgenerator(part) or hasattr(part, "__next__") else part for part in reduced
    ]


def _names(code: CodeType) -> list[str]:
    inner = [
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)
    ]
    return [*code.co_names, *inner]


def _source(module: ModuleType) -> list[Any]:
    """What it defines, as it stands in memory. Its file may have been edited since it was imported."""
    return [item for item in vars(module).items() if not item[0].startswith("__")]


def _is_users(module: str) -> bool:
    if module == "__main__":
        return True
    file = (
        vars(sys.modules[module]).get("__file__") if isinstance(sys.modules.get(module), ModuleType) else None
    )
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(_installed())
        and Path(file).is_file()
    )


@cache
def _installed() -> tuple[str, ...]:
    ours = Path(__file__).parents[1]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), ours]
    return tuple(f"{folder}/" for folder in folders)
