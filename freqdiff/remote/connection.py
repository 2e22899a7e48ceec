"""Finding a cluster's head, and reaching it over SSH."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.head import on_head
from freqdiff.progress import console
from freqdiff.remote.traces import Config, Traces, read_cluster_file
from freqdiff.runtime.cluster import cluster_address

if TYPE_CHECKING:
    from freqdiff.data.sources import Source

SSH_FAILED = 255
SECONDS_FOR_THE_PROVIDER = 60
# The shell that Ray's own commands get. What it prints as it starts is dropped, and our words stay arguments.
IN_A_SHELL = ["bash", "--login", "-i", "-c", 'source ~/.bashrc; cd; exec "$@" >&3 2>&4', "bash"]
QUIET_START = "3>&1 4>&2 >/dev/null 2>&1"


@dataclass(frozen=True)
class Head:
    cluster: str
    login: str
    ssh_options: list[str]

    def command(self, words: Sequence[str], options: Sequence[str] = ()) -> list[str]:
        """What runs `words` in the head's home."""
        return [*self._ssh, *options, "--", self.login, f"{shlex.join([*IN_A_SHELL, *words])} {QUIET_START}"]

    def run(self, *words: str) -> subprocess.CompletedProcess[str]:
        """Its stderr is ours, and its stdout is returned."""
        return subprocess.run(
            self.command(words), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def send(self, source: Path, folder: str) -> None:
        """Put a file or folder, under its own name, into `folder` on the head."""
        self.run("mkdir", "-p", folder)
        self._rsync("--copy-links", "--delete", str(source), f"{self.login}:{folder}/")

    def bring(self, folder: str, to: Path) -> None:
        self._rsync(f"{self.login}:{folder}/", str(to))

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

    def _rsync(self, *arguments: str) -> None:
        command = ["rsync", "--recursive", "--times", "--rsh", shlex.join(self._ssh), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            cause = shorten(done.stderr, 250)
            raise FreqdiffError(f"cannot copy between this machine and cluster {self.cluster}: {cause}")


def find_head(file: Path | None = None, local: bool = False) -> Head | None:
    """The head that a command belongs on, or None if it belongs in this process."""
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
            [sys.executable, "-P", "-m", "freqdiff.remote.provider"],
            input=json.dumps(configs),
            capture_output=True,
            text=True,
            timeout=SECONDS_FOR_THE_PROVIDER,
            env={"BOTO_MAX_RETRIES": "1"} | os.environ,  # Ray's twelve take minutes without a network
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
    """For work that is never forwarded."""
    if source and source.downloads() and (head := find_head(local=local)):
        raise InputError(
            f"this would download {source.name} here while cluster {head.cluster} is up: "
            "run it on the head (`ray attach`), or pass --local."
        )
