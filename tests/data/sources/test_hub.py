"""The real download code, against a server on loopback with each set's layout."""

import hashlib
import io
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from urllib3.util import retry as urllib3_retry

from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import retry
from freqdiff.data.sources.catalog import NAMED_SETS
from freqdiff.data.sources.resolve import find_source
from freqdiff.errors import FreqdiffError, InputError

LAYOUTS = {
    "mnist": ("ylecun/mnist", "mnist", "image", {"train": 1, "test": 1}, (1, 28, 28)),
    "fashion-mnist": (
        "zalando-datasets/fashion_mnist",
        "fashion_mnist",
        "image",
        {"train": 1, "test": 1},
        (1, 28, 28),
    ),
    "cifar10": ("uoft-cs/cifar10", "plain_text", "img", {"train": 1, "test": 1}, (3, 32, 32)),
    "wikiart": ("huggan/wikiart", "data", "image", {"train": 72}, (3, 9, 12)),
    "celeba": (
        "flwrlabs/celeba",
        "img_align+identity+attr",
        "image",
        {"train": 19, "valid": 3, "test": 3},
        (3, 11, 9),
    ),
}


@pytest.fixture
def publish(host, make):
    def publish(name):
        repository, folder, column, shards, (channels, *size) = LAYOUTS[name]
        files, images = {}, {}
        for split, count in shards.items():
            for shard in range(count):
                images[split] = make.images(45 if count == 1 else 10, size, channels, seed=len(files))
                files[f"{folder}/{split}-{shard:05}-of-{count:05}.parquet"] = make.parquet(
                    images[split], column
                )
        host.publish(repository, files)
        return images

    return publish


