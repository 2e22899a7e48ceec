"""Run a command, and print when each of its lines came and the most memory its processes held.

python benchmarks/timed.py freqdiff search --dataset mnist-5k --family power_law
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

TRIAL_PROCESSES = "ray::RayTrainWorker", "ray::ImplicitFunc"  # ours, and the stock rival's
READING_SECONDS = 2.5


@dataclass
class Timing:
    seconds: float = 0.0
    lines: list[str] = field(default_factory=list)
    peak_bytes: int = 0  # PSS: memory that processes share is counted once
    cpu_beside_trials: float = 0.0  # seconds that other processes used while trials were running
    cpu: dict[int, float] = field(default_factory=dict)

    def read(self, root):
        held, workers, others = 0, 0.0, 0.0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                held += process.memory_full_info().pss
                before, self.cpu[process.pid] = self.cpu.get(process.pid, 0), sum(process.cpu_times()[:2])
                if "".join(process.cmdline()).startswith(TRIAL_PROCESSES):
                    workers += self.cpu[process.pid] - before
                else:
                    others += self.cpu[process.pid] - before
        self.peak_bytes = max(self.peak_bytes, held)
        # Workers are also busy as they start, which is before any phase is announced.
        if workers > READING_SECONDS and any(" to go." in line for line in self.lines):
            self.cpu_beside_trials += others


def run_timed(arguments, environment=None, echo=False):
    timing, start = Timing(), time.monotonic()
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = psutil.Popen(list(map(str, arguments)), env=os.environ | (environment or {}), **merged)

    def watch():
        while command.poll() is None:
            with suppress(psutil.Error):
                timing.read(command)
            time.sleep(READING_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
    for line in command.stdout:
        timing.lines.append(line)
        if echo:
            print(f"{time.monotonic() - start:6.1f}  {line}", end="", flush=True)
    if status := command.wait():
        sys.exit(f"{''.join(timing.lines[-30:]) * (not echo)}{arguments} ended with status {status}")
    timing.seconds = time.monotonic() - start
    return timing


if __name__ == "__main__":
    result = run_timed(sys.argv[1:], echo=True)
    print(f"exit after {result.seconds:.1f} s; peak memory {result.peak_bytes / 1e9:.2f} GB")
