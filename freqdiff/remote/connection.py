"""Finding a cluster's head from what `ray up` left on this machine, and reaching it over SSH."""

import getpass
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Self

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.runtime.cluster import cluster_address
from freqdiff.schema import read_yaml
from freqdiff.system import on_head
from freqdiff.terminal import console

if TYPE_CHECKING:
    from freqdiff.data.sources.resolve import Source


Config = dict[str, Any]
CHECKOUT = Path(__file__).parents[2]
SSH_SOCKETS = Path("/tmp")  # Ray keeps its SSH sockets here, whatever TMPDIR says.
_IDENTITY = "cluster_name", "file_mounts"
_USUAL_KEYS = {"aws": "ray-autoscaler_", "gcp": "ray-autoscaler_gcp_"}

SSH_FAILED = 255
FILES_VANISHED = 24  # rsync's status when a running job removes a file that it had listed
SECONDS_FOR_THE_PROVIDER = 60
# Commands run in the same shell as Ray's. Its start-up output is dropped, and it never parses the arguments.
IN_A_SHELL = ["bash", "--login", "-i", "-c", 'source ~/.bashrc; cd; exec "$@" >&3 2>&4', "bash"]
QUIET_START = "3>&1 4>&2 >/dev/null 2>&1"


def read_cluster_file(file: Path) -> Config:
    config = read_yaml(file)
    if not (
        isinstance(config, dict) and "cluster_name" in config and isinstance(config.get("provider"), dict)
    ):
        raise InputError(f"{file} is not a Ray cluster file: it needs a cluster_name and a provider.")
    return config


@dataclass(frozen=True)
class Traces:
    """Files that `ray up` left here. `ray down` leaves them too, so they only show a cluster may be up."""

    config: Config
    launched: dict[Path, Config]  # Ray's cached copy of the cluster file from each launch, newest first

    @classmethod
    def of(cls, file: Path) -> Self:
        config, launched = read_cluster_file(file), {}
        for path in sorted(Path(tempfile.gettempdir()).glob("ray-config-*"), key=_changed, reverse=True):
            with suppress(OSError, ValueError, KeyError):
                # Another user's file must not choose where our commands go.
                if path.lstat().st_uid == os.getuid():
                    cached = json.loads(path.read_bytes())["config"]
                    # One match is enough: the file may have been edited, or `--cluster-name` given.
                    if any(config.get(key) and cached[key] == config[key] for key in _IDENTITY):
                        launched[path] = cached
        return cls(config, launched)

    @classmethod
    def nearby(cls) -> Self | None:
        """Return the traces of cluster.yaml in this folder or the checkout, if its cluster may be up."""
        for folder in dict.fromkeys([Path.cwd(), CHECKOUT]):
            with suppress(InputError):  # The file is missing, or is not a Ray cluster file.
                if (traces := cls.of(folder / "cluster.yaml")).worth_asking():
                    return traces
        return None

    def worth_asking(self) -> bool:
        # Ray touches the sockets' folder on each SSH call. Only the keys survive a reboot of this machine.
        newest = max(map(_changed, [self._sockets, *self._keys()]))
        return bool(self.launched) or newest > _changed(self._seen_down)

    def candidates(self) -> list[Config]:
        """Return the cached launches, same name first, and then the file itself if a cache may be lost."""
        name = self.config["cluster_name"]
        launches = sorted(self.launched.values(), key=lambda launch: launch["cluster_name"] != name)
        return [*launches, self.config] if self._keys() or not launches else launches

    def note_down(self) -> None:
        """Record that the cluster is down, so the provider is not asked again until the next `ray up`."""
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
        """Return the marker of `note_down`. It lies beside the sockets, so that both are cleared together."""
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


