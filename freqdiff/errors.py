"""The errors that reach users as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class FreqdiffError(Exception):
    """The work could not be done. The command exits with 1."""


class InputError(FreqdiffError, ValueError):
    """Something the user gave is wrong. The message names it and the remedy; the command exits with 2."""


class Diverged(FreqdiffError):
    """A loss, samples or their features are no longer finite. In a trial this is an ending, not an error."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion."""
    known = list(known)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}."
    return InputError(f"unknown {kind} {name!r}: {remedy}")
