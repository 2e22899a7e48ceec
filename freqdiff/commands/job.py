"""The base class of the commands that work on images."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from freqdiff.commands.overview import cached_contact_sheet
from freqdiff.commands.plan import DryRun, Plan
from freqdiff.commands.request import Request
from freqdiff.noise.operator import Size


class Job(ABC):
    request: Request
    scores = True  # whether the job needs the feature extractor
    trains = True

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def prepare(self) -> Any:
        """Read the images and make the remaining checks, writing only to the cache."""

    @abstractmethod
    def run(self) -> Any: ...

    def check_at(self, size: Size) -> None:
        """Make the checks that need only the images' size."""
        self.request.check_at(size, self.trains)

    def check_and_prepare(self) -> Any:
        self.started = time.monotonic()
        self._check_before_download()
        if self.scores:
            # Missing weights should fail now, and not after an hour of preparing images.
            self.request.extractor_weights()
        return self.prepare()

    def dry_run(self) -> DryRun:
        """Make every check that needs no download, and describe the checks that remain."""
        self.started = time.monotonic()
        request, left, prepared = self.request, [], None
        if self._check_before_download():
            left.append(
                f"whether {request.dataset} downloads and reads, whether what you gave fits its images, and "
                "whether an earlier run is in the way"
            )
        else:
            prepared = self.prepare()
        if self.scores and request.weights_downloads():
            left.append("whether the feature extractor's weights download")
        elif self.scores:
            request.extractor_weights()
        found = DryRun(self.plan(), left)
        if prepared and request.source:
            images, sheet = request.overview, cached_contact_sheet(request.images)
            found = replace(found, plan=found.plan | images.as_plan(), images=images, contact_sheet=sheet)
        return self._rehearsed(found, prepared) if self.trains else found

    def _rehearsed(self, found: DryRun, prepared: Any) -> DryRun:
        return found

    def _check_before_download(self) -> bool:
        """Make the checks that can precede a download, and return whether the images need one."""
        if self.trains:
            self.request.check_places()
        if pending := bool(self.request.source and not self.request.source.on_disk):
            self.check_at(self.request.expected_size)
        return pending
