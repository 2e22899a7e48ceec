"""Waiting out a server that limits our rate or is briefly down.

urllib3's retries do not reach huggingface_hub's client, whose own retries skip listings, ignore a date in
`Retry-After` and wait without limit. Both libraries still parse the headers.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.client import responses
from typing import Protocol

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from freqdiff.errors import FreqdiffError
from freqdiff.terminal import console

BACKOFF_S = (1, 2, 4, 8, 16, 32, 64)
LONGEST_WAIT_S = 600  # This is the total for one request. The hub's rate limits reset every five minutes.


class Response(Protocol):
    """What the responses of requests and of huggingface_hub's client have in common."""

    @property
    def status_code(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...


class DownloadFailed(FreqdiffError):
    """A failed download. The message gives only the cause, and the caller adds the remedy."""


class _Busy(Exception):
    def __init__(self, response: Response) -> None:
        self.response = response


def raise_if_busy(response: Response) -> None:
    """Make the enclosing `with_retries` try again, if this response says that a later request may work."""
    status = response.status_code
    if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        raise _Busy(response)


def with_retries[T](request: Callable[[], T], url: str, on_hub: bool) -> T:
    """Call `request`, which passes each response to `raise_if_busy`, until the server is no longer busy."""
    backoff, waited = iter(BACKOFF_S), 0
    while True:
        try:
            return request()
        except _Busy as busy:
            cause, asked = refusal(url, busy.response.status_code, on_hub), _asked_seconds(busy.response)
        if (least := next(backoff, None)) is None:
            raise DownloadFailed(f"after {len(BACKOFF_S)} retries, {cause}")
        seconds = max(least, asked)
        if waited + seconds > LONGEST_WAIT_S:
            raise DownloadFailed(f"{cause}; wait at least {math.ceil(seconds / 60):,} min")
        console.print(f"{cause}. Waiting {seconds} s to try again.")
        time.sleep(seconds)
        waited += seconds


def refusal(url: str, status: int, on_hub: bool) -> str:
    """Describe an HTTP error, and name HF_TOKEN if a token could prevent it."""
    answer = f"{url} answered {status} {responses.get(status, '')}".rstrip()
    if not on_hub:
        return answer
    from huggingface_hub import get_token

    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{answer}; set HF_TOKEN to a valid token, and accept the terms if the repository is gated"
    if status == HTTPStatus.TOO_MANY_REQUESTS and not get_token():
        return f"{answer}; the hub allows more requests if you set HF_TOKEN"
    return answer


def _asked_seconds(response: Response) -> int:
    """Return the wait that `Retry-After` or the hub's `RateLimit` header asks for, or 0."""
    from huggingface_hub.utils import parse_ratelimit_headers

    with suppress(InvalidHeader, ValueError, OverflowError):
        return math.ceil(Retry().parse_retry_after(response.headers.get("Retry-After", "")))
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
