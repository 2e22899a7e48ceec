"""The local files that a command names, and where they go on the head."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from freqdiff.data.catalog import NAMED_SETS
from freqdiff.files import digest
from freqdiff.remote.jobs import FOLDER
from freqdiff.remote.traces import CHECKOUT

IMAGE_FLAGS = "--dataset", "--data-dir"
SMALL_FILE_FLAGS = "--space", "--settings", "--operator"


@dataclass(frozen=True)
class Input:
    source: Path
    folder: str

    @classmethod
    def named_by(cls, flag: str, value: str) -> Self | None:
        """None for a name, or a path that this machine lacks: those are for the head to find."""
        if flag not in IMAGE_FLAGS + SMALL_FILE_FLAGS or (flag == "--dataset" and value in NAMED_SETS):
            return None
        if not value or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (any text is safe)
            return None
        source = Path(os.path.abspath(Path(value).expanduser()))  # noqa: PTH100 (a link keeps its name)
        if flag == "--operator":
            from freqdiff.noise.families import FAMILIES
            from freqdiff.noise.forms import OPERATOR_FILE

            if value in FAMILIES:
                return None
            source = source / OPERATOR_FILE if source.is_dir() else source
        # Images go by place, so that only changes are copied. The rest goes by content: an edit is a new job.
        identity = str(source) if flag in IMAGE_FLAGS or not source.is_file() else source.read_bytes().hex()
        return cls(source, f"{FOLDER}/inputs/{digest(identity)[:12]}")

    @property
    def on_head(self) -> str:
        return f"{self.folder}/{self.source.name}"


def code_fingerprint() -> str:
    """Of what `ray up` ships, to tell when the head's copy is out of date."""
    files = [*CHECKOUT.glob("freqdiff/**/*.py"), *CHECKOUT.glob("search_spaces/*.yaml")]
    return digest({str(path.relative_to(CHECKOUT)): path.read_bytes().hex() for path in files})[:12]
