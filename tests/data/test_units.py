"""Data that is not an 8-bit picture keeps its values and channels."""

import json

import numpy as np
import pytest
import tifffile

from freqdiff.data.dataset import load_images
from freqdiff.data.units import Units
from freqdiff.errors import InputError


def fields(count=50, channels=4, size=(6, 8), seed=0):
    """Float32 whose channels differ in mean and spread."""
    noise = np.random.default_rng(seed).normal(size=(count, channels, *size))
    return ((noise + 3) * np.arange(1, channels + 1)[:, None, None] - 5).astype(np.float32)


def saved(path, array):
    np.save(path / "a.npy", array)
    return path / "a.npy"


def restored(dataset):
    return dataset.units.restore(np.concatenate([dataset.train, dataset.validation, dataset.test]))


def in_order(images):
    return images[np.argsort(images[:, -1, 0, 0])]


def test_the_training_split_sets_the_units_and_every_value_comes_back(tmp_path, prepared):
    train, test = fields(), 10 * fields(10, seed=1)
    np.savez(tmp_path / "a.npz", x_train=train, x_test=test)
    dataset = prepared(tmp_path / "a.npz")
    assert dataset.train.dtype == np.float32 and not dataset.train.flags.writeable
    assert dataset.train.mean(axis=(0, 2, 3)) == pytest.approx([0] * 4, abs=1e-6)
    assert dataset.train.std(axis=(0, 2, 3)) == pytest.approx([0.5] * 4)
    assert np.allclose(in_order(restored(dataset)), in_order(np.concatenate([train, test])), atol=1e-4)
    assert Units.from_json(json.loads(json.dumps(dataset.units.as_json()))) == dataset.units
    assert "4 channels of float32" in " ".join(dataset.notes)


@pytest.mark.parametrize(("offset", "spread"), [(1e9, 1e-2), (0, 1e-200), (0, 1e200), (1, 1e-7)])
def test_extreme_scales_survive_resizing_and_restoring(tmp_path, prepared, offset, spread):
    plain = fields(channels=1).astype(np.float64)
    expected = load_images(saved(tmp_path, plain), (3, 4))
    dataset = prepared(saved(tmp_path, offset + spread * plain), size=(3, 4))
    assert np.allclose((in_order(restored(dataset)) - offset) / spread, in_order(expected), atol=1e-4)


def test_a_constant_channel_comes_back_whatever_the_signal(tmp_path, prepared):
    values = fields().astype(np.float64)
    values[:, 1] = 0.1
    dataset = prepared(saved(tmp_path, values), size=4)
    assert not dataset.train[:, 1].any()
    assert (dataset.units.restore(dataset.train + 1)[:, 1] == 0.1).all()


@pytest.mark.parametrize("settings", [{}, {"size": 4}, {"size": 2, "crop": True, "patches": 2}])
def test_type_and_order_in_memory_change_nothing(tmp_path, prepared, settings):
    values = fields().astype(np.float16)
    expected = prepared(saved(tmp_path, values.astype(np.float32)), **settings).fingerprint
    for form in (values, values.astype(">f8"), np.asfortranarray(values.transpose(0, 2, 3, 1))):
        assert prepared(saved(tmp_path, form), **settings).fingerprint == expected
    np.savez_compressed(tmp_path / "a.npz", np.asfortranarray(values))
    assert prepared(tmp_path / "a.npz", **settings).fingerprint == expected


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).random((20, 3, 6, 8)),
        np.random.default_rng(0).random((20, 1, 6, 8)).astype(np.float16),
        np.random.default_rng(0).uniform(0, 255, (20, 1, 6, 8)),
        np.random.default_rng(0).integers(0, 40, (20, 1, 6, 8)).astype(np.float32),
        np.random.default_rng(0).integers(-1000, 3000, (20, 1, 6, 8), np.int16),
        np.random.default_rng(0).integers(0, 2**30, (20, 1, 6, 8), np.int32),
        np.random.default_rng(0).integers(0, 256, (20, 4, 6, 8), np.uint8),
    ],
)
def test_what_eight_bits_cannot_hold_is_loaded_exactly(tmp_path, values):
    loaded = load_images(saved(tmp_path, values))
    assert loaded.dtype.kind == "f" and np.array_equal(loaded, values)


