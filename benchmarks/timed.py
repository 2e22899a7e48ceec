"""Run a command, and print when each of its lines came and the most memory its processes held.

python benchmarks/timed.py freqdiff search --dataset mnist-5k --family power_law
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil


def proportional_bytes(root: psutil.Process) -> int:
    """PSS: memory that processes share is counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    start, peak = time.monotonic(), 0
    command = psutil.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def watch() -> None:
        nonlocal peak
        while command.poll() is None:
            peak = max(peak, proportional_bytes(command))
            time.sleep(5)

    threading.Thread(target=watch, daemon=True).start()
    for line in command.stdout:
        print(f"{time.monotonic() - start:6.1f}  {line}", end="", flush=True)
    status = command.wait()
    print(f"exit {status} after {time.monotonic() - start:.1f} s; peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
