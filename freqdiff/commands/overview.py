"""What was read from a data set, as lines of the plan, as JSON and as a contact sheet."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from freqdiff.data.dataset import Dataset
from freqdiff.data.splits import SPLITS
from freqdiff.files import cache_dir
from freqdiff.report.contact_sheet import save_contact_sheet
from freqdiff.terminal import counted


@dataclass(frozen=True)
class Overview:
    count: int
    splits: dict[str, int]
    shape: list[int]  # channels, height and width
    range: list[float]  # of all the splits; values are in their original units
    kind: str  # pictures or values
    dtype: str
    classes: list[str]

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        arrays, units = {split: getattr(dataset, split) for split in SPLITS}, dataset.units
        ends = np.array([end(array, (0, 2, 3)) for array in arrays.values() for end in (np.min, np.max)])
        ends = units.restore(ends[..., None, None]) if units else ends
        splits = {split: len(array) for split, array in arrays.items()}
        return cls(
            sum(splits.values()),
            splits,
            list(dataset.train.shape[1:]),
            [ends.min().item(), ends.max().item()],
            "values" if units else "pictures",
            units.dtype if units else dataset.train.dtype.name,
            list(dataset.classes),
        )

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))

    def as_plan(self) -> dict[str, str]:
        (channels, height, width), (low, high) = self.shape, self.range
        colours = "grey" if channels == 1 else "colour"
        kind = f"values, stored as {self.dtype}" if self.kind == "values" else f"8-bit {colours} pictures"
        # The ends are rounded by their distance, which hides float32's error and survives a large offset.
        decimals = 3 - math.floor(math.log10(high - low or 1))
        low, high = (round(end, decimals) or 0 for end in (low, high))
        return {
            "images": f"{self.count:,}: " + ", ".join(f"{n:,} {split}" for split, n in self.splits.items()),
            "shape": f"{height}×{width}, {counted(channels, 'channel')}",
            "kind": kind + (f", in {len(self.classes):,} classes" if self.classes else ""),
            "range": f"{low:.15g} to {high:.15g}",
        }


def cached_contact_sheet(dataset: Dataset) -> Path:
    return save_contact_sheet(dataset, sheets_folder() / dataset.fingerprint[:16])


def sheets_folder() -> Path:
    return cache_dir() / "sheets"
