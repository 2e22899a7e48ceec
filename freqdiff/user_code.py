"""A user's function, named as `my.py:fn`. Its source travels with it, so workers do not need the file."""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from freqdiff.errors import InputError, unknown
from freqdiff.system import patched

FUNCTION = re.compile(r"(?P<file>.+?\.py):(?P<name>\w+)")


def names_a_file(text: object) -> bool:
    return isinstance(text, str) and (".py:" in text or text.endswith(".py"))


@dataclass(frozen=True)
class UserFunction:
    path: Path
    name: str
    code: bytes = field(repr=False)

    @classmethod
    def read(cls, text: str) -> Self:
        if not (parts := FUNCTION.fullmatch(text)):
            raise InputError(f"{text!r} should name a file and a function in it, as in my.py:fn.")
        path = Path(parts["file"]).expanduser()
        try:
            return cls(path.absolute(), parts["name"], path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.code).hexdigest()[:12]

    @property
    def function(self) -> Callable[..., Any]:
        """Return the named function, running its file once per process."""
        defined = _run(self)
        if not callable(function := defined.get(self.name)):
            functions = [name for name, value in defined.items() if inspect.isfunction(value)]
            raise unknown(f"function of {self.path.name},", self.name, functions or ["a file that has one"])
        return function

    def line_of(self, error: BaseException) -> int:
        """Return the last line number of the user's file in the traceback of `error`, or 0."""
        frames = traceback.extract_tb(error.__traceback__)
        return next((frame.lineno or 0 for frame in frames[::-1] if frame.filename == str(self.path)), 0)

    def failure(self, error: BaseException) -> InputError:
        where = f" at line {line}" if (line := self.line_of(error)) else ""
        return InputError(f"{self} failed{where}: {type(error).__name__}: {error}")

    def __str__(self) -> str:
        return f"{self.path.name}:{self.name}"


@cache
def _run(source: UserFunction) -> dict[str, Any]:
    module = ModuleType(f"freqdiff_user_{source.fingerprint}")
    module.__file__ = str(source.path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up in sys.modules.
    try:
        # Compile the source directly, because an import can reuse stale bytecode after a quick edit.
        with patched(sys, "path", [str(source.path.parent), *sys.path]):
            exec(compile(source.code, str(source.path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise source.failure(error) from error
    return vars(module)
