"""What every command that works on images shares: it is planned, checked, and only then performed."""

from abc import ABC, abstractmethod
from typing import Any

from freqdiff.noise.operator import Size
from freqdiff.tuning.plan import Plan
from freqdiff.tuning.request import Request


class Job(ABC):
    request: Request
    scores = True  # whether it needs the feature extractor
    trains = True

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def prepare(self) -> Any:
        """Read the images, and make every check that is left. It writes only to the cache."""

    @abstractmethod
    def perform(self, prepared: Any) -> Any: ...

    def check_at(self, size: Size) -> None:
        """The checks that need nothing of the images but their size."""
        self.request.check_at(size, self.trains)

    def run(self) -> Any:
        self._check_before_download()
        if self.scores:
            self.request.extractor_weights()  # better to miss them now than after an hour of preparing images
        return self.perform(self.prepare())

    def dry_run(self) -> list[str]:
        """Make every check that needs no download, and return those that are left."""
        request, left = self.request, []
        if self._check_before_download():
            left.append(
                f"whether {request.dataset} downloads and reads, whether what you gave fits its images, and "
                "whether an earlier run is in the way"
            )
        else:
            self.prepare()
        if self.scores and request.weights_downloads():
            left.append("whether the feature extractor's weights download")
        elif self.scores:
            request.extractor_weights()
        if self.trains:
            left.append("whether a trial starts, fits in memory and stays finite")
        if self.trains and request.store.is_server:
            left.append("whether the MLflow server takes the record")
        return left

    def _check_before_download(self) -> bool:
        """Returns whether the images must be downloaded."""
        if self.trains:
            self.request.check_places()
        if pending := bool(self.request.source and not self.request.source.on_disk):
            self.check_at(self.request.expected_size)
        return pending
