"""A user's function as bytes for the workers."""

import io
import marshal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

import cloudpickle

from freqdiff.errors import InputError
from freqdiff.tuning.fingerprint import imported_inside
from freqdiff.tuning.ownership import is_users


class _Pickler(cloudpickle.Pickler):
    """cloudpickle calls every file `<dynamic-code>`. This keeps the names, so that errors can give them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(function: Callable[..., Any]) -> bytes:
    """It and the user's modules that it imports as it runs, with their code: another node has none of it."""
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