def test_pictures_keep_the_fingerprints_that_searches_are_stored_under(tmp_path, make, prepared):
    images = make.images(50)
    forms = {
        "7572d6eace44": images,
        "51747960be54": images / 127.5 - 1,
        "8aeffa11fe2e": images.astype(np.uint16) * 13,
    }
    for start, form in forms.items():
        dataset = prepared(saved(tmp_path, form), size=6)
        assert dataset.units is None and dataset.fingerprint.startswith(start)
    assert "data.kind=values keeps all 16" in dataset.notes[0]


def test_the_kind_can_be_chosen(tmp_path, make):
    shares = np.random.default_rng(0).random((20, 1, 6, 8))
    assert np.array_equal(load_images(saved(tmp_path, shares), kind="pictures"), np.rint(255 * shares))
    with pytest.raises(InputError, match=r"from -\d.*data\.kind=values"):
        load_images(saved(tmp_path, shares - 2), kind="pictures")
    deep = make.images(3, channels=1).astype(np.uint16) * 200 + 7
    assert np.array_equal(load_images(make.folder(tmp_path / "deep", deep), kind="values"), deep)
    colour = make.images(3, channels=4)
    assert np.array_equal(load_images(make.folder(tmp_path / "rgba", colour), kind="values"), colour)


def test_shrinking_is_antialiased_and_unclamped(tmp_path):
    board = np.indices((255, 255)).sum(axis=0) % 2 * 1000.0 - 2000
    assert np.abs(load_images(saved(tmp_path, board[None, None]), 17) + 1500).max() < 10


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_named_even_if_cropped_away(tmp_path, prepared, bad):
    values = fields()
    values[17, 2, 0, 0] = bad
    with pytest.raises(InputError, match=r"a\.npy/17 holds NaN or infinite"):
        prepared(saved(tmp_path, values), size=3)


def test_limits_duplicates_and_folders_apply(tmp_path, prepared):
    values = fields(80)
    assert len(restored(prepared(saved(tmp_path, values), limit=60))) == 60
    twice = prepared(saved(tmp_path, np.concatenate([values, values])))
    assert not set(twice.train[:, 0, 0, 0]) & set(twice.test[:, 0, 0, 0])
    for number, image in enumerate(values):
        (tmp_path / f"set/{number // 10}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"set/{number // 10}/{number}.npy", image / 100 + number // 10)
    dataset = prepared(tmp_path / "set", group_by="folder")
    train, test = (
        set(dataset.units.restore(split)[:, 0, 0, 0].round()) for split in (dataset.train, dataset.test)
    )
    assert not train & test


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_samples_load_like_their_data_set(tmp_path, prepared, channels):
    dataset = prepared(saved(tmp_path, fields(channels=channels).transpose(0, 2, 3, 1)), axes="NHWC")
    (tmp_path / "samples").mkdir()
    for number, sample in enumerate(dataset.units.restore(dataset.test[:3])):
        path = tmp_path / f"samples/{number}.tif"
        tifffile.imwrite(path, sample, metadata={"axes": "CYX"}, photometric="minisblack")
    assert np.allclose(load_images(tmp_path / "samples", like=dataset), dataset.test[:3], atol=1e-6)
    assert np.allclose(load_images(path, like=dataset), dataset.test[2:3], atol=1e-6)


def test_like_decides_the_kind_whatever_the_files_look_like(tmp_path, make, prepared):
    values, images = prepared(saved(tmp_path, fields(channels=3))), make.images(50)
    pictures = prepared(saved(tmp_path, images))
    assert np.array_equal(load_images(tmp_path, 8, like=values), values.units.normalise(images))
    assert np.array_equal(load_images(saved(tmp_path, (images * 0.999 + 0.1) / 255), like=pictures), images)
    with pytest.raises(InputError, match="has 4 channels, not 3"):
        load_images(saved(tmp_path, fields()), like=values)
