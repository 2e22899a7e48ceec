"""The command as users run it: real processes, Ray, MLflow and Inception."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.servers import wait_until
from tests.support import ROOT, TINY

# A network of its own that holds only loopback, so that whatever is attempted, nothing leaves.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TRACED = [
    "strace",
    "-f",
    "--seccomp-bpf",
    "-qq",
    "-e",
    "signal=none",
    "-e",
    "trace=bind,connect,sendto,sendmsg,sendmmsg",
]


class Command:
    """Knows every process that it has seen the command start."""

    def __init__(self, arguments, folder, environment):
        self.out, self.err = (folder / f"{id(self)}.{name}" for name in ("out", "err"))
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = psutil.Popen(
                arguments, cwd=folder, env=environment, stdout=out, stderr=err, start_new_session=True
            )
        self.family, self.looked = set(), 0

    def look(self):
        self.looked = time.monotonic()
        with suppress(psutil.Error):
            self.family.update(self.process.children(recursive=True))

    def wait_for(self, condition):
        def met():
            if time.monotonic() - self.looked > 1:  # listing processes is slow
                self.look()
            running, result = self.process.poll() is None, condition()
            assert result or running, self.err.read_text()
            return result

        return wait_until(met)

    def wait(self):
        self.wait_for(lambda: self.process.poll() is not None)
        return self.process.returncode

    def result(self):
        assert self.wait() == 0, self.err.read_text()
        assert not self.survivors()
        return json.loads(self.out.read_text())

    def survivors(self, title=""):
        alive = []
        for process in self.family:
            with suppress(psutil.Error):
                if (
                    process.is_running()
                    and process.status() != "zombie"
                    and title in " ".join(process.cmdline())
                ):
                    alive.append(process)
        return alive

    def end(self):
        self.look()
        for process in [self.process, *self.survivors()]:
            with suppress(psutil.Error):
                process.kill()


class Shell:
    def __init__(self, folder):
        self.folder, self.home, self.commands = folder, folder / "freqdiff-runs", []
        (folder / "tiny.yaml").write_text(json.dumps(TINY))

    def start(self, *arguments, prefix=(), **environment):
        command = Command([*prefix, *map(str, arguments)], self.folder, os.environ | environment)
        self.commands.append(command)
        return command

    def search(self, *flags, program=(sys.executable, ROOT / "jobs/search.py"), **options):
        return self.start(
            *program, "--dataset", "mnist-5k", "--settings", "tiny.yaml", "--json", *flags, **options
        )

    def runs(self):
        """The ledger's runs, by name."""
        return {
            path.stem: json.loads(path.read_text()) for path in self.home.glob("searches/*/runs/[!.]*.json")
        }

    def checkpoints(self, pattern="*"):
        return list(self.home.glob(f"searches/*/checkpoints/{pattern}/state.safetensors"))

    def traced(self):
        """A prefix that isolates a command and records its addresses, with none of our switches inherited."""
        if (
            not shutil.which("strace")
            or not shutil.which("unshare")
            or subprocess.run([*ISOLATED, "true"]).returncode
        ):
            pytest.skip("needs strace, ip and permission to make a network namespace")
        switches = [
            name
            for name in os.environ
            if re.match("RAY_|MLFLOW_|AWS_|GLOO_|DO_NOT_TRACK|HF_HUB_OFFLINE|CI$|PYTEST", name)
        ]
        bare = ["env", *(f"--unset={name}" for name in switches), f"HOME={self.folder}"]
        return [*ISOLATED, *TRACED, "-A", "-o", str(self.folder / "trace"), *bare]

    def addresses(self):
        found = re.findall(
            r'inet_addr\("(.*?)"\)|inet_pton\(AF_INET6, "(.*?)"', (self.folder / "trace").read_text()
        )
        # A name lookup is a request too, even where the resolver is on loopback.
        lookups = {"DNS"} if "port=htons(53)" in (self.folder / "trace").read_text() else set()
        return {"".join(pair).removeprefix("::ffff:").replace("::1", "127.0.0.1") for pair in found} | lookups