@dataclass(frozen=True)
class Head:
    cluster: str
    login: str
    ssh_options: list[str]

    def command(self, words: Sequence[str], options: Sequence[str] = ()) -> list[str]:
        """Return the SSH command that runs `words` in the head's home folder."""
        return [*self._ssh, *options, "--", self.login, f"{shlex.join([*IN_A_SHELL, *words])} {QUIET_START}"]

    def run(self, *words: str) -> subprocess.CompletedProcess[str]:
        """Run a command on the head, capturing its stdout and letting its stderr through."""
        return subprocess.run(
            self.command(words), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def send(self, sources: Sequence[Path], folder: str, but: Sequence[str] = ()) -> None:
        """Put files or folders, under their own names, into `folder` on the head."""
        self.run("mkdir", "-p", folder)
        self._rsync(but, "--copy-links", *map(str, sources), f"{self.login}:{folder}/")

    def bring(self, folder: str, to: Path, but: Sequence[str] = ()) -> None:
        """Make `to` a copy of a folder on the head, without the files that match the patterns in `but`."""
        # Versions of rsync quote a remote path differently, so the head's shell enters the folder.
        enter = f"--rsync-path=cd -- {shlex.quote(folder)} && rsync"
        self._rsync(but, enter, f"{self.login}:./", str(to))

    def check(self) -> None:
        probe = self.command(["python", "-P", "-c", "import freqdiff"])
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode == SSH_FAILED:
            raise _unreachable(self.cluster, done.stderr)
        if done.returncode:
            raise FreqdiffError(
                f"freqdiff is not installed on the head of cluster {self.cluster}: "
                "let `ray up` finish or run it again, or pass --local to use this machine."
            )

    @property
    def _ssh(self) -> list[str]:
        return ["ssh", *self.ssh_options, "-o", "LogLevel=ERROR"]

    def _rsync(self, but: Sequence[str], *arguments: str) -> None:
        command = ["rsync", "--recursive", "--times", "--delete", "--rsh", shlex.join(self._ssh)]
        command += [*(f"--exclude={pattern}" for pattern in but), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode not in (0, FILES_VANISHED):
            cause = shorten(done.stderr, 250)
            raise FreqdiffError(f"cannot copy between this machine and cluster {self.cluster}: {cause}")


def find_head(file: Path | None = None, local: bool = False) -> Head | None:
    """Return the head that a command should run on, or None if it should run in this process."""
    if file and local:
        raise InputError("--cluster and --local contradict each other: keep one.")
    if local or on_head():
        return None
    if file:
        if not (head := _ask_provider([read_cluster_file(Path(file).expanduser())])):
            raise InputError(
                f"the cluster in {file} is not up: run `ray up {file}`, or pass --local instead."
            )
        return head
    if os.environ.get("RAY_ADDRESS") or cluster_address() or not (traces := Traces.nearby()):
        return None
    if not (head := _ask_provider(traces.candidates())):
        traces.note_down()
        console.print(f"Cluster {traces.config['cluster_name']} is down, so this machine is used.")
    return head


def _ask_provider(configs: list[Config]) -> Head | None:
    name = configs[0]["cluster_name"]
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "freqdiff.runtime.ray_compat"],
            input=json.dumps(configs),
            capture_output=True,
            text=True,
            timeout=SECONDS_FOR_THE_PROVIDER,
            env={"BOTO_MAX_RETRIES": "1"} | os.environ,  # Ray's 12 retries take minutes when offline.
        )
    except subprocess.TimeoutExpired:
        raise _unreachable(name, f"its provider gave no answer in {SECONDS_FOR_THE_PROVIDER} s") from None
    if done.returncode:
        raise _unreachable(name, done.stderr)
    found = json.loads(done.stdout)
    return found and Head(**found)


def _unreachable(cluster: str, log: str) -> FreqdiffError:
    # A traceback's cause is its last line, except where Ray has caught a provider's error and aborted.
    lines = log.strip().splitlines() or ["no reason given"]
    cause = next((line for line in reversed(lines) if "An error occurred" in line), lines[-1])
    return FreqdiffError(
        f"cannot reach the head of cluster {cluster} ({shorten(cause, 200).rstrip('.')}): "
        "check your network and credentials, or pass --local to use this machine."
    )


def refuse_download_beside_a_cluster(source: "Source | None", local: bool) -> None:
    """Refuse to download data here while a cluster is up. This is for commands that are never forwarded."""
    if source and source.downloads() and (head := find_head(local=local)):
        raise InputError(
            f"this would download {source.name} here while cluster {head.cluster} is up: "
            "run it on the head (`ray attach`), or pass --local."
        )
