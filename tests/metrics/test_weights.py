import hashlib
import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from freqdiff.data.sources import retry
from freqdiff.errors import FreqdiffError, InputError
from freqdiff.metrics.weights import (
    EXTRACTORS,
    WebFile,
    fetch_weights,
    find_weights,
    input_size,
    pending_downloads,
)

PUBLISHED = b"the published weights" * 100_000
SHA256 = hashlib.sha256(PUBLISHED).hexdigest()


class Host(BaseHTTPRequestHandler):
    """Answers for one file, with the headers that the hub adds."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        if self.server.script and (refusal := self.server.script.pop(0)):
            return self.refuse(*refusal)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(PUBLISHED)))
        self.send_header("ETag", SHA256)
        self.send_header("X-Repo-Commit", EXTRACTORS["inception"].source.revision)
        self.end_headers()
        return self.server.body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def refuse(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()
        return b""

    def log_message(self, *args):
        pass


def served_by(server, extractor):
    return replace(EXTRACTORS[extractor], source=WebFile(f"{server.url}/w.pth"), sha256=SHA256)


@pytest.fixture
def host(monkeypatch):
    """A server on loopback from which `inception-fid` now comes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.requests, server.status, server.body = [], 200, PUBLISHED
        server.script = []  # a status and headers for each coming request, or None to serve it
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(EXTRACTORS, "inception-fid", served_by(server, "inception-fid"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(host, tmp_path, monkeypatch):
    """The same server as the hub, from which `inception` comes."""
    monkeypatch.setitem(EXTRACTORS, "inception", replace(EXTRACTORS["inception"], sha256=SHA256))
    template = host.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": host.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN_PATH": str(tmp_path / "no token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return host


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.mark.parametrize("extractor", ["inception", "inception-fid"])
def test_weights_come_from_a_busy_server_in_the_end(hub, waits, extractor):
    hub.script = [(429, {"Retry-After": "3"}), (503, {})]
    if extractor == "inception":  # The hub's client asks for the size first, and then for the content.
        hub.script += [None, (502, {})]
    assert find_weights(extractor, None).read_bytes() == PUBLISHED
    assert (waits, hub.script) == ([3, 2, 4] if extractor == "inception" else [3, 2], [])


@pytest.mark.parametrize("status", [401, 429])
@pytest.mark.parametrize(("extractor", "is_on_hub"), [("inception", True), ("inception-fid", False)])
def test_only_weights_from_the_hub_name_its_token(hub, waits, status, extractor, is_on_hub):
    hub.status = status
    with pytest.raises(FreqdiffError, match=f"^cannot download.*answered {status}") as raised:
        find_weights(extractor, None)
    assert ("HF_TOKEN" in str(raised.value)) == is_on_hub


def test_one_download_serves_both_blocks_of_the_fid_network(host, tmp_path, monkeypatch):
    monkeypatch.setitem(EXTRACTORS, "inception-fid-768", served_by(host, "inception-fid-768"))
    assert fetch_weights("inception-fid", tmp_path) == fetch_weights("inception-fid-768", tmp_path)
    assert pending_downloads("inception-fid-768", None) == []
    assert len(host.requests) == 1


def test_weights_are_announced_then_downloaded_once(host):
    (download,) = pending_downloads("inception-fid", None)
    assert str(download) == f"inception-fid weights from {host.url}/w.pth (95.6 MB; Apache-2.0)"
    assert host.requests == []
    for _ in range(2):
        assert find_weights("inception-fid", None).read_bytes() == PUBLISHED
        assert pending_downloads("inception-fid", None) == []
    assert len(host.requests) == 1


def test_the_hub_is_asked_for_one_file_once_and_told_nothing(host, tmp_path):
    script = f"""
from dataclasses import replace
from freqdiff.metrics.weights import *
EXTRACTORS["inception"] = replace(EXTRACTORS["inception"], sha256="{SHA256}")
for _ in range(2):
    print(len(pending_downloads("inception", None)), find_weights("inception", None).stat().st_size)
"""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    hub = {"HF_ENDPOINT": host.url, "HF_HOME": str(tmp_path / "hub")}  # read when the library is imported
    printed = subprocess.check_output([sys.executable, "-c", script], env=inherited | hub, text=True)
    assert printed == f"1 {len(PUBLISHED)}\n0 {len(PUBLISHED)}\n"
    file = f"/timm/inception_v3.tv_in1k/resolve/{EXTRACTORS['inception'].source.revision}/model.safetensors"
    assert [path for path, _ in host.requests] == [file, file]  # its size, then its content
    assert not any("torch" in agent for _, agent in host.requests)


@pytest.mark.parametrize(
    ("status", "body"),
    [(404, b""), (200, PUBLISHED[:1000]), (200, PUBLISHED.upper())],
    ids=["absent", "cut short", "another file"],
)
def test_a_failed_download_names_the_remedy_and_leaves_no_weights(status, body, host, cache):
    host.status, host.body = status, body
    with pytest.raises(FreqdiffError, match=r"^cannot download.*freqdiff fetch --to DIR.*--data-dir DIR`.$"):
        find_weights("inception-fid", None)
    assert list(cache.glob("weights/[!.]*")) == []


def test_fetched_weights_serve_a_machine_without_a_network(host, tmp_path, monkeypatch):
    fetched = fetch_weights("inception-fid", tmp_path / "stick")
    assert fetched.parent == tmp_path / "stick/weights"

    monkeypatch.setenv("FREQDIFF_CACHE", str(tmp_path / "empty"))
    assert pending_downloads("inception-fid", tmp_path / "stick") == []
    assert find_weights("inception-fid", tmp_path / "stick") == fetched
    assert fetch_weights("inception-fid", tmp_path / "stick") == fetched
    assert len(host.requests) == 1


def test_a_damaged_copy_is_named_not_replaced(host, tmp_path):
    fetched = fetch_weights("inception-fid", tmp_path)
    fetched.write_bytes(PUBLISHED[:-1])
    with pytest.raises(InputError, match=f"{fetched.name} is not the published inception-fid weights"):
        find_weights("inception-fid", tmp_path)


@pytest.mark.parametrize("name", ["inception", "dinov2"])
def test_hub_weights_are_copied_whole_and_have_the_announced_size(name, tmp_path):
    fetched = fetch_weights(name, tmp_path)
    assert not fetched.is_symlink()
    assert fetched.stat().st_size == EXTRACTORS[name].size_bytes
    assert find_weights(name, tmp_path) == fetched


@pytest.mark.parametrize(
    ("extractor", "requested", "used"),
    [
        ("inception", None, 299),
        ("inception", 75, 75),
        ("inception-fid", 75, 299),
        ("inception-fid-768", 75, 299),
        ("dinov2", None, 224),
        ("dinov2", 75, 70),
        ("dinov2", 80, 84),
    ],
)
def test_input_sizes(extractor, requested, used):
    assert input_size(extractor, requested) == used


@pytest.mark.parametrize(("extractor", "requested"), [("inception", 42), ("inception", 2990), ("dinov2", 0)])
def test_an_unusable_input_size_names_the_setting(extractor, requested):
    with pytest.raises(InputError, match=rf"eval\.input_size should be from .* not {requested}"):
        input_size(extractor, requested)


def test_a_misspelt_extractor_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'dinov2'"):
        pending_downloads("dino", None)
