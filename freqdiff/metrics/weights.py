"""The pretrained feature extractors, and where their weights come from."""

import hashlib
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from textwrap import shorten
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from freqdiff.data.sources.download import download
from freqdiff.data.sources.hub import ask_hub
from freqdiff.data.sources.retry import DownloadFailed, refusal
from freqdiff.errors import FreqdiffError, InputError, unknown
from freqdiff.files import atomically, cache_dir
from freqdiff.terminal import Download, progress_bar

LARGEST_INPUT_PX = 1024


@dataclass(frozen=True)
class HubFile:
    """A file kept in huggingface_hub's cache, which other programs share."""

    repository: str
    revision: str
    name: str = "model.safetensors"

    def __str__(self) -> str:
        return f"{urlsplit(huggingface_hub.constants.ENDPOINT).netloc}/{self.repository}"

    def cached(self) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.repository, self.name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def download(self, size_bytes: int) -> Path:
        request = partial(huggingface_hub.hf_hub_download, self.repository, self.name, revision=self.revision)
        try:
            return Path(ask_hub(request, str(self)))
        except HfHubHTTPError as error:
            raise DownloadFailed(refusal(str(self), error.response.status_code, on_hub=True)) from error


@dataclass(frozen=True)
class WebFile:
    """A file kept in freqdiff's cache."""

    url: str

    def __str__(self) -> str:
        return self.url

    @property
    def path(self) -> Path:
        return cache_dir() / "weights" / self.url.rpartition("/")[2]

    def cached(self) -> Path | None:
        return self.path if self.path.is_file() else None

    def download(self, size_bytes: int) -> Path:
        with progress_bar(self.path.name, size_bytes) as advance:
            download(self.url, self.path, "", {}, advance)
        return self.path


@dataclass(frozen=True)
class PretrainedWeights:
    """One published file of weights, and the input sizes its network can take."""

    source: HubFile | WebFile
    file_name: str  # under `--data-dir`/weights
    sha256: str
    size_bytes: int
    licence: str
    native_px: int
    smallest_px: int | None  # None if the network runs only at its native size
    patch_px: int = 1


_FID_INCEPTION = PretrainedWeights(
    WebFile(
        "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
        "weights-inception-2015-12-05-6726825d.pth"
    ),
    file_name="weights-inception-2015-12-05-6726825d.pth",
    sha256="6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    size_bytes=95_628_359,
    licence="Apache-2.0",
    native_px=299,
    # At other sizes, its FIDs would be mistaken for ones comparable with published FIDs.
    smallest_px=None,
)

EXTRACTORS = {
    "inception": PretrainedWeights(
        HubFile("timm/inception_v3.tv_in1k", revision="393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
        file_name="inception_v3.tv_in1k.safetensors",
        sha256="9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
        size_bytes=95_533_832,
        licence="Apache-2.0",
        native_px=299,
        smallest_px=43,  # This size leaves Mixed_6e one spatial position.
    ),
    "inception-fid": _FID_INCEPTION,
    "inception-fid-768": _FID_INCEPTION,
    "dinov2": PretrainedWeights(
        HubFile("facebook/dinov2-small", revision="ed25f3a31f01632728cabb09d1542f84ab7b0056"),
        file_name="dinov2-small.safetensors",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        size_bytes=88_249_960,
        licence="Apache-2.0",
        native_px=224,
        smallest_px=14,
        patch_px=14,
    ),
}


def input_size(extractor: str, requested: int | None) -> int:
    """Return the side, in pixels, of the square images that the extractor will see."""
    known = _named(extractor)
    if requested is None or known.smallest_px is None:
        return known.native_px
    if not known.smallest_px <= requested <= LARGEST_INPUT_PX:
        raise InputError(
            f"eval.input_size should be from {known.smallest_px} to {LARGEST_INPUT_PX} for {extractor}, "
            f"not {requested}. Its native size is {known.native_px}."
        )
    return round(requested / known.patch_px) * known.patch_px


def pending_downloads(extractor: str, data_dir: Path | None) -> list[Download]:
    """Return what `find_weights` would download, without making any request."""
    known = _named(extractor)
    if _on_disk(known, data_dir):
        return []
    return [Download(f"{extractor} weights", str(known.source), known.size_bytes, known.licence)]


def find_weights(extractor: str, data_dir: Path | None) -> Path:
    """Return the path of verified weights, from `data_dir`/weights, the cache or else a download."""
    found = _on_disk(_named(extractor), data_dir)
    return verified(extractor, found) if found else _download(extractor)


def fetch_weights(extractor: str, to: Path) -> Path:
    """Put the weights where `find_weights(extractor, to)` will find them."""
    found = find_weights(extractor, to)
    target = to / "weights" / _named(extractor).file_name
    if found != target:
        with atomically(target) as scratch:
            shutil.copyfile(found, scratch)
    return target


def verified(extractor: str, path: Path) -> Path:
    """Return `path` if it is the published file, so that scores mean the same on every machine."""
    if _sha256(path) != _named(extractor).sha256:
        raise InputError(
            f"{path.resolve()} is not the published {extractor} weights (its SHA-256 differs): "
            "delete it and fetch them again."
        )
    return path


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _named(extractor: str) -> PretrainedWeights:
    if extractor not in EXTRACTORS:
        raise unknown("eval.extractor", extractor, EXTRACTORS)
    return EXTRACTORS[extractor]


def _on_disk(known: PretrainedWeights, data_dir: Path | None) -> Path | None:
    if data_dir and (given := data_dir / "weights" / known.file_name).is_file():
        return given
    return known.source.cached()


def _download(extractor: str) -> Path:
    known = _named(extractor)
    try:
        path = known.source.download(known.size_bytes)
        if _sha256(path) != known.sha256:
            path.resolve().unlink()  # Otherwise the next run would find the bad file in the cache.
            raise ValueError("what arrived has the wrong SHA-256")
    except Exception as error:  # Errors from requests, the hub's client and Xet share no narrower base.
        cause = error if isinstance(error, DownloadFailed) else shorten(str(error), 90)
        raise FreqdiffError(
            f"cannot download the {extractor} weights from {known.source} ({cause}). "
            f"Run `freqdiff fetch --to DIR --set eval.extractor={extractor}` on a machine with a network, "
            "copy DIR here and pass `--data-dir DIR`."
        ) from error
    return path
