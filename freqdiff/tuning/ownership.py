"""Whose code a module is: an installed package's, a package's that is being edited in place, or a user's."""

import hashlib
import site
import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions, packages_distributions
from importlib.util import find_spec
from pathlib import Path


def is_users(module: str) -> bool:
    """Loose files, which other nodes do not have."""
    return module == "__main__" or (_outside_site(module) is not None and _top(module) not in _distributed())


def editable_source(module: str) -> str | None:
    """A digest of the files of its package, if that is installed with `pip install -e`."""
    if (file := _outside_site(module)) is None or _top(module) not in _distributed():
        return None
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _top(module: str) -> str:
    return module.partition(".")[0]


def _outside_site(module: str) -> Path | None:
    """The file of its top-level package, or its own where that is a bare folder. Nothing is imported."""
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
    """An editable install may list no files, and then goes by its name."""
    return {
        *packages_distributions(),
        *(str(found.name).lower().replace("-", "_") for found in distributions()),
    }