@pytest.fixture
def quickdraw(host, make, monkeypatch):
    """DomainNet's zip, padded to span several chunks. One of its classes is `train`."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("padding", bytes(1_500_000))
        for number, image in enumerate(make.images(60, (40, 40), 1).repeat(3, axis=1)):
            archive.writestr(
                f"quickdraw/{['axe', 'train', 'zebra'][number % 3]}/{number}.png", make.encoded(image)
            )
    host.files["/quickdraw.zip"] = content = file.getvalue()
    served = replace(
        NAMED_SETS["quickdraw"], url=f"{host.url}/quickdraw.zip", md5=hashlib.md5(content).hexdigest()
    )
    monkeypatch.setitem(NAMED_SETS, "quickdraw", served)
    return content


@pytest.fixture
def go_offline(host, private_cache):
    """Become another machine: an empty cache, and nothing listening."""

    def go_offline():
        host.shutdown()
        host.server_close()
        shutil.rmtree(private_cache)

    return go_offline


@pytest.fixture
def waits(monkeypatch):
    """The seconds that a download waits. No time passes, and it is always the first second of 1970."""
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(urllib3_retry, "time", SimpleNamespace(time=lambda: 0))
    return waits


def source(name, data_dir=None, **settings):
    return find_source(name, DataSettings(**settings), data_dir)


def ranges(host):
    return [headers.get("Range") for path, headers in host.requests if path in host.files]


@pytest.mark.parametrize(
    ("name", "shape", "held_out"),
    [
        ("mnist", (34, 1, 32, 32), (11, 45)),
        ("fashion-mnist", (34, 1, 32, 32), (11, 45)),
        ("cifar10", (34, 3, 32, 32), (11, 45)),
        ("wikiart", (432, 3, 64, 64), (144, 144)),
        ("celeba", (190, 3, 64, 64), (30, 30)),
    ],
)
def test_each_hub_set_is_announced_downloaded_and_cached(
    host, publish, prepared, capsys, name, shape, held_out
):
    publish(name)
    (announced,) = source(name).downloads()
    assert (announced.size_bytes, host.requests) == (NAMED_SETS[name].size_bytes, [])
    dataset = prepared(name)
    assert (dataset.train.shape, (len(dataset.validation), len(dataset.test))) == (shape, held_out)
    assert announced.licence in capsys.readouterr().err
    host.requests.clear()
    assert source(name).downloads() == []
    assert (prepared(name).fingerprint, host.requests) == (dataset.fingerprint, [])


def test_digits_are_padded_not_resized(publish, prepared, make):
    test = publish("mnist")["test"]
    assert make.pixels(prepared("mnist").test) == make.pixels(np.pad(test, ((0,), (0,), (2,), (2,))))
    assert make.pixels(prepared("mnist", size=28).test) == make.pixels(test)


def test_a_data_dir_without_the_set_falls_back_to_the_download(tmp_path, make):
    (tmp_path / "weights").mkdir()
    np.savez(tmp_path / "weights/model.npz", np.ones((4, 3, 8, 8)))
    assert source("fashion-mnist", tmp_path).downloads()
    make.folder(tmp_path / "MNIST", make.images(1))
    assert source("fashion-mnist", tmp_path).downloads()
    with pytest.raises(InputError, match="another data set"):
        source("fashion-mnist", tmp_path / "MNIST")
    assert source("fashion-mnist", tmp_path / "not made yet").downloads()


def test_fetching_into_a_folder_of_other_images_still_downloads(tmp_path, publish, make, prepared):
    test = publish("cifar10")["test"]
    make.folder(tmp_path, make.images(60))
    source("cifar10", tmp_path).fetch(tmp_path)
    assert make.pixels(prepared("cifar10", tmp_path).test) == make.pixels(test)


def test_a_users_own_copy_is_used_counted_and_fetched(tmp_path, make, prepared):
    copy = make.folder(tmp_path / "paintings", make.images(60))
    dataset = prepared("wikiart", copy)
    assert "holds 60 images; the published wikiart has 81,444" in dataset.notes[0]
    source("wikiart", copy).fetch(tmp_path / "carried")
    assert prepared("wikiart", tmp_path / "carried").fingerprint == dataset.fingerprint


@pytest.mark.parametrize("name", ["cifar10", "hf:owner/name", "quickdraw"])
def test_offline_the_error_points_at_data_dir(quickdraw, prepared, go_offline, name):
    go_offline()
    with pytest.raises(FreqdiffError, match=f"^cannot download {name}.*--data-dir.*network.$"):
        prepared(name)


def test_quickdraw(tmp_path, quickdraw, prepared, go_offline):
    dataset = prepared("quickdraw")
    assert (dataset.train.shape, len(dataset.test)) == ((36, 1, 32, 32), 12)
    source("quickdraw").fetch(tmp_path)
    go_offline()
    assert prepared("quickdraw", tmp_path).fingerprint == dataset.fingerprint


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_later_run_resumes_a_download(host, quickdraw, prepared, honours_range):
    host.budget = 2**19
    with pytest.raises(FreqdiffError, match="Run again to resume"):
        prepared("quickdraw")
    host.budget, host.honours_range, host.requests = None, honours_range, []
    assert len(prepared("quickdraw").train) == 36
    assert ranges(host) == [f"bytes={2**19}-"]


def test_a_later_run_resumes_a_hub_shard_through_its_redirect(host, publish, prepared):
    publish("cifar10")
    host.budget = 2**16
    with pytest.raises(FreqdiffError):
        prepared("cifar10")
    host.budget, host.requests = None, []
    assert len(prepared("cifar10").test) == 45
    assert ranges(host) == [f"bytes={2**16}-", None]


def test_a_connection_that_keeps_dropping_still_finishes(host, quickdraw, prepared):
    host.per_connection = 2**18
    assert len(prepared("quickdraw").train) == 36
    assert len(ranges(host)) == 1 + len(quickdraw) // 2**18


@pytest.mark.parametrize("served_first", [0, 1, 2], ids=["listing", "redirect", "shard"])
def test_a_busy_hub_is_waited_for(host, publish, prepared, waits, capsys, served_first):
    publish("mnist")
    host.script = [None] * served_first + [(status, {}) for status in (429, 500, 502, 503)]
    assert len(prepared("mnist").test) == 45
    assert waits == [1, 2, 4, 8]
    assert "answered 503 Service Unavailable. Waiting 8 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "40"}, 40),
        ({"retry-after": "Thu, 01 Jan 1970 00:01:30 GMT"}, 90),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=9;t=55'}, 1),
        ({"Retry-After": "0"}, 1),
        ({"Retry-After": "soon"}, 1),
    ],
)
def test_the_wait_is_as_long_as_the_server_asks(host, publish, waits, headers, seconds):
    publish("mnist")
    host.script = [(429, headers), None, (429, headers)]
    source("mnist").files()
    assert waits == [seconds, seconds]


@pytest.mark.parametrize(
    ("script", "waited", "cause"),
    [
        ([(503, {})] * 8, [1, 2, 4, 8, 16, 32, 64], "after 7 retries.*503"),
        ([(429, {"Retry-After": "3600"})], [], "wait at least 60 min"),
        ([(429, {"Retry-After": "250"})] * 3, [250, 250], "wait at least 5 min"),
        ([(404, {})], [], "404 Not Found"),
    ],
)
def test_giving_up_keeps_what_was_downloaded(host, quickdraw, waits, script, waited, cause):
    host.per_connection, host.script = 2**20, [None, *script]
    with pytest.raises(FreqdiffError, match=f"{cause}.*Run again to resume"):
        source("quickdraw").files()
    host.requests.clear()
    source("quickdraw").files()
    assert (waits, ranges(host)) == (waited, [f"bytes={2**20}-"])


def test_a_download_that_gets_further_earns_new_retries(host, quickdraw, waits):
    host.per_connection, host.script = 2**20, ([(503, {})] * 7 + [None]) * 2
    source("quickdraw").files()
    assert ranges(host) == [None] * 8 + [f"bytes={2**20}-"] * 8


@pytest.mark.parametrize(
    ("name", "served_first", "status", "token", "is_named"),
    [
        ("mnist", 0, 429, "", True),
        ("mnist", 1, 429, "", True),
        ("mnist", 1, 429, "hf_test", False),
        ("mnist", 0, 503, "", False),
        ("mnist", 0, 403, "", True),
        ("mnist", 1, 401, "hf_test", True),
        ("quickdraw", 0, 429, "", False),
        ("quickdraw", 0, 403, "", False),
    ],
)
def test_the_token_is_named_only_where_it_would_help(
    tmp_path, host, publish, quickdraw, waits, monkeypatch, name, served_first, status, token, is_named
):
    publish("mnist")
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    host.script = [None] * served_first + [(status, {})] * 8
    with pytest.raises(FreqdiffError, match=f"answered {status}") as raised:
        source(name).files()
    assert ("HF_TOKEN" in str(raised.value)) == is_named


def test_a_corrupt_download_is_discarded(host, quickdraw, prepared):
    host.files["/quickdraw.zip"] = quickdraw[::-1]
    with pytest.raises(FreqdiffError, match="checksum"):
        prepared("quickdraw")
    host.files["/quickdraw.zip"] = quickdraw
    assert len(prepared("quickdraw").train) == 36


def test_any_hub_set_is_announced_and_sends_no_telemetry(tmp_path, host, make, prepared, capsys, go_offline):
    files = {f"data/train-{n:05}-of-00010.parquet": make.parquet(make.images(20, seed=n)) for n in range(10)}
    card = {"license": ["cc0-1.0"], "dataset_info": {"splits": [{"name": "train", "num_examples": 200}]}}
    host.publish("owner/name", files | {"sample.png": b"unused", "../outside.parquet": b"unused"}, card)
    dataset = prepared("hf:owner/name", limit=100)
    assert (dataset.name, len(dataset.train), len(set(host.sent()))) == ("name", 60, 10)
    assert "kB; licence cc0-1.0" in capsys.readouterr().err
    for path, headers in host.requests:
        headers = {name.lower(): value for name, value in headers.items()}
        assert path.startswith(("/api/datasets/owner/name", "/datasets/owner/name", "/cdn/owner/name"))
        assert "torch" not in headers["user-agent"] and "agent/" not in headers["user-agent"]
        assert headers["authorization"] == "Bearer hf_test"
    source("hf:owner/name", limit=100).fetch(tmp_path)
    go_offline()
    assert prepared("hf:owner/name", tmp_path, limit=100).fingerprint == dataset.fingerprint


def test_a_hub_set_of_archives_or_of_several_configurations(host, make, prepared, quickdraw):
    host.publish("owner/zipped", {"images.zip": quickdraw})
    assert len(prepared("hf:owner/zipped").train) == 36
    tables = {f"{name}/train-00000-of-00001.parquet": make.parquet(make.images(50)) for name in ("a", "b")}
    host.publish("owner/two", tables)
    with pytest.raises(InputError, match="several data sets"):
        prepared("hf:owner/two")
    assert len(prepared("hf:owner/two/b").train) == 30
    with pytest.raises(InputError, match="no data set owner/missing"):
        prepared("hf:owner/missing")
