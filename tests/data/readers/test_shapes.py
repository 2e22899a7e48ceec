"""The few shapes that are certain, the refusal of the rest, and the settings that say how to read them."""

import re
from itertools import permutations

import numpy as np
import pytest
import tifffile

from freqdiff.data.dataset import load_images
from freqdiff.data.readers import arrays
from freqdiff.data.readers.axes import Hints
from freqdiff.data.settings import DataSettings
from freqdiff.errors import InputError


def saved(folder, shapes, dtype):
    for number, shape in enumerate(shapes):
        values = np.random.default_rng(number).uniform(0, 255, shape).astype(dtype)
        np.save(folder / f"{number}.npy", values)
    return folder


@pytest.mark.parametrize(
    ("shapes", "dtype", "expected"),
    [
        ([(12, 12, 6)] * 4, "u1", (4, 6, 12, 12)),
        ([(20, 24, 13)] * 2, "u2", (2, 13, 20, 24)),
        ([(4, 12, 12)] * 4, "u1", (4, 4, 12, 12)),
        ([(16, 20, 20)] * 4, "f4", (4, 16, 20, 20)),
        ([(1, 4, 8, 8)] * 4, "f2", (4, 4, 8, 8)),
        ([(20, 24, 24)], "u1", (20, 1, 24, 24)),
        ([(60, 32, 48)], "u1", (60, 1, 32, 48)),
        ([(90, 12, 8)] * 2, "u1", (180, 1, 12, 8)),
        ([(300, 8, 8)] * 4, "u1", (1200, 1, 8, 8)),
        ([(40, 20, 20)] * 4 + [(7, 20, 20)], "f4", (167, 1, 20, 20)),
        ([(3, 8, 8)] * 4 + [(1, 8, 8)], "u1", (5, 3, 8, 8)),
        ([(8, 8, 8, 3)], "u1", (8, 3, 8, 8)),
    ],
)
def test_a_certain_shape_needs_no_setting(tmp_path, shapes, dtype, expected):
    assert load_images(saved(tmp_path, shapes, dtype)).shape == expected


@pytest.mark.parametrize(
    ("shape", "files", "dtype", "reading", "expected"),
    [
        ((16, 16, 50), 1, "u1", "HWN for 50 images of 16x16 with 1 channel", (50, 1, 16, 16)),
        ((24, 32, 50), 1, "f4", "HWN for 50 images of 24x32", (50, 1, 24, 32)),
        ((64, 48, 10), 1, "u2", "HWN for 10 images of 64x48", (10, 1, 64, 48)),
        ((20, 20, 20), 1, "u1", "NHW for 20 images", (20, 1, 20, 20)),
        ((300, 6, 6), 4, "f2", "CHW for 1 image of 6x6 with 300 channels", (4, 300, 6, 6)),
        ((31, 8, 8), 4, "u1", "CHW for 1 image of 8x8 with 31 channels", (4, 31, 8, 8)),
        ((6, 12, 12), 4, "u1", "CHW for 1 image of 12x12 with 6 channels", (4, 6, 12, 12)),
        ((24, 24, 20), 4, "u2", "HWC for 1 image of 24x24 with 20 channels", (4, 20, 24, 24)),
        ((8, 8, 3, 20), 1, "u1", "HWCN for 20 images of 8x8 with 3 channels", (20, 3, 8, 8)),
        ((8, 8, 20, 1), 1, "u1", "HWNC for 20 images", (20, 1, 8, 8)),
        ((5, 20, 24, 24), 1, "u1", "NNHW for 100 images", (100, 1, 24, 24)),
        ((3, 6, 8, 8), 4, "u1", "NCHW for 3 images", (12, 6, 8, 8)),
    ],
)
def test_any_other_is_refused_with_a_setting_that_works(tmp_path, shape, files, dtype, reading, expected):
    with pytest.raises(InputError, match=re.escape(f"data.axes={reading}")):
        load_images(saved(tmp_path, [shape] * files, dtype))
    assert load_images(tmp_path, axes=reading.split()[0]).shape == expected


