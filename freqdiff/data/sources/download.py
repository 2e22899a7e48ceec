"""Resumable downloads. huggingface_hub 2.9 cannot be used, since it deletes a partial file when it stops."""

import hashlib
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock

from freqdiff.data.sources.retry import DownloadFailed, raise_if_busy, refusal, with_retries

TIMEOUT_S = 30

_CHUNK_BYTES = 2**16


class NoRanges(Exception):
    """The server answered a request for some bytes of a file with the whole file."""


def download(
    url: str,
    to: Path,
    checksum: str,
    headers: Mapping[str, str],
    advance: Callable[[float], None],
    on_hub: bool = False,
    span: range | None = None,
) -> None:
    """Fetch `url`, or a `span` of its bytes, carrying on from any earlier attempt.

    `checksum` is `algorithm:hex`, or empty.
    """
    to.parent.mkdir(parents=True, exist_ok=True)
    partial = to.with_name(f".{to.name}.partial")
    with FileLock(to.with_name(f".{to.name}.lock")):
        if to.exists():  # Another process fetched the file while this one waited for the lock.
            return
        partial.touch()
        advance(furthest := partial.stat().st_size)
        while True:
            try:
                with_retries(lambda: _append_rest(url, partial, headers, advance, span), url, on_hub)
                break
            except requests.RequestException as error:
                # A failed download is retried for as long as each attempt gets further.
                if partial.stat().st_size <= furthest:
                    raise DownloadFailed(_cause(url, error, on_hub)) from None
                furthest = partial.stat().st_size
        if span is not None and partial.stat().st_size != len(span):
            partial.unlink()
            raise DownloadFailed(f"{url} sent other bytes than were asked for")
        if checksum and _checksum(partial, checksum.partition(":")[0]) != checksum:
            partial.unlink()
            raise DownloadFailed(f"{to.name} does not match its checksum and was discarded")
        partial.replace(to)


def _append_rest(
    url: str, partial: Path, headers: Mapping[str, str], advance: Callable[[float], None], span: range | None
) -> None:
    have = partial.stat().st_size
    headers = {**headers, "Accept-Encoding": "identity"}
    if span is not None:
        if have >= len(span):
            return
        headers["Range"] = f"bytes={span[have]}-{span[-1]}"
    elif have:
        headers["Range"] = f"bytes={have}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The previous attempt had already received the last byte.
        raise_if_busy(response)
        response.raise_for_status()
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        if not resumed and span is not None:
            raise NoRanges
        if not resumed:
            advance(-have)
        with partial.open("ab" if resumed else "wb") as file:
            for chunk in response.iter_content(_CHUNK_BYTES):
                advance(file.write(chunk))


def _checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{digest.hexdigest()}"


def _cause(url: str, error: requests.RequestException, on_hub: bool) -> str:
    if error.response is None:
        return f"no connection to {url}"
    return refusal(url, error.response.status_code, on_hub)
