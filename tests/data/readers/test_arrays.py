"""NumPy files: their layouts, ranges and keys."""

import numpy as np
import pytest

from freqdiff.data.dataset import load_images
from freqdiff.errors import InputError


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images.transpose(0, 2, 3, 1),
        lambda images: images.astype(np.int64),
        lambda images: images.astype(">u2") * 257,
        lambda images: images.astype(np.float32),
        lambda images: (images / 255).astype(np.float16),
        lambda images: images / 127.5 - 1,
        np.asfortranarray,
    ],
)
def test_array_layouts_and_ranges(tmp_path, make, convert):
    images = make.images(6, (8, 10))
    images[0] = images[0] // 128  # a dark image, which scaling image by image would stretch
    np.save(tmp_path / "a.npy", convert(images))
    assert np.array_equal(load_images(tmp_path / "a.npy"), images)


def test_booleans_are_black_and_white(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(8, dtype=bool)[None])
    assert np.array_equal(load_images(tmp_path / "a.npy")[0, 0], 255 * np.eye(8))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((60, 3, 8, 3), np.uint8), "ambiguous.*NCHW.*NHWC"),
        (np.ones((60, 60, 3), np.uint8), "ambiguous.*HWC for 1 image"),
        (np.ones((60, 784), np.uint8), r"not a stack of images.*\(60, 784\)"),
        (np.ones((0, 8, 8), np.uint8), "not a stack of images"),
        (np.ones((60, 4, 8, 8), np.uint8), "1 or 3 channels"),
        (np.ones((60, 2, 3, 8, 8), np.uint8), "NNCHW for 120 images"),
        (np.ones((60, 8, 8), complex), "complex"),
        (np.linspace(-2.1, 2.6, 3840).reshape(60, 8, 8), "from -2.1 to 2.6"),
        (np.linspace(0, 3, 3840).reshape(60, 8, 8), "from 0 to 3"),
        (np.linspace(-0.05, 1, 3840).reshape(60, 8, 8), "from -0.05 to 1"),
        (np.full((60, 8, 8), -1000, np.int16), "from -1000"),
        (np.full((60, 8, 8), np.nan), "NaN"),
        (np.random.default_rng(0).integers(0, 2, (60, 8, 8), np.uint8), "multiply them by 255"),
    ],
)
def test_a_doubtful_array_is_refused_as_pictures(tmp_path, prepared, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path / "a.npy", kind="pictures")


def test_an_npz_keeps_its_splits_and_needs_a_column_for_two_sets(tmp_path, make, prepared):
    train, test = make.images(60), make.images(15, seed=1)
    np.savez(tmp_path / "a.npz", x_train=train, x_test=test, y_train=255 - train)
    with pytest.raises(InputError, match=r"data\.column to one of x, y"):
        prepared(tmp_path / "a.npz")
    dataset = prepared(tmp_path / "a.npz", column="x")
    assert make.pixels(dataset.test) == make.pixels(test)
    assert make.pixels(dataset.train, dataset.validation) == make.pixels(train)
