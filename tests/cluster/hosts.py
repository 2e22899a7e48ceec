"""A laptop and two nodes with sshd, in their own namespaces: one bridge, no route out, no shared disk."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.servers import wait_until
from tests.support import ROOT

ADDRESSES = {"laptop": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3"}
HOME = "/tmp/home"  # each host has its own /tmp
HELPERS = Path(__file__).parent  # programs that run on the hosts
SSHD = "/usr/sbin/sshd"
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "eth0",
}
ETC = {
    "passwd": f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n",
    "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items()),
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
BOOT = f"""
    mount --bind "$1" /tmp; hostname "$2"; shift 2; ip link set lo up
    for file in {" ".join(ETC)}; do mount --bind /tmp/etc/$file /etc/$file; done
    mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run; mkdir /run/sshd
    touch /tmp/booted; exec "$@"
"""


class Host:
    def __init__(self, name, disk, pid, namespaces):
        self.name, self.disk, self.pid, self.namespaces = name, disk, pid, namespaces
        self.home = disk / "home"
        self.environment = {"PATH": f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/bin", "HOME": HOME, **OFFLINE}
        self.started = []

    def start(self, *words, **environment):
        """Run in the host's home, as a terminal's job would. Output goes to the files `.out` and `.err`."""
        out, err = (self.disk / f"{len(self.started)}.{stream}" for stream in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                [
                    "nsenter",
                    f"--target={self.pid}",
                    *self.namespaces,
                    "env",
                    f"--chdir={HOME}",
                    *map(str, words),
                ],
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        process.out, process.err = out, err
        self.started.append(process)
        return process

    def run(self, *words, status=0, **environment):
        process = self.start(*words, **environment)
        assert process.wait(timeout=600) == status, process.out.read_text() + process.err.read_text()
        return process.out.read_text(), process.err.read_text()


@contextmanager
def host(name, folder, key=None):
    """With a key, a machine that runs sshd, whose processes all end with it."""
    if os.geteuid() or not (Path(SSHD).exists() and shutil.which("rsync") and shutil.which("ip")):
        pytest.skip("needs root, sshd, rsync and ip")
    if ROOT.is_relative_to("/tmp") or Path(sys.prefix).is_relative_to("/tmp"):
        pytest.skip("the test hosts cannot see a checkout under /tmp")
    disk = folder / name
    files = {f"etc/{file}": text for file, text in ETC.items()}
    files["home/ray_bootstrap_config.yaml"] = "provider: {type: local}\n"  # or Ray asks which cloud this is
    for file, text in files.items():
        (disk / file).parent.mkdir(parents=True, exist_ok=True)
        (disk / file).write_text(text)
    namespaces, own_processes, program = ["--net", "--mount", "--uts"], [], ["sleep", "infinity"]
    if key:
        shutil.copy(key, disk / "host_key")
        shutil.copy(key.with_suffix(".pub"), disk / "authorized")
        namespaces, own_processes = [*namespaces, "--pid"], ["--fork", "--kill-child", "--mount-proc"]
        program = [SSHD, "-D", "-f", "/dev/null", "-h", "/tmp/host_key", "-E", "/tmp/sshd.log"]
        program += ["-oAuthorizedKeysFile=/tmp/authorized", "-oStrictModes=no"]
    holder = psutil.Popen(
        ["unshare", *namespaces, *own_processes, "sh", "-ec", BOOT, "sh", disk, name, *program]
    )
    made = Host(name, disk, holder.pid, namespaces)
    try:
        wait_until((disk / "booted").exists, seconds=20)
        if key:
            made.pid = holder.children()[0].pid
        yield made
    finally:
        for process in made.started:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        holder.kill()
        holder.wait()


@contextmanager
def laptop_with_checkout(folder):
    """Its home is a copy of the checkout, whose code it runs."""
    with host("laptop", folder) as laptop:
        for name in "freqdiff", "jobs", "search_spaces":
            shutil.copytree(ROOT / name, laptop.home / name)
        for name in "pyproject.toml", "README.md", "cluster.yaml":
            shutil.copy(ROOT / name, laptop.home)
        laptop.environment["PYTHONPATH"] = f"{HOME}:{HELPERS}"
        yield laptop


@contextmanager
def network(folder):
    with ExitStack() as stack:
        laptop = stack.enter_context(laptop_with_checkout(folder))
        laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        laptop.run("ip", "link", "add", "eth0", "type", "bridge")
        nodes = [stack.enter_context(host(name, folder, laptop.home / "key")) for name in ("head", "worker")]
        for node in nodes:
            laptop.run("ip", "link", "add", node.name, "type", "veth", "peer", "eth0", "netns", node.pid)
            laptop.run("ip", "link", "set", node.name, "master", "eth0", "up")
        for member in laptop, *nodes:
            member.run("ip", "address", "add", f"{ADDRESSES[member.name]}/24", "dev", "eth0")
            member.run("ip", "link", "set", "eth0", "up")
        yield laptop, *nodes
