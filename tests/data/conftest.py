import hashlib
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source

SHARED = Path(__file__).parents[3] / "shared" / "data"
REVISION = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """A cache of its own for each test, and a hub that is a closed port on this machine."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FREQDIFF_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield cache


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real sample data (../shared/data) is absent")
    return SHARED


@pytest.fixture
def prepared():
    def prepared(dataset, data_dir=None, **settings):
        return prepare(find_source(str(dataset), DataSettings(**settings), data_dir))

    return prepared


class Make:
    """Images and the files that hold them."""

    @staticmethod
    def images(count, size=(8, 8), channels=3, seed=0):
        """(N, C, H, W) noise, so no two are alike."""
        return np.random.default_rng(seed).integers(0, 256, (count, channels, *size), np.uint8)

    @staticmethod
    def encoded(image, format="PNG"):
        file = io.BytesIO()
        Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)).save(file, format)
        return file.getvalue()

    @classmethod
    def folder(cls, path, images):
        path.mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            (path / f"{number:04}.png").write_bytes(cls.encoded(image))
        return path

    @classmethod
    def parquet(cls, images, column="image", **other_columns):
        cells = [{"bytes": cls.encoded(image), "path": None} for image in images]
        file = io.BytesIO()
        table = pa.table({"label": range(len(cells)), column: cells, **other_columns})
        pq.write_table(table, file, row_group_size=7)
        return file.getvalue()

    @staticmethod
    def pixels(*arrays):
        """The distinct images in some arrays."""
        return {image.tobytes() for array in arrays for image in array}


@pytest.fixture
def make():
    return Make


class Host(ThreadingHTTPServer):
    """The hub's listing and file routes, and a plain file server, on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.listings, self.requests = {}, {}, []
        self.budget = None  # bytes of files to send before every connection drops
        self.bytes_sent = 0
        self.per_connection = None
        self.honours_range = True
        self.script = []  # a status and headers for each coming request, or None to serve it

    def publish(self, repository, files, card=None):
        siblings = [{"rfilename": name, "size": 1} for name in (".gitattributes", "README.md")]
        for name, content in files.items():
            lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
            siblings.append({"rfilename": name, "size": len(content), "lfs": lfs})
            self.files[f"/cdn/{repository}/{name}"] = content
        listing = {"id": repository, "sha": REVISION, "siblings": siblings, "cardData": card}
        self.listings[f"/api/datasets/{repository}"] = json.dumps(listing).encode()

    def sent(self):
        """The paths of the files asked for."""
        return [path for path, _ in self.requests if path in self.files]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, path = self.server, unquote(urlsplit(self.path).path)
        host.requests.append((path, dict(self.headers)))
        if host.script and (refusal := host.script.pop(0)):
            self.answer(refusal[0], b"", refusal[1])
        elif path in host.listings:
            self.answer(200, host.listings[path])
        elif f"/resolve/{REVISION}/" in path:
            location = self.path.replace("/datasets/", "/cdn/", 1).replace(f"/resolve/{REVISION}", "")
            self.answer(302, b"", {"Location": location})
        elif path in host.files:
            self.send_file(host.files[path])
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    def send_file(self, content):
        host, asked = self.server, self.headers["Range"] if self.server.honours_range else None
        start, _, last = (asked or "0-").removeprefix("bytes=").partition("-")
        if int(start) >= len(content):
            return self.answer(416, b"")
        rest = content[int(start) : int(last or len(content)) + 1]
        sent = rest[: host.budget][: host.per_connection]
        host.bytes_sent += len(sent)
        if host.budget is not None:
            host.budget -= len(sent)
        return self.answer(206 if asked else 200, sent, {"Content-Length": len(rest)})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(private_cache, monkeypatch):
    with Host() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
