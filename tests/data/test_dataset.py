import io
import mmap
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from freqdiff.data import dataset
from freqdiff.data.dataset import load_images
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
from freqdiff.errors import FreqdiffError, InputError

PREPARE_AND_LIST_HEAVY_IMPORTS = """
import sys
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources.resolve import find_source
print(prepare(find_source(sys.argv[1], DataSettings())).fingerprint)
print(*{"torch", "ray", "mlflow", "optuna", "pyarrow", "huggingface_hub", "mlxtend"} & set(sys.modules))
"""


@pytest.fixture
def folder(tmp_path, make):
    return make.folder(tmp_path / "pictures", make.images(60))


def test_mnist_5k_is_padded_and_digits_can_be_loaded_like_it(tmp_path, make, prepared):
    digits = prepared("mnist-5k")
    assert (digits.train.shape, len(digits.validation), len(digits.test)) == ((3000, 1, 32, 32), 1000, 1000)
    assert digits.train.sum() == digits.train[..., 2:30, 2:30].sum() > 0
    assert digits.notes == ()
    for name, images in {
        "28": digits.test[:5, :, 2:30, 2:30],
        "32": digits.test[:5].repeat(3, axis=1),
    }.items():
        assert np.array_equal(load_images(make.folder(tmp_path / name, images), like=digits), digits.test[:5])


def test_splits_are_read_only_views_of_one_mapped_file(folder, prepared):
    pictures = prepared(folder)
    for split in (pictures.train, pictures.validation, pictures.test):
        assert split.dtype == np.uint8 and split.flags.c_contiguous and not split.flags.writeable
        while isinstance(split, np.ndarray):
            split = split.base
        assert isinstance(split, mmap.mmap)


def test_a_second_start_decodes_nothing(folder, prepared, monkeypatch):
    first = prepared(folder)
    (folder / "notes.txt").touch()
    monkeypatch.delattr(dataset, "build")
    second = prepared(folder)
    assert (second.fingerprint, second.notes) == (first.fingerprint, first.notes)


def test_edits_and_settings_are_noticed(folder, make, prepared):
    seen = [prepared(folder), prepared(folder, size=6), prepared(folder, limit=55)]
    path = folder / "0000.png"
    before = path.stat()
    path.write_bytes(make.encoded(make.images(1, seed=9)[0]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    seen.append(prepared(folder))
    path.unlink()
    seen.append(prepared(folder))
    assert len({each.fingerprint for each in seen}) == 5


def test_a_moved_folder_shares_its_pixels(folder, prepared, private_cache):
    assert (
        prepared(folder).fingerprint == prepared(shutil.copytree(folder, folder.parent / "copy")).fingerprint
    )
    assert len(list(private_cache.rglob("*.npy"))) == 1


@pytest.mark.parametrize("pattern", ["*.npy", "*.json"])
def test_a_damaged_cache_is_made_again(folder, prepared, private_cache, pattern):
    train = prepared(folder).train.copy()
    (path,) = private_cache.rglob(pattern)
    os.truncate(path, path.stat().st_size // 2)
    assert np.array_equal(prepared(folder).train, train)


def test_an_interrupted_write_leaves_nothing(folder, prepared, private_cache, monkeypatch):
    store = dataset.store_pixels

    def interrupted(images):
        yield next(images)
        raise KeyboardInterrupt

    monkeypatch.setattr(
        dataset, "store_pixels", lambda *given: store(*given[:3], interrupted(given[3]), given[4])
    )
    with pytest.raises(KeyboardInterrupt):
        prepared(folder)
    assert [path for path in (private_cache / "images").iterdir() if path.suffix != ".lock"] == []


def test_two_processes_prepare_at_once_without_heavy_imports(folder, prepared, private_cache):
    command = [sys.executable, "-c", PREPARE_AND_LIST_HEAVY_IMPORTS, folder]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [process.communicate()[0].split() for process in processes]
    assert outputs == [[prepared(folder).fingerprint]] * 2
    assert len(list(private_cache.rglob("*.npy"))) == 1


def test_an_unusable_cache_names_the_remedy(folder, prepared, monkeypatch):
    monkeypatch.setenv("FREQDIFF_CACHE", str(folder / "0000.png"))
    with pytest.raises(FreqdiffError, match="set FREQDIFF_CACHE"):
        prepared(folder)


def test_home_is_expanded(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    source = find_source("~/pictures", DataSettings())
    assert (source.name, source.origin, source.downloads()) == ("pictures", folder, [])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cifar-10", "did you mean 'cifar10'"),
        ("", "unknown data set"),
        ("no/such/folder", "does not exist"),
        ("hf:wikiart", "write hf:owner/name"),
        ("hf:../x", "write hf:owner/name"),
        (__file__, "not a kind of file"),
    ],
)
def test_a_bad_name_is_explained(name, cause):
    with pytest.raises(InputError, match=cause):
        find_source(name, DataSettings())


def test_a_folder_with_no_images_is_explained(tmp_path, make, prepared):
    with pytest.raises(InputError, match="holds no images"):
        prepared(tmp_path)
    shard = pq.read_table(io.BytesIO(make.parquet(make.images(1))))
    pq.write_table(shard.slice(0, 0), tmp_path / "empty.parquet")
    with pytest.raises(InputError, match="holds no images"):
        prepared(tmp_path)


@pytest.mark.parametrize("size", [32, "32", [32], [32, 32], "32x32", "32 X 32"])
def test_equal_sizes_dump_equally(size):
    assert DataSettings(size=size).model_dump_json() == DataSettings(size=(32, 32)).model_dump_json()


@pytest.mark.parametrize(
    "values",
    [{"size": size} for size in (0, -8, 3.5, True, "big", [1, 2, 3], 10**5)]
    + [{"limit": 0}, {"group_by": "name"}, {"patches": 4}, {"kind": "floats"}, {"axes": "HWW"}],
)
def test_bad_settings_are_named(values):
    with pytest.raises(InputError, match=next(iter(values))):
        DataSettings.checked(values, "data")
