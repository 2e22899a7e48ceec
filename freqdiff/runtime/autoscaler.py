"""Waiting for a cluster's autoscaler to start a worker."""

import math
import re
import time
from itertools import takewhile

from freqdiff.errors import FreqdiffError
from freqdiff.runtime.cluster import live_resources
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.ray_compat import autoscaler_status
from freqdiff.terminal import console

SECONDS_BETWEEN_CHECKS = 5
REFUSALS_TO_GIVE_UP = 10  # Refusals are counted because Ray's newer autoscaler omits the cloud's reason.
QUOTA = re.compile(r"(Vcpu|Instance|Volume)LimitExceeded|CountExceeded|quota", re.IGNORECASE)


class AutoscalerWatchdog:
    """Ends the wait for the autoscaler if the cloud refuses to start a worker, or takes too long."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.checked = -math.inf
        self.waiting_since: float | None = None
        self.old_failures: set[str] = set()
        self.failures: list[str] = []

    def check(self) -> None:
        """Raise if no trial can run now and none is likely to."""
        now = time.monotonic()
        if now - self.checked < SECONDS_BETWEEN_CHECKS:
            return
        self.checked = now
        if self._one_trial_fits():
            self.waiting_since = None
        elif self.waiting_since is None:
            self.waiting_since = now
            # Earlier refusals are ignored, as the quota may have been raised. New ones differ by timestamp.
            self.old_failures, self.failures = set(_section(autoscaler_status(), "Recent failures")), []
            console.print("Waiting for the cluster to start a worker. A new machine takes several minutes.")
        else:
            self._judge(autoscaler_status(), (now - self.waiting_since) / 60)

    def _judge(self, status: str, minutes_waited: float) -> None:
        known = self.old_failures.union(self.failures)
        self.failures += [line for line in _section(status, "Recent failures") if line not in known]
        cause = f" ({self.failures[-1]})" if self.failures else ""
        # A quota often lets one worker start and refuses the rest. One worker is enough to go on.
        if any(not line.endswith("launching") for line in _section(status, "Pending")):
            self.failures = []
        if any(map(QUOTA.search, self.failures)) or len(self.failures) >= REFUSALS_TO_GIVE_UP:
            raise FreqdiffError(
                f"the cloud refuses to start a worker{cause}: check your GPU quota, or use another type."
            )
        if minutes_waited > (minutes := self.placement.settings.wait_minutes):
            raise FreqdiffError(
                f"no worker came in {minutes:g} minutes{cause}: see `ray monitor`, or raise run.wait_minutes."
            )

    def _one_trial_fits(self) -> bool:
        needs = self.placement.resources.items()
        room = sum(min(node.get(name, 0) // amount for name, amount in needs) for node in live_resources())
        return room >= self.placement.settings.workers


def _section(status: str, title: str) -> list[str]:
    indented = takewhile(lambda line: line.startswith(" "), status.partition(f"\n{title}:\n")[2].splitlines())
    return [line.strip() for line in indented if not line.startswith(" (no ")]