@pytest.mark.parametrize("save", ["npy", "column-major", "npz"])
def test_axes_come_in_any_order(tmp_path, make, monkeypatch, save):
    monkeypatch.setattr(arrays, "_STREWN_BYTES", 200)  # Two images make a block.
    monkeypatch.setattr(arrays, "_ROW_MAJOR_BYTES", 200)
    images = make.images(10, (4, 7))
    orders = [(images, "NCHW", order) for order in permutations(range(4))]
    orders += [(images.reshape(2, 5, 3, 4, 7), "NNCHW", order) for order in [range(5), (2, 0, 3, 1, 4)]]
    for values, letters, order in orders:
        stored = values.transpose(order).copy("F" if save == "column-major" else "C")
        path = tmp_path / ("a.npz" if save == "npz" else "a.npy")
        (np.savez_compressed if save == "npz" else np.save)(path, stored)
        axes = "".join(letters[axis] for axis in order)
        assert np.array_equal(load_images(path, axes=axes), images), axes


def test_a_limit_takes_the_same_images_in_any_order(tmp_path, make, prepared):
    images = make.images(200)
    np.save(tmp_path / "a.npy", images)
    np.save(tmp_path / "b.npy", images.transpose(2, 3, 1, 0).copy())
    last = prepared(tmp_path / "b.npy", axes="HWCN", limit=60)
    assert last.fingerprint == prepared(tmp_path / "a.npy", limit=60).fingerprint
    assert make.pixels(last.train) < make.pixels(images)


@pytest.mark.parametrize(
    ("channels", "flatten", "settings"),
    [
        (1, lambda images: images.reshape(60, -1), {"shape": "6x8"}),
        (1, lambda images: np.asfortranarray(images.reshape(3, 20, -1)), {"shape": [6, 8]}),
        (1, lambda images: images.swapaxes(2, 3).reshape(60, -1), {"shape": "8x6", "axes": "WH"}),
        (3, lambda images: images.reshape(60, -1), {"shape": "3x6x8"}),
        (3, lambda images: images.reshape(60, -1), {"shape": "3x6x8", "axes": "NCHW"}),
        (3, lambda images: images.transpose(0, 2, 3, 1).reshape(60, -1), {"shape": "6x8x3"}),
    ],
)
def test_a_shape_unflattens_rows(tmp_path, make, prepared, channels, flatten, settings):
    images = make.images(60, (6, 8), channels)
    np.savez(tmp_path / "a.npz", x=flatten(images), y=np.arange(60) % 2)
    dataset = prepared(tmp_path, labels=True, **settings)
    assert make.pixels(dataset.train, dataset.validation, dataset.test) == make.pixels(images)
    assert make.pixels(dataset.train[dataset.labels["train"] == 1]) < make.pixels(images[1::2])


@pytest.mark.parametrize("settings", [{}, {"shape": "7x7"}])
def test_flat_rows_need_a_shape_that_they_fill(tmp_path, prepared, settings):
    with pytest.raises(InputError, match=r"\(60, 48\).*data\.shape"):
        prepared(saved(tmp_path, [(60, 48)], "u1"), **settings)


def test_a_shape_is_never_ignored(tmp_path, make, prepared):
    with pytest.raises(InputError, match=r"data\.shape"):
        prepared(make.folder(tmp_path, make.images(60)), shape="8x8")


@pytest.mark.parametrize(
    "given",
    [{"axes": "NHH"}, {"axes": "NCCHW"}, {"shape": 28}, {"shape": "0x3"}, {"include": ""}, {"exclude": 1.5}],
)
def test_a_bad_setting_is_named(given):
    with pytest.raises(InputError, match=f"{next(iter(given))}: .* is not"):
        DataSettings.checked(given, "data")


def test_an_array_in_memory_follows_the_same_rules(make):
    images = make.images(5, (6, 8))
    reader = arrays.array_reader("array", images.transpose(2, 3, 1, 0), Hints(axes="HWCN"))
    assert np.array_equal(list(reader.read([1, 4])), images[[1, 4]].transpose(0, 2, 3, 1))
    with pytest.raises(InputError, match="ambiguous"):
        arrays.array_reader("array", images.transpose(2, 3, 1, 0), Hints())


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "byteorder": ">"}])
def test_a_tiff_volume_with_its_slices_last(tmp_path, options):
    slices = np.random.default_rng(0).integers(0, 60_000, (50, 1, 20, 20), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", slices[:, 0].transpose(1, 2, 0), **options)
    with pytest.raises(InputError, match="HWN for 50 images"):
        load_images(tmp_path)
    assert np.array_equal(load_images(tmp_path, axes="HWN"), slices)


def test_the_pages_of_a_plain_tiff_are_its_images(tmp_path, make):
    images = make.images(20, (24, 32), 1)
    tifffile.imwrite(tmp_path / "a.tif", images[:, 0], metadata=None)
    assert np.array_equal(load_images(tmp_path), images)
