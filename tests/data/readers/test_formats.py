"""Every way of storing images gives the same images."""

import gzip
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freqdiff.data.dataset import load_images
from freqdiff.data.readers import base
from freqdiff.errors import InputError

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_containers_agree_on_pixels_order_and_fingerprint(tmp_path, make, prepared):
    images = make.images(60)
    folder = make.folder(tmp_path / "folder", images)
    paths = [folder, *(shutil.make_archive(tmp_path / "a", kind, folder) for kind in ("zip", "tar", "gztar"))]
    (tmp_path / "a.parquet").write_bytes(make.parquet(images, column="picture"))
    pq.write_table(pa.table({"jpg": [make.encoded(image) for image in images]}), tmp_path / "b.parquet")
    np.save(tmp_path / "a.npy", images)
    np.savez_compressed(tmp_path / "a.npz", images=images, labels=np.arange(60))
    for path in paths + [tmp_path / name for name in ("a.parquet", "b.parquet", "a.npy", "a.npz")]:
        assert np.array_equal(load_images(path), images), path
        assert prepared(path).fingerprint == prepared(folder).fingerprint, path
        assert prepared(path, limit=50).fingerprint == prepared(folder, limit=50).fingerprint, path


@pytest.mark.parametrize("packed", [False, True])
def test_odd_names_are_read_and_clutter_is_not(tmp_path, make, capsys, packed):
    names = ["A.PNG", "b/Blüte [1].Png", "b/misnamed.jpg", "c/日本.png"]
    clutter = [".DS_Store", "._A.PNG", "__MACOSX/b/x.png", ".git/x.png", "A.json", "A.npy", "A.CR2", "test"]
    images = make.images(4)
    files = dict(zip(names, map(make.encoded, images), strict=True)) | dict.fromkeys(clutter, b"junk")
    for name, content in files.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(content)
    np.save(tmp_path / "set/labels.npy", np.arange(4))
    pq.write_table(pa.table({"caption": ["a"]}), tmp_path / "set/metadata.parquet")
    path = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set") if packed else tmp_path / "set"
    assert np.array_equal(load_images(path), images)
    assert capsys.readouterr().err.startswith("Left out 1 array file made from the pictures")


def test_links_are_followed_once(tmp_path, make):
    folder = make.folder(tmp_path / "set", make.images(2))
    (folder / "more").symlink_to(make.folder(tmp_path / "elsewhere", make.images(3)))
    (folder / "loop").symlink_to(folder)
    assert len(load_images(folder)) == 5


def test_unreadable_images_are_skipped_counted_and_named(tmp_path, make, prepared):
    make.folder(tmp_path, make.images(80))
    (tmp_path / "cut.jpg").write_bytes(make.encoded(make.images(1, (64, 64))[0], "JPEG")[:1500])
    (tmp_path / "empty.png").touch()
    (tmp_path / "phone.heic").write_bytes(b"heic")
    (tmp_path / "gone.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    dataset = prepared(tmp_path)
    assert len(make.pixels(dataset.train, dataset.validation, dataset.test)) == 80
    assert dataset.notes[0].startswith(
        "Skipped 5 unreadable images: cut.jpg (truncated), empty.png (empty), gone"
    )
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"too many unreadable.*page\.jpg \(not an image\)"):
        prepared(tmp_path)


def test_a_stray_preview_does_not_replace_the_data(tmp_path, make, prepared):
    np.save(tmp_path / "images.npy", make.images(60))
    make.folder(tmp_path, make.images(1, seed=1))
    assert prepared(tmp_path).notes[0] == "Left out 1 image stored unlike the rest: 0000.png."


def test_two_image_columns_need_a_choice(tmp_path, make, prepared):
    images = make.images(60)
    masks = [{"bytes": make.encoded(255 - image), "path": None} for image in images]
    (tmp_path / "a.parquet").write_bytes(make.parquet(images, mask=masks))
    with pytest.raises(InputError, match="one of image, mask"):
        prepared(tmp_path)
    assert make.pixels(prepared(tmp_path, column="mask").train) < make.pixels(255 - images)


def test_nothing_is_unpickled(tmp_path, make):
    trap = np.full((5, 8, 8), Trap(tmp_path / "sprung"))
    np.save(tmp_path / "a.npy", trap)
    np.savez(tmp_path / "a.npz", trap)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="type object"):
            load_images(tmp_path / name)
    images = make.images(2, (32, 32))
    (tmp_path / "test_batch").write_bytes(
        pickle.dumps({"labels": trap[0, 0, 0], "data": images.reshape(2, -1)})
    )
    assert np.array_equal(load_images(tmp_path / "test_batch"), images)
    assert not (tmp_path / "sprung").exists()


