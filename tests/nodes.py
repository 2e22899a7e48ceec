"""Stock Ray nodes in a network of their own, which has no route out. Workers share no files with the head."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "192.0.2.1"


class Nodes:
    def __init__(self, shell, scratch):
        self.shell, self.scratch, self.workers = shell, scratch, 0
        # A home that holds a cluster file keeps Ray from asking the cloud metadata addresses.
        (shell.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self.environment = {
            "HOME": str(shell.folder),
            "HF_HOME": HF_HOME,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "for-this-test",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "1000",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        addresses = " && ".join(f"ip address add 192.0.2.{n}/32 dev lo" for n in range(1, 5))
        network = ["unshare", "--map-root-user", "--net", "sh", "-c"]
        holder = self.start(
            *network, f"ip link set lo up && {addresses} && echo up && exec sleep 3600", enter=False
        )
        holder.wait_for(holder.out.read_text)
        self.inside = [
            "nsenter",
            "--target",
            str(holder.process.pid),
            "--user",
            "--net",
            "--preserve-credentials",
        ]

    def start(self, *arguments, enter=True, **environment):
        return self.shell.start(
            *arguments, prefix=self.inside if enter else (), **self.environment | environment
        )

    def head(self, *flags):
        return self._node([], HEAD, "--head", "--port=6379", *flags)

    def worker(self, *flags):
        self.workers += 1
        hidden = [self.shell.folder, self.scratch, os.environ["FREQDIFF_CACHE"], HF_HOME, "/dev/shm"]
        mounts = " && ".join(f"mount -t tmpfs tmpfs {shlex.quote(str(folder))}" for folder in hidden)
        apart = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'{mounts} && cd / && TMPDIR={self.scratch} exec "$@"',
            "sh",
        ]
        return self._node(apart, f"192.0.2.{1 + self.workers}", f"--address={HEAD}:6379", *flags)

    def search(self, *flags, **options):
        return self.shell.search(
            *flags, prefix=self.inside, RAY_ADDRESS=f"{HEAD}:6379", **self.environment, **options
        )

    def checkpoints_on(self, worker):
        return list(
            Path(f"/proc/{worker.process.pid}/root{self.scratch}").glob("freqdiff-*/*/state.safetensors")
        )

    def _node(self, prefix, address, *flags):
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        node = self.start(
            *prefix,
            RAY,
            "start",
            "--block",
            f"--node-ip-address={address}",
            *ports,
            *flags,
            PYTHONUNBUFFERED="1",
        )
        node.wait_for(lambda: "Ray runtime started" in node.out.read_text())
        return node


@contextmanager
def own_network(shell):
    if (
        not shutil.which("nsenter")
        or subprocess.run(
            ["unshare", "--map-root-user", "--net", "ip", "link"], capture_output=True
        ).returncode
    ):
        pytest.skip("needs ip, nsenter and permission to make namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        try:
            yield Nodes(shell, scratch)
        finally:
            for command in shell.commands:
                command.end()
