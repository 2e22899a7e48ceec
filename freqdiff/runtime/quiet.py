"""Keeping Ray out of the terminal and away from our signals."""

import io
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a handler of its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """A log that cannot be written, as on a full disk, must not hide the error that says so."""
    handler = logging.FileHandler(path, encoding="utf-8")
    # Tune misses the result files that we asked it not to write.
    handler.addFilter(lambda record: not record.name.endswith("experiment_analysis"))
    printed = io.StringIO()  # Ray prints its nodes' warnings
    try:
        with (
            patch.object(logging.getLogger("ray"), "handlers", [handler]),
            patch.object(logging, "raiseExceptions", False),
            redirect_stdout(printed),
        ):
            yield
    finally:
        with suppress(OSError), closing(handler), path.open("a", encoding="utf-8") as log:
            log.write(printed.getvalue())
