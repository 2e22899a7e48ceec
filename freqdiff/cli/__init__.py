"""The command line: every ending becomes one line and an exit status."""

import errno
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from freqdiff.cli.commands import app
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.processes import collect_garbage_rarely
from freqdiff.progress import console

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM. Not a KeyboardInterrupt, which libraries catch and turn into something else."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_garbage_rarely()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _interrupt)
    warnings.showwarning = lambda message, *_, **__: console.print(f"note: {message}")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    sys.exit(run(arguments or ["--help"]))


def run(arguments: Sequence[str]) -> int:
    try:
        with _unwrapping_interrupts():
            return app(arguments, prog_name="freqdiff", standalone_mode=False) or 0
    except Interrupted:
        console.print("Interrupted.")
        return INTERRUPTED
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See --help.", BAD_INPUT)
    except FreqdiffError as error:
        return _fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return _fail(
            f"the disk is full ({error}): free some space and run this again." if full else str(error), FAILED
        )


@contextmanager
def _unwrapping_interrupts() -> Iterator[None]:
    """One that lands in Ray's compiled code comes out as a SystemError."""
    try:
        yield
    except Exception:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:  # as `_interrupt` leaves it
            raise Interrupted from None
        raise


def _fail(message: str, status: int) -> int:
    console.print("error:", " ".join(message.splitlines()))
    return status


def _interrupt(*_: Any) -> NoReturn:
    # A second signal must not cut short the clean-up that ends Ray's processes.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    raise Interrupted
