"""A real MLflow server on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from freqdiff.system import ending_new_children
from freqdiff.tracking.store import NO_OUTSIDE_REQUESTS


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def mlflow_server(folder, port):
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    command += [
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
        "--artifacts-destination",
        f"{folder}/files",
    ]
    environment = os.environ | NO_OUTSIDE_REQUESTS | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with ending_new_children():
        subprocess.Popen(command, env=environment, cwd=folder)
        wait_until(lambda: answers(port))
        yield
