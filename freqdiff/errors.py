"""The errors that are shown to users as a one-line message."""

from collections.abc import Iterable
from difflib import get_close_matches


class FreqdiffError(Exception):
    """The work could not be done. The command exits with 1."""


class InputError(FreqdiffError, ValueError):
    """The user's input is wrong. The message names the input and the remedy; the command exits with 2."""


class Diverged(FreqdiffError):
    """A loss, samples or their features are not finite. A trial that raises this is diverged, not failed."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not in `known`, suggesting the nearest known name."""
    known = list(known)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}."
    return InputError(f"unknown {kind} {name!r}: {remedy}")