def python2_batch(images):
    """The opcodes of the published batches, whose strings Python 3 cannot write."""
    pixels = b"T" + struct.pack("<I", images.size) + images.tobytes()
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01M"
        + struct.pack("<H", len(images))
        + b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00"
        + (b"tb\x89" + pixels + b"tbu.")
    )


@pytest.mark.parametrize(
    "dump",
    [
        python2_batch,
        lambda images: pickle.dumps({b"data": images.reshape(len(images), -1)}, 2),
        lambda images: pickle.dumps({b"data": np.asfortranarray(images.reshape(len(images), -1))}, 4),
    ],
)
def test_torchvisions_cifar_folder(tmp_path, make, prepared, dump):
    train, test = make.images(60, (32, 32)), make.images(12, (32, 32), seed=1)
    batches = tmp_path / "cifar-10-batches-py"
    batches.mkdir()
    for name, images in {"data_batch_1": train[:30], "data_batch_2": train[30:], "test_batch": test}.items():
        (batches / name).write_bytes(dump(images))
    (batches / "batches.meta").write_bytes(pickle.dumps({}))
    archive = shutil.make_archive(tmp_path / "cifar-10-python", "gztar", tmp_path, batches.name)
    for dataset in (prepared(tmp_path), prepared(archive), prepared("cifar10", tmp_path)):
        assert make.pixels(dataset.test) == make.pixels(test)
        assert make.pixels(dataset.train, dataset.validation) == make.pixels(train)


def test_torchvisions_mnist_folder(tmp_path, make, prepared):
    train, test = make.images(60, (28, 28), 1), make.images(12, (28, 28), 1, seed=1)
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    for split, images in {"train": train, "t10k": test}.items():
        (raw / f"{split}-images-idx3-ubyte").write_bytes(idx(images[:, 0]))
        (raw / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[:, 0])))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(idx(images[:, 0, 0, 0]))
    dataset = prepared(tmp_path)
    assert (len(dataset.train), len(dataset.validation)) == (45, 15)
    assert make.pixels(dataset.test) == make.pixels(test)
    shutil.copytree(raw, tmp_path / "FashionMNIST/raw")
    with pytest.raises(InputError, match=r"several data sets.*FashionMNIST/raw and MNIST/raw"):
        prepared(tmp_path)
    assert make.pixels(prepared("mnist", tmp_path).test[..., 2:30, 2:30]) == make.pixels(test)


@pytest.mark.skipif(
    not DEBIAN_FASHION_MNIST.is_dir(), reason="Debian's dataset-fashion-mnist is not installed"
)
def test_real_idx_files(make, prepared):
    dataset = prepared("fashion-mnist", DEBIAN_FASHION_MNIST, limit=500)
    raw = gzip.decompress((DEBIAN_FASHION_MNIST / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert dataset.train.shape == (300, 1, 32, 32)
    assert make.pixels(dataset.test[..., 2:30, 2:30]) < make.pixels(
        np.frombuffer(raw[16:], "u1").reshape(-1, 784)
    )


def test_real_parquet_and_npz(shared, prepared):
    assert prepared(shared / "cifar10-5k", limit=500).test.shape == (100, 3, 32, 32)
    sketches = shared / "quickdraw-3k.npz"
    assert np.array_equal(load_images(sketches)[:, 0], np.load(sketches)["images"])


@pytest.mark.parametrize(
    "name", ["a.zip", "a.tar.gz", "a.parquet", "a.npy", "a.npz", "a-idx3-ubyte", "a.idx.gz"]
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, name):
    (tmp_path / name).write_bytes(b"not what its name says")
    with pytest.raises(InputError, match=f"^cannot read .*{name}.*readable.$"):
        load_images(tmp_path / name)


def test_an_array_that_ends_early_is_refused(tmp_path, make):
    (tmp_path / "a.idx").write_bytes(idx(make.images(5, channels=1)[:, 0])[:-1])
    with pytest.raises(InputError, match="ends early"):
        load_images(tmp_path / "a.idx")


def test_sizes_past_the_limits_are_refused_from_headers(tmp_path, monkeypatch):
    (tmp_path / "a.idx").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**6, 1000, 1000))
    member = tarfile.TarInfo("a.png")
    member.size = 10**12
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    for name in ("a.idx", "a.tar"):
        with pytest.raises(InputError, match=r"more than the limit of 100\.0 GB"):
            load_images(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(2000))
    monkeypatch.setattr(base, "MAX_IMAGE_BYTES", 1000)
    with pytest.raises(InputError, match=r"a\.png takes 2\.0 kB, past the limit"):
        load_images(tmp_path / "a.zip")
