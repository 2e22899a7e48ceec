"""Standard folders, crash-safe writes, checks of output folders, and versioned JSON files."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from freqdiff.errors import InputError

_PACKAGE = Path(__file__).parent
# The search spaces are inside the package in a wheel, and beside the package in a checkout.
SEARCH_SPACES = (_PACKAGE if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent) / "search_spaces"
FAMILY_NAMES = sorted(path.stem for path in SEARCH_SPACES.glob("*.yaml"))
DRAFT = ".freqdiff-draft-"


def cache_dir() -> Path:
    """Return the folder of prepared images and reference features. Deleted entries are rebuilt on demand."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "freqdiff")
    return Path(os.environ.get("FREQDIFF_CACHE", default)).expanduser().absolute()


def digest(*parts: Any) -> str:
    """Return a stable hexadecimal hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch file that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def folder_atomically(folder: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `folder` if the block succeeds. `folder` must be absent or empty."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be replaced, and replacing the current folder would strand the user's shell.
    stays = folder.is_dir() and (folder.is_mount() or folder == Path.cwd() or not is_writable(folder.parent))
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder if stays else folder.parent) as scratch:
        yield (draft := Path(scratch, "draft"))
        if stays:
            for path in list(draft.iterdir()):
                path.rename(folder / path.name)
        else:
            draft.replace(folder)


def require_empty(folder: Path) -> None:
    """Raise unless `folder` can take a command's output, so that this fails before hours of work."""
    if folder.exists() and not (folder.is_dir() and all(p.name.startswith(DRAFT) for p in folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and nothing is overwritten: choose another --out."
        )
    require_writable(folder, "--out")


def require_writable(folder: Path, option: str) -> None:
    if not is_writable(folder):
        raise InputError(f"cannot write in {folder}: choose another {option}.")


def is_writable(folder: Path) -> bool:
    """Return whether `folder` is writable or could be created, without creating anything."""
    nearest = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def stamp(kind: str, version: int, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` with the name and version of its file format added."""
    return {"format": f"freqdiff-{kind}", "version": version, **content}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def read_stamped(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a JSON file that `stamp` marked, refusing other formats and later versions."""
    return unstamped(read_json(path), str(path), kind, version)


def unstamped(content: Any, path: str, kind: str, version: int) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != f"freqdiff-{kind}":
        raise InputError(f'{path} is not a freqdiff {kind}: it lacks "format": "freqdiff-{kind}".')
    if (found := content.get("version")) not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {found!r}; this release reads up to {version}. Upgrade freqdiff."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}
