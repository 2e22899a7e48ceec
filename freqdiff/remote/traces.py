"""What `ray up` leaves on this machine. Reading it loads no Ray and contacts nothing."""

import getpass
import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from freqdiff.errors import InputError
from freqdiff.schema import read_yaml

Config = dict[str, Any]
CHECKOUT = Path(__file__).parents[2]
SSH_SOCKETS = Path("/tmp")  # Ray ignores TMPDIR for these
_IDENTITY = "cluster_name", "file_mounts"
_USUAL_KEYS = {"aws": "ray-autoscaler_", "gcp": "ray-autoscaler_gcp_"}


def read_cluster_file(file: Path) -> Config:
    config = read_yaml(file)
    if not (
        isinstance(config, dict) and "cluster_name" in config and isinstance(config.get("provider"), dict)
    ):
        raise InputError(f"{file} is not a Ray cluster file: it needs a cluster_name and a provider.")
    return config


@dataclass(frozen=True)
class Traces:
    """None of them says that a cluster is up: `ray down` removes none. They say that it is worth asking."""

    config: Config
    launched: dict[Path, Config]  # Ray's cache of the file as each launch saw it, the newest first

    @classmethod
    def of(cls, file: Path) -> Self:
        config, launched = read_cluster_file(file), {}
        for path in sorted(Path(tempfile.gettempdir()).glob("ray-config-*"), key=_changed, reverse=True):
            with suppress(OSError, ValueError, KeyError):
                # Another user's file must not choose where our commands go.
                if path.lstat().st_uid == os.getuid():
                    cached = json.loads(path.read_bytes())["config"]
                    # Either may have been edited since, or the name given as `ray up --cluster-name`.
                    if any(config.get(key) and cached[key] == config[key] for key in _IDENTITY):
                        launched[path] = cached
        return cls(config, launched)

    @classmethod
    def nearby(cls) -> Self | None:
        """Those of cluster.yaml in this folder, or else in the checkout, if a cluster may be up."""
        for folder in dict.fromkeys([Path.cwd(), CHECKOUT]):
            with suppress(InputError):  # no such file, or one that is not Ray's
                if (traces := cls.of(folder / "cluster.yaml")).worth_asking():
                    return traces
        return None

    def worth_asking(self) -> bool:
        # Each SSH call of Ray's touches the sockets' folder. Only the keys outlive a restart of this machine.
        newest = max(map(_changed, [self._sockets, *self._keys()]))
        return bool(self.launched) or newest > _changed(self._seen_down)

    def candidates(self) -> list[Config]:
        """Launches under the file's name first, and last the file itself if its launch may have no cache."""
        name = self.config["cluster_name"]
        launches = sorted(self.launched.values(), key=lambda launch: launch["cluster_name"] != name)
        return [*launches, self.config] if self._keys() or not launches else launches

    def note_down(self) -> None:
        """Ask no more until `ray up` leaves new traces."""
        for path in self.launched:
            path.unlink(missing_ok=True)
        self._seen_down.parent.mkdir(exist_ok=True)
        self._seen_down.touch()

    @property
    def _sockets(self) -> Path:
        return (
            SSH_SOCKETS
            / f"ray_ssh_{_short_hash(getpass.getuser())}"
            / _short_hash(self.config["cluster_name"])
        )

    @property
    def _seen_down(self) -> Path:
        """Beside the sockets, so that whatever clears those clears this."""
        return self._sockets.with_suffix(".down")

    def _keys(self) -> list[Path]:
        provider = self.config["provider"]
        name = provider.get("key_pair", {}).get("key_name") or _USUAL_KEYS.get(provider.get("type"))
        return list(Path("~/.ssh").expanduser().glob(f"{name}*.pem")) if name else []


def _changed(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def _short_hash(text: str) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()[:10]
