"""Waiting for a cluster's autoscaler to start a worker."""

import math
import re
import time
from itertools import takewhile
from pathlib import Path
from textwrap import shorten

from freqdiff.errors import FreqdiffError
from freqdiff.runtime.cluster import live_resources
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.ray_compat import autoscaler_logs, autoscaler_status, refused_launches, refused_zones
from freqdiff.terminal import console

SECONDS_BETWEEN_CHECKS = 5
# Ray tries again within seconds. The first launch may have begun before the wait, or beside one that worked.
LAUNCHES_TO_JUDGE = 2
MOST_CHARACTERS_QUOTED = 400

# EC2's RequestLimitExceeded is throttling, which passes.
QUOTA = re.compile(r"^(?!Request)\w+(Limit|Count)Exceeded|quota", re.IGNORECASE)
BAD_REQUEST = re.compile(
    r"^(Unsupported|Invalid|Missing|Unauthorized|AuthFailure|OptInRequired|Blocked|Parameter validation)"
)
SHORTAGE = re.compile(r"Insufficient\w*Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow|POOL_EXHAUSTED")


class AutoscalerWatchdog:
    """Ends the wait for the autoscaler if the cloud will never start a worker, or takes too long."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.checked = -math.inf
        self.had_workers = False
        self.wait: _Wait | None = None

    def check(self) -> None:
        """Raise if no trial can run now and none is likely to."""
        now = time.monotonic()
        if now - self.checked < SECONDS_BETWEEN_CHECKS:
            return
        self.checked = now
        if self._one_trial_fits():
            self.had_workers, self.wait = True, None
        elif self.wait is None:
            self.wait = _Wait(self.placement.settings.wait_minutes, quota_suffices=self.had_workers)
            console.print("Waiting for the cluster to start a worker. A new machine takes several minutes.")
        else:
            self.wait.check()

    def _one_trial_fits(self) -> bool:
        needs = self.placement.resources.items()
        room = sum(min(node.get(name, 0) // amount for name, amount in needs) for node in live_resources())
        return room >= self.placement.settings.workers


class _Wait:
    """One stretch without a worker. It ignores earlier refusals, since the quota may have been raised."""

    def __init__(self, minutes: float, quota_suffices: bool) -> None:
        self.minutes, self.quota_suffices = minutes, quota_suffices
        self.began = time.monotonic()
        self.log, self.stdout = map(_Tail, autoscaler_logs())
        self.launches: list[str] = []  # The reasons in these two lists have not been judged yet.
        self.zones: list[str] = []
        self.cause = ""

    def check(self) -> None:
        self.launches += refused_launches(self.log.read())
        self.zones += refused_zones(self.stdout.read())
        # A quota often lets one worker start and refuses the rest. One worker is enough to go on.
        if self.launches and _a_worker_is_starting():
            self.launches, self.zones, self.cause = [], [], ""
        elif len(self.launches) >= LAUNCHES_TO_JUDGE:
            self._judge(self.zones + self.launches)
            self.launches, self.zones = [], []
        if time.monotonic() - self.began > 60 * self.minutes:
            remedy = (
                "try later, use another instance type or region"
                if SHORTAGE.search(self.cause)
                else "see `ray monitor`"
            )
            raise FreqdiffError(
                f"no worker came in {self.minutes:g} minutes{self.cause}: {remedy}, "
                "or raise run.wait_minutes."
            )

    def _judge(self, reasons: list[str]) -> None:
        """Raise if every zone refuses for good. One zone that is only short of machines is worth the wait."""
        passing = [reason for reason in reasons if not self._is_permanent(reason)]
        if not passing:
            quota = list(filter(QUOTA.search, reasons))
            remedy = "ask the cloud for a higher quota" if quota else "check the account and the cluster file"
            raise FreqdiffError(
                f"the cloud refuses to start a worker{_quoted(quota or reasons)}: {remedy}, "
                "or use another instance type or region."
            )
        shortage = list(filter(SHORTAGE.search, passing))
        cause = _quoted(shortage or passing)
        if not self.cause:
            what = "has no free machine of this type" if shortage else "did not start a worker"
            console.print(
                f"The cloud {what}{cause}. Ray keeps asking, for up to {self.minutes:g} minutes in all "
                "(run.wait_minutes)."
            )
        self.cause = cause

    def _is_permanent(self, reason: str) -> bool:
        if QUOTA.search(reason):
            # A worker that has just been lost may count against the quota until it has shut down.
            return not self.quota_suffices
        return bool(BAD_REQUEST.search(reason))


class _Tail:
    """The lines that are added to a file from now on. The file may be absent, and may be rotated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = self._size()

    def read(self) -> str:
        if (size := self._size()) < self.position:
            self.position = 0
        if size == self.position:
            return ""
        with self.path.open("rb") as file:
            file.seek(self.position)
            lines, newline, _ = file.read().rpartition(b"\n")
        self.position += len(lines + newline)
        return lines.decode(errors="replace")

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0


def _quoted(reasons: list[str]) -> str:
    return f" ({shorten(reasons[-1], MOST_CHARACTERS_QUOTED).rstrip('.:') or 'no reason given'})"


def _a_worker_is_starting() -> bool:
    """Whether a machine exists and is being set up. One that is only `launching` may still be refused."""
    below = autoscaler_status().partition("\nPending:\n")[2].splitlines()
    pending = takewhile(lambda line: line.startswith(" "), below)
    return any(not line.startswith(" (no ") and not line.endswith("launching") for line in pending)
