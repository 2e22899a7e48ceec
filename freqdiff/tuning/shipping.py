"""A user's function as bytes for the workers."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cloudpickle

from freqdiff.errors import InputError
from freqdiff.tuning.fingerprint import imported_inside
from freqdiff.tuning.ownership import is_users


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
            return cloudpickle.dumps(
                (function, {name: m for name, m in own.items() if name.split(".")[0] in packages})
            )
        except Exception as error:
            raise InputError(
                f"the objective cannot be sent to a worker ({error}): make that object inside the function."
            ) from error
