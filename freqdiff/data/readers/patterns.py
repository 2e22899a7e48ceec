"""The patterns of `data.include` and `data.exclude`."""

import glob
import posixpath
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits the file, or a folder or archive that holds it, at any depth and in any case."""
    return any(_starts_with(_parts(name), ["**", *_parts(pattern)]) for pattern in patterns)


def choosing(wanted: Sequence[str], others: Sequence[str]) -> str | None:
    """Return a pattern that fits every `wanted` name and none of the `others`, if a simple one does."""
    parts = wanted[0].split("/")
    endings = [f"*{ending}" for part in reversed(parts) if (ending := posixpath.splitext(part)[1])]
    for pattern in (*map(glob.escape, parts), *endings):
        if all(matches(name, [pattern]) for name in wanted) and not any(
            matches(name, [pattern]) for name in others
        ):
            return pattern
    return None


def _parts(path: str) -> list[str]:
    return [part for part in path.lower().split("/") if part not in ("", ".")]


def _starts_with(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_starts_with(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _starts_with(parts[1:], pattern[1:])
