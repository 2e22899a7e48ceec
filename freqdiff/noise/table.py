"""Values over the frequency plane, for operators that are more than a formula."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from freqdiff.errors import InputError


@dataclass(frozen=True)
class Table:
    """Immutable and hashable, as an operator must be."""

    size: tuple[int, int]
    float64: bytes = field(repr=False)

    @classmethod
    def of(cls, values: Any, what: str, frequencies: Sequence[np.ndarray] = ()) -> Self:
        """(H, W) `values` in fft2 order, refused unless real noise can have them as amplitudes."""
        try:
            table = np.asarray(values).astype("<f8", casting="same_kind")
        except (TypeError, ValueError):
            raise InputError(f"{what} should be an (H, W) array of real numbers.") from None
        if table.ndim != 2 or not table.size:
            raise InputError(f"{what} should have the shape (H, W), not {table.shape}.")
        fy, fx = frequencies or np.meshgrid(*map(np.fft.fftfreq, table.shape), indexing="ij")

        def refuse(wrong: np.ndarray, problem: str) -> None:
            if wrong.any():
                first = f"{table[wrong][0]:g} at fy={fy[wrong][0]:g}, fx={fx[wrong][0]:g}"
                raise InputError(f"{what} are {problem}. The first such is {first}.")

        refuse(~np.isfinite(table), "not finite")
        refuse(table < 0, "negative")
        mirrored = np.roll(table[::-1, ::-1], 1, (0, 1))
        uneven = ~np.isclose(table, mirrored, rtol=1e-4, atol=1e-6 * table.max())
        refuse(uneven, "asymmetric, and real noise needs w(fy, fx) = w(−fy, −fx)")
        return cls((table.shape[0], table.shape[1]), ((table + mirrored) / 2).tobytes())

    @property
    def values(self) -> Tensor:
        return torch.frombuffer(bytearray(self.float64), dtype=torch.float64).view(self.size)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.float64).hexdigest()[:8]
