"""The local files that a command names, and where they go on the head."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from freqdiff.data.catalog import NAMED_SETS
from freqdiff.files import digest
from freqdiff.remote.jobs import FOLDER
from freqdiff.remote.traces import CHECKOUT
from freqdiff.user_code import FUNCTION, names_a_file

LARGE_FLAGS = "--dataset", "--data-dir", "--weights"
SMALL_FILE_FLAGS = "--space", "--settings", "--operator", "--unet", "--scheduler"
FUNCTION_FLAGS = "--family", "--operator", "--set"


@dataclass(frozen=True)
class Input:
    source: Path
    folder: str
    around: tuple[str, str] = ("", "")  # what the flag says before the path, and after it

    @classmethod
    def named_by(cls, flag: str, value: str) -> Self | None:
        """None for a name, or a path that this machine lacks: those are for the head to find."""
        if flag in FUNCTION_FLAGS and names_a_file(value):
            key, _, named = value.partition("=") if flag == "--set" else ("", "", value)
            file = (parts := FUNCTION.match(named)) and cls.named_by("--space", parts["file"])
            return (
                replace(file, around=(key and f"{key}=", named[parts.end("file") :]))
                if parts and file
                else None
            )
        if flag not in LARGE_FLAGS + SMALL_FILE_FLAGS or (flag == "--dataset" and value in NAMED_SETS):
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
        # Large inputs go by place, so only changes are copied. The rest go by content: an edit is a new job.
        identity = str(source) if flag in LARGE_FLAGS or not source.is_file() else source.read_bytes().hex()
        return cls(source, f"{FOLDER}/inputs/{digest(identity)[:12]}")

    @property
    def on_head(self) -> str:
        return f"{self.folder}/{self.source.name}".join(self.around)


def code_fingerprint() -> str:
    """Of what `ray up` ships, to tell when the head's copy is out of date."""
    files = [*CHECKOUT.glob("freqdiff/**/*.py"), *CHECKOUT.glob("search_spaces/*.yaml")]
    return digest({str(path.relative_to(CHECKOUT)): path.read_bytes().hex() for path in files})[:12]
