"""The command line's entry point, which turns errors and interrupts into one line and an exit status."""

import atexit
import errno
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from freqdiff.cli.commands import app
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.system import collect_garbage_rarely, keep_freed_memory
from freqdiff.terminal import console

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    atexit.register(_close_stderr)  # It is registered first so that it runs last.
    collect_garbage_rarely()
    keep_freed_memory()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _interrupt)
    warnings.showwarning = lambda message, *_, **__: console.print(f"note: {message}")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    status = run(arguments or ["--help"])
    gc.freeze()  # Otherwise Python spends seconds on garbage collection as it exits.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    try:
        status = app(arguments, prog_name="freqdiff", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See --help.", BAD_INPUT)
    except FreqdiffError as error:
        return _fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return _fail(
            f"the disk is full ({error}): free some space and run this again." if full else str(error), FAILED
        )
    # Typer turns a KeyboardInterrupt into this status. For `ui`, that is the usual way to end.
    if status == INTERRUPTED and arguments[0] != "ui":
        console.print("Interrupted. If you run it again, the same command carries on.")
    return status


def _fail(message: str, status: int) -> int:
    console.print("error:", " ".join(message.splitlines()))
    return status


def _close_stderr() -> None:
    """Triton would report the objects that `gc.freeze` keeps as leaks, as the interpreter shuts down."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _interrupt(*_: Any) -> NoReturn:
    # A second signal must not cut short the clean-up that ends Ray's processes.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
