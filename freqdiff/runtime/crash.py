"""An error in a trial, sorted by what the driver can do about it."""

import errno
from dataclasses import dataclass
from textwrap import shorten
from typing import Literal, Self

OUT_OF_GPU_MEMORY = (
    "one trial alone does not fit in GPU memory: lower train.batch, data.size or network.widths."
)
# cuBLAS and cuDNN report a full card as plain RuntimeErrors.
GPU_MEMORY_SIGNS = "OutOfMemoryError: CUDA", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"
LOST_PEER_SIGNS = "closed by peer", "reset by peer", "NCCL"


@dataclass(frozen=True)
class Crash:
    message: str
    cause: Literal["gpu_memory", "disk", "lost", "other"]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        message, library = shorten(f"{type(error).__name__}: {error}", 300) + notes, type(error).__module__
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(message, "disk")
        if any(sign in message for sign in GPU_MEMORY_SIGNS):
            return cls(message, "gpu_memory")
        if library.startswith("ray.train") or any(sign in message for sign in LOST_PEER_SIGNS):
            return cls(message, "lost")
        compiling = library.startswith(("torch._dynamo", "torch._inductor"))
        return cls(message + " (--set run.compile=false does without the compiler)" * compiling, "other")
