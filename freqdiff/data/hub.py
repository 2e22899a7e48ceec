"""What a repository on the Hugging Face hub holds, and where its files are."""

import os
from functools import partial
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers

from freqdiff.data.download import TIMEOUT_S
from freqdiff.data.entries import kind_of
from freqdiff.data.listing import DownloadFailed, Listing, RemoteFile
from freqdiff.data.splits import check_one_set
from freqdiff.errors import InputError
from freqdiff.processes import patched

# Otherwise requests carry the torch version and a guess at the calling program. The environment variable of
# the same name comes too late once anything has imported the library.
without_telemetry = partial(patched, constants, "HF_HUB_DISABLE_TELEMETRY", True)


@without_telemetry()
def list_repository(address: str) -> Listing:
    """The image files under `owner/name[/folder]`, pinned to the current revision."""
    repository, folder = _parts(address)
    info = _info(repository)
    files = [
        RemoteFile(file.rfilename, file.size or 0, f"sha256:{file.lfs.sha256}" if file.lfs else "")
        for file in info.siblings or []
        if file.rfilename.startswith(folder) and kind_of(file.rfilename) and _stays_inside(file.rfilename)
    ]
    tables = [file for file in files if kind_of(file.name) == "parquet" and "metadata" not in file.name]
    if not files:
        raise InputError(f"hf:{address} holds no Parquet files, archives or images: check the name.")
    check_one_set(file.name for file in tables)
    card = info.card_data.to_dict() if info.card_data else {}
    return Listing(sorted(tables or files), info.sha, _licence(card), _rows(card) if tables else 0)


@without_telemetry()
def request_for(address: str, revision: str, name: str) -> tuple[str, dict[str, str]]:
    """The URL of a file, and headers with the user's token."""
    if constants.HF_HUB_OFFLINE:
        raise DownloadFailed("HF_HUB_OFFLINE is set")
    url = hf_hub_url(_parts(address)[0], name, repo_type="dataset", revision=revision, endpoint=_endpoint())
    return url, build_hf_headers(library_name="freqdiff")


def _info(repository: str) -> Any:
    try:
        return HfApi(_endpoint()).dataset_info(repository, files_metadata=True, timeout=TIMEOUT_S)
    except RepositoryNotFoundError:
        raise InputError(
            f"the hub has no data set {repository}: check the name, or set HF_TOKEN if it is private."
        ) from None
    except HfHubHTTPError as error:
        raise DownloadFailed(f"{_endpoint()} answered {error.response.status_code}") from None
    except Exception as error:  # the library lets through the errors of whichever HTTP client it is built on
        raise DownloadFailed(f"no answer from {_endpoint()}: {type(error).__name__}") from None


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


def _parts(address: str) -> tuple[str, str]:
    owner, name, *folder = address.split("/")
    return f"{owner}/{name}", "".join(f"{part}/" for part in folder)


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _licence(card: dict[str, Any]) -> str:
    licence = card.get("license") or "not stated"
    return f"licence {', '.join(licence) if isinstance(licence, list) else licence}"


def _rows(card: dict[str, Any]) -> int:
    """The rows that the card declares, or 0 unless it describes exactly one configuration."""
    described = card.get("dataset_info") or []
    configurations = described if isinstance(described, list) else [described]
    if len(configurations) != 1:
        return 0
    return sum(split.get("num_examples", 0) for split in configurations[0].get("splits", []))
