"""The `fetch` command: gathering weights and data for a machine without a network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from freqdiff.commands.plan import DryRun
from freqdiff.data.sources.resolve import find_source
from freqdiff.errors import InputError
from freqdiff.files import require_writable
from freqdiff.metrics.weights import fetch_weights, pending_downloads
from freqdiff.settings.presets import override, preset_settings


class Fetch:
    def __init__(self, to: Path, datasets: Sequence[str], preset: str, changes: Mapping[str, Any]) -> None:
        self.to = to.expanduser().absolute()
        if self.to.exists() and not self.to.is_dir():
            raise InputError(f"--to {to} is a file: give a folder.")
        require_writable(self.to, "--to")
        settings = override(preset_settings(preset), changes)
        self.extractor = settings.eval.pretrained or "inception"
        self.sources = [find_source(dataset, settings.data, self.to) for dataset in datasets]

    def plan(self) -> dict[str, str]:
        downloads = pending_downloads(self.extractor, self.to)
        downloads += [download for source in self.sources for download in source.downloads()]
        wanted = ", ".join([f"{self.extractor} weights", *(source.name for source in self.sources)])
        return {"fetch": wanted, "to": str(self.to), "downloads": "\n".join(map(str, downloads)) or "none"}

    def dry_run(self) -> DryRun:
        plan = self.plan()
        return DryRun(plan, [] if plan["downloads"] == "none" else ["whether the downloads succeed"])

    def run(self) -> Self:
        fetch_weights(self.extractor, self.to)
        for source in self.sources:
            source.fetch(self.to)
        return self

    def as_json(self) -> dict[str, Any]:
        return {"to": str(self.to), "extractor": self.extractor, "datasets": [s.name for s in self.sources]}
