"""Asking the Hugging Face hub which files a data set has, and where to download them."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from freqdiff.data.readers.base import kind_of
from freqdiff.data.sources.download import TIMEOUT_S
from freqdiff.data.sources.listing import Listing, RemoteFile, stays_inside
from freqdiff.data.sources.retry import DownloadFailed, raise_if_busy, refusal, with_retries
from freqdiff.data.splits import check_one_set
from freqdiff.errors import InputError
from freqdiff.system import patched


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn off hub telemetry, which sends the torch version and a guess at the calling program."""
    # huggingface_hub is slow to import, and local images do not need it.
    from huggingface_hub import constants

    with patched(constants, "HF_HUB_DISABLE_TELEMETRY", True):
        yield


def ask_hub[T](request: Callable[[], T], url: str) -> T:
    """Make a call of huggingface_hub without telemetry, and with our retries in place of its own."""
    from huggingface_hub import get_session

    def attempt() -> T:
        client = get_session()
        hooks = client.event_hooks | {"response": [*client.event_hooks["response"], raise_if_busy]}
        with without_telemetry(), patched(client, "event_hooks", hooks):
            return request()

    return with_retries(attempt, url, on_hub=True)


def list_repository(address: str) -> Listing:
    """List the image files under `owner/name[/folder]`, pinned to the current revision."""
    repository, folder = _address_parts(address)
    info = _info(repository)
    files = [
        RemoteFile(file.rfilename, file.size or 0, f"sha256:{file.lfs.sha256}" if file.lfs else "")
        for file in info.siblings or []
        if file.rfilename.startswith(folder) and kind_of(file.rfilename) and stays_inside(file.rfilename)
    ]
    tables = [file for file in files if kind_of(file.name) == "parquet" and "metadata" not in file.name]
    if not files:
        raise InputError(f"hf:{address} holds no Parquet files, archives or images: check the name.")
    check_one_set(file.name for file in tables)
    card = info.card_data.to_dict() if info.card_data else {}
    return Listing(sorted(tables or files), info.sha, _licence(card), _rows_in_card(card) if tables else 0)


@without_telemetry()
def request_for(address: str, revision: str, name: str) -> tuple[str, dict[str, str]]:
    """Return the URL of a file, and request headers that carry the user's token."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE:
        raise DownloadFailed("HF_HUB_OFFLINE is set")
    url = hf_hub_url(
        _address_parts(address)[0], name, repo_type="dataset", revision=revision, endpoint=_endpoint()
    )
    return url, build_hf_headers(library_name="freqdiff")


def _info(repository: str) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    url = _endpoint()
    try:
        return ask_hub(
            lambda: HfApi(url).dataset_info(repository, files_metadata=True, timeout=TIMEOUT_S), url
        )
    except DownloadFailed:
        raise
    except RepositoryNotFoundError:
        raise InputError(
            f"the hub has no data set {repository}: check the name, or set HF_TOKEN if it is private."
        ) from None
    except HfHubHTTPError as error:
        raise DownloadFailed(refusal(url, error.response.status_code, on_hub=True)) from None
    except Exception as error:  # huggingface_hub lets through the errors of whichever HTTP client it uses.
        raise DownloadFailed(f"no answer from {url}: {type(error).__name__}") from None


def _endpoint() -> str:
    from huggingface_hub import constants

    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


def _address_parts(address: str) -> tuple[str, str]:
    owner, name, *folder = address.split("/")
    return f"{owner}/{name}", "".join(f"{part}/" for part in folder)


def _licence(card: dict[str, Any]) -> str:
    licence = card.get("license") or "not stated"
    return f"licence {', '.join(map(str, licence)) if isinstance(licence, list) else licence}"


def _rows_in_card(card: dict[str, Any]) -> int:
    """Return the row count in the data set's card, or 0 unless it describes exactly one configuration."""
    described: Any = card.get("dataset_info")
    try:
        [configuration] = described if isinstance(described, list) else [described]
        return sum(operator.index(split["num_examples"]) for split in configuration["splits"])
    except (KeyError, TypeError, ValueError):  # People write cards by hand.
        return 0
