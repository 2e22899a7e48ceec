"""With a limit, a hub set is sampled from all its shards, and little more than the sample is downloaded."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import row_groups
from freqdiff.data.sources.catalog import NAMED_SETS
from freqdiff.data.sources.resolve import find_source
from freqdiff.errors import FreqdiffError, InputError
from tests.data.sources.blocks import STYLES, all_rows, rows_of, shard, shards

SET = "hf:owner/name"


@pytest.fixture(scope="module")
def by_style():
    """24 shards of one style each, in groups of 20 rows."""
    return shards([100] * 24, 20)


@pytest.fixture
def files(host, by_style):
    host.publish("owner/name", by_style)
    return by_style


@pytest.fixture
def no_download_is_negligible(monkeypatch):
    monkeypatch.setattr(row_groups, "_NEGLIGIBLE_BYTES", 0)


def source(name=SET, data_dir=None, **settings):
    return find_source(name, DataSettings(**settings), data_dir)


def size_of(files):
    return sum(map(len, files.values()))


def test_every_block_gets_its_share_and_its_labels_from_a_part_of_the_bytes(host, files, prepared):
    dataset = prepared(SET, limit=240, labels=True)
    assert np.bincount(all_rows(dataset) // 100).tolist() == [10] * 24
    assert (
        len(set(all_rows(dataset) % 100 // 20)) == 5
    )  # The groups are not all at one place in their shards.
    assert dataset.classes == tuple(STYLES)
    assert dataset.labels["train"].tolist() == (rows_of(dataset.train) // 100).tolist()
    assert host.bytes_sent < 0.3 * size_of(files)
    assert "row groups in all 24 shards" in dataset.notes[0]
    host.requests.clear()
    assert source(limit=240).on_disk
    assert (prepared(SET, limit=240, labels=True).fingerprint, host.requests) == (dataset.fingerprint, [])


def test_wikiart_is_announced_before_any_request_and_read_from_all_72_shards(
    host, prepared, monkeypatch, capsys
):
    assert "6,000 of the 81,444 images of wikiart from hf:huggan/wikiart (1 to 3 times 2.5 GB" in str(
        source("wikiart", limit=6000).downloads()[0]
    )
    assert not host.requests
    host.publish("huggan/wikiart", shards([12] * 72, 4, block_rows=36))
    monkeypatch.setitem(NAMED_SETS, "wikiart", replace(NAMED_SETS["wikiart"], images=864))
    dataset = prepared("wikiart", limit=144, size=12, labels=True)
    assert np.bincount(all_rows(dataset) // 12).tolist() == [2] * 72
    assert "Downloading a part of wikiart" in capsys.readouterr().err


def test_unequal_shards_are_sampled_in_proportion(host, prepared):
    host.publish("owner/name", shards([20, 20, 20, 40, 300, 100], 7))
    counts, _ = np.histogram(all_rows(prepared(SET, limit=100)), [0, 20, 40, 60, 100, 400, 500])
    assert counts.tolist() == [4, 4, 4, 8, 60, 20]


def test_given_splits_are_each_sampled_from_all_their_shards(host, prepared):
    host.publish("owner/name", shards([50] * 8, 10) | shards([50] * 5, 10, split="test", first=400))
    dataset = prepared(SET, limit=100)
    assert np.bincount(rows_of(dataset.test) // 50 - 8).tolist() == [4] * 5
    assert np.bincount(rows_of(dataset.train, dataset.validation) // 50).tolist() == [10] * 8


def test_a_small_set_is_read_as_its_local_copy_is(tmp_path, host, prepared):
    host.publish("owner/name", files := shards([300], 20) | shards([100], 20, split="test", first=300))
    (tmp_path / "data").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert prepared(SET, limit=60).fingerprint == prepared(tmp_path, limit=60).fingerprint
    assert host.bytes_sent == size_of(files)


def test_one_large_shard_is_sampled_along_its_length(host, prepared, monkeypatch):
    monkeypatch.setattr(row_groups, "_SMALL_SPLIT_BYTES", 0)
    host.publish("owner/name", files := shards([1000], 10))
    assert np.bincount(all_rows(prepared(SET, limit=100)) // 100).tolist() == [10] * 10
    assert host.bytes_sent < 0.2 * size_of(files)


def test_groups_too_large_to_take_from_every_shard_are_thinned_and_noted(
    host, prepared, no_download_is_negligible
):
    host.publish("owner/name", files := shards([40] * 30, 40))
    dataset = prepared(SET, limit=100)
    assert np.bincount(np.unique(all_rows(dataset) // 40) // 10).min() >= 1
    assert len(all_rows(dataset)) == 100
    assert host.bytes_sent < 0.35 * size_of(files)
    assert f"only {len(set(all_rows(dataset) // 40))} of the 30 shards" in dataset.notes[0]


def test_the_short_group_that_ends_each_shard_keeps_all_shards_in_reach(
    host, prepared, no_download_is_negligible
):
    host.publish("owner/name", files := shards([57] * 20, 50))
    assert np.bincount(all_rows(prepared(SET, limit=80)) // 57).tolist() == [4] * 20
    assert host.bytes_sent < 0.25 * size_of(files)


def test_of_very_many_shards_an_even_selection_is_asked(host, files, prepared, monkeypatch):
    monkeypatch.setattr(row_groups, "_MOST_FOOTERS", 3)
    dataset = prepared(SET, limit=240)
    assert np.bincount(all_rows(dataset) // 400).tolist() == [40] * 6
    assert len(set(host.sent())) <= 9
    assert "only 6 of the 24 shards" in dataset.notes[0]


def test_the_limit_is_spread_over_the_shards_that_the_patterns_leave(host, files, prepared):
    dataset = prepared(SET, limit=90, include="train-0001*", exclude="*00015*")
    assert np.bincount(all_rows(dataset) // 100).tolist() == [0] * 10 + [10] * 5 + [0] + [10] * 4
    assert len(set(host.sent())) == 9
    with pytest.raises(InputError, match="leave none"):
        prepared(SET, include="test")


def test_a_table_of_something_else_takes_no_share(host, by_style, prepared):
    pq.write_table(pa.table({"caption": ["a"] * 5000}), captions := io.BytesIO())
    host.publish("owner/name", by_style | {"data/captions.parquet": captions.getvalue()})
    dataset = prepared(SET, limit=240)
    assert (len(all_rows(dataset)), "all 24 shards" in dataset.notes[0]) == (240, True)
    host.publish("owner/text", {f"{number}.parquet": captions.getvalue() for number in range(9)})
    with pytest.raises(InputError, match="no image column"):
        prepared("hf:owner/text", limit=100)


@pytest.mark.parametrize(
    "options", [{"use_dictionary": False, "compression": "zstd"}, {"write_page_index": True}]
)
def test_other_writers_layouts_are_cut_alike(host, prepared, options):
    host.publish(
        "owner/name", {f"{n}.parquet": shard(range(40 * n, 40 * n + 40), 8, 40, **options) for n in range(6)}
    )
    assert np.bincount(all_rows(prepared(SET, limit=60)) // 40).tolist() == [10] * 6


def test_an_interrupted_download_resumes_within_a_row_group(
    host, files, prepared, private_cache, monkeypatch
):
    monkeypatch.setattr("freqdiff.data.sources.download._CHUNK_BYTES", 1)
    host.publish("owner/name", shards([60] * 5, 20))
    whole, needed = prepared(SET, limit=60).fingerprint, host.bytes_sent
    shutil.rmtree(private_cache)
    host.bytes_sent = 0
    for host.budget in (needed // 30, needed // 2):
        with pytest.raises(FreqdiffError, match="Run again to resume"):
            prepared(SET, limit=60)
        assert not source(limit=60).on_disk
    host.budget = None
    assert prepared(SET, limit=60).fingerprint == whole
    assert host.bytes_sent < 1.05 * needed


def test_neither_whole_shards_on_disk_nor_a_server_without_ranges_changes_the_sample(
    host, files, prepared, private_cache, capsys
):
    in_parts = prepared(SET, limit=240).fingerprint
    shutil.rmtree(private_cache)
    host.honours_range = False
    assert prepared(SET, limit=240).fingerprint == in_parts
    assert "sends only whole files" in capsys.readouterr().err
    host.requests.clear()
    assert source(limit=120).on_disk
    assert np.bincount(all_rows(prepared(SET, limit=120)) // 100).tolist() == [5] * 24
    assert not host.requests


@pytest.mark.parametrize("cached", [{}, {"limit": 240}, {"limit": None}], ids=["nothing", "parts", "shards"])
def test_a_fetched_folder_serves_offline_but_never_as_more_than_it_is(
    tmp_path, host, files, prepared, private_cache, cached
):
    if cached:
        source(**cached).files()
        host.requests.clear()
    source(limit=240).fetch(tmp_path)
    assert bool(host.requests) != bool(cached)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.parquet*")) < 0.3 * size_of(files)
    online = prepared(SET, limit=240, labels=True).fingerprint
    host.shutdown()
    host.server_close()
    shutil.rmtree(private_cache)
    assert source(SET, tmp_path, limit=240).downloads() == []
    assert prepared(SET, tmp_path, limit=240, labels=True).fingerprint == online
    for other in (None, 480):
        with pytest.raises(FreqdiffError, match="holds only a part"):
            prepared(SET, tmp_path, limit=other)
    [folder] = tmp_path.iterdir()
    with pytest.raises(InputError, match="pass --data-dir"):
        source(str(folder))
    with pytest.raises(InputError, match="one set in a fetched folder"):
        source("wikiart", folder)


def test_rows_that_arrive_damaged_are_discarded(host, files, prepared):
    path, content = next(iter(host.files.items()))
    host.files[path] = bytes(len(content) - 4000) + content[-4000:]
    with pytest.raises(FreqdiffError, match=r"train-00000.*discarded"):
        prepared(SET, limit=240)
    host.files[path] = content
    assert len(all_rows(prepared(SET, limit=240))) == 240


def test_a_local_folder_of_such_shards_is_sampled_evenly_too(tmp_path, by_style, prepared):
    (tmp_path / "data").mkdir()
    for name, content in by_style.items():
        (tmp_path / name).write_bytes(content)
    assert np.bincount(all_rows(prepared(tmp_path, limit=240)) // 100).tolist() == [10] * 24
    assert np.bincount(all_rows(prepared("wikiart", tmp_path, limit=72, size=12)) // 100).tolist() == [3] * 24
