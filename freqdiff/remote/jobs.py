"""Starting, following and stopping jobs on the head, which outlive the SSH connection that began them."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from freqdiff.errors import FreqdiffError, InputError
from freqdiff.terminal import console

FOLDER = "freqdiff-jobs"  # in the head's home
FREQDIFF = ["python", "-P", "-m", "freqdiff"]
SUPERVISOR = ["sh", "-c", '"$@"; echo $? >"$0/status"']  # The script's $0 is the job's folder.
OUR_STATUSES = "0", "1", "2", "130"


def attach(job: str, command: Sequence[str]) -> int:
    """Start `command` unless the job is running, then relay its output and return its exit status."""
    folder = Path.home() / FOLDER / job
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if supervisor := running().get(job):
            console.print(f"Attaching to job {job}, which is already running.")
        else:
            supervisor = _start(folder, command)
    with (folder / "err").open("rb") as log:
        alive = True
        while alive:
            _, alive = psutil.wait_procs([supervisor], timeout=0.2)
            sys.stderr.buffer.write(log.read())
            sys.stderr.flush()
    if (status := (folder / "status").read_text().strip()) not in OUR_STATUSES:
        raise FreqdiffError(
            f"job {job} was killed on the head, perhaps for memory: the same command resumes it."
        )
    sys.stdout.write((folder / "out").read_text())
    return int(status)


def running() -> dict[str, psutil.Process]:
    """Return each running job's supervisor. They come from the process table, so none can be stale."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            if words[:3] == SUPERVISOR and os.getsid(process.pid) == process.pid:
                folder = Path(words[3])
                if folder.parent == Path.home() / FOLDER:
                    found[folder.name] = process
    return found


def stop(job: str | None) -> tuple[str, str | None]:
    """Interrupt a job as Ctrl-C would, and wait. Return what happened, and the job's --home, if any."""
    jobs = running()
    if not jobs:
        return "No job is running.", None
    if job is None and len(jobs) == 1:
        [job] = jobs
    if job not in jobs:
        choices = "; ".join(f"{name} ({_purpose(process)})" for name, process in jobs.items())
        raise InputError(f"name one of the running jobs: {choices}.")
    homes = [word.removeprefix("--home=") for word in jobs[job].cmdline() if word.startswith("--home=")]
    for driver in jobs[job].children():
        driver.terminate()
    jobs[job].wait()
    return f"Stopped job {job}. The command that started it resumes it.", next(iter(homes), None)


def end_with_connection() -> None:
    """End this process when stdin closes, which is SSH's only sign that its client has gone."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _start(folder: Path, command: Sequence[str]) -> psutil.Process:
    (folder / "status").write_text("")
    with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
        words = [*SUPERVISOR, str(folder), *command]
        return psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)


def _purpose(supervisor: psutil.Process) -> str:
    return " ".join(supervisor.cmdline()[len(SUPERVISOR) + 1 + len(FREQDIFF) :])
