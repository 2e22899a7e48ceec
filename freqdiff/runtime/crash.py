"""What an error in a trial means for the job."""

import errno
import re
from dataclasses import dataclass
from textwrap import shorten
from typing import Literal, Self

from freqdiff.training.card import CompilerFailed, is_out_of_memory

LOST_PEER = re.compile("closed by peer|reset by peer|NCCL")


@dataclass(frozen=True)
class Crash:
    """An error in a trial, classified by what the driver can do about it."""

    message: str
    cause: Literal["gpu_memory", "compiler", "card", "disk", "lost", "other"]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        message = shorten(f"{type(error).__name__}: {error}", 300) + notes
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(message, "disk")
        if is_out_of_memory(error):
            return cls(message, "gpu_memory")
        if LOST_PEER.search(message):
            return cls(message, "lost")
        compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))
        if isinstance(error, CompilerFailed):
            return cls(f"The cause: {error}.", "compiler")
        return cls(message, "compiler" if compiler else "other")


ATTEMPTS = 3  # for work whose worker keeps being killed
KILLED = Crash("it crashed, was killed or called os._exit; if memory ran out, lower run.parallel", "lost")
