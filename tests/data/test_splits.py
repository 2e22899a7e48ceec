from itertools import combinations

import numpy as np
import pytest

from freqdiff.data.splits import Row, given_splits, quotas, split_rows, spread
from freqdiff.errors import InputError


def splits(dataset):
    return dataset.train, dataset.validation, dataset.test


def are_disjoint(sets):
    return all(a.isdisjoint(b) for a, b in combinations(sets, 2))


def test_a_small_set_is_split_and_told_what_it_can_show(tmp_path, make, prepared):
    images = make.images(300)
    dataset = prepared(make.folder(tmp_path, images))
    assert [len(split) for split in splits(dataset)] == [180, 60, 60]
    assert make.pixels(*splits(dataset)) == make.pixels(images)
    assert "only large differences" in dataset.notes[-1]


def test_carved_splits_stop_at_ten_thousand():
    members = split_rows([Row(number.to_bytes(4), "train", number) for number in range(52_000)])
    assert [len(numbers) for numbers in members.values()] == [32_000, 10_000, 10_000]


def test_a_prefix_and_a_limit_are_fair_samples_of_sorted_data(tmp_path, make, prepared):
    images = make.images(2000)
    images[:, 0, 0, 0] = np.arange(2000) // 200  # classes in blocks
    images[:, 0, 0, 1] = np.arange(2000) % 10  # and in step with a stride of ten
    np.save(tmp_path / "a.npy", images)
    limited = np.concatenate(splits(prepared(tmp_path, limit=200)))
    for sample in (limited, *(split[:200] for split in splits(prepared(tmp_path)))):
        assert len(sample) == 200
        assert all(np.bincount(labels, minlength=10).min() >= 8 for labels in sample[:, 0, 0, :2].T)


def test_duplicates_stay_on_one_side(tmp_path, make, prepared):
    images = make.images(100)
    make.folder(tmp_path / "a", images)
    make.folder(tmp_path / "b", images[:50])
    dataset = prepared(tmp_path)
    assert sum(map(len, splits(dataset))) == 150
    assert are_disjoint(map(make.pixels, splits(dataset)))
    assert "Found 50 exact duplicates; none is on both sides of a split." in dataset.notes


def test_given_splits_are_kept_and_their_leaks_dropped_from_training(tmp_path, make, prepared):
    images = make.images(70)
    for name, part in {"train/cat": images[:45], "val": images[40:55], "Test/cat": images[55:]}.items():
        make.folder(tmp_path / name, part)
    dataset = prepared(tmp_path)
    assert list(map(make.pixels, splits(dataset))) == list(map(make.pixels, np.split(images, [40, 55])))
    assert any("dropped 5" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train2017/a val2017/b extra/c", "train validation train"),
        ("my_test.zip/train/a my_test.zip/test/train/b", "train test"),
        ("cat/train/a cat/test/b", "train test"),
        ("train_a.png test_b.png", "train train"),
        ("test/a valley/b", "train train"),
        ("train/a test_tube/b cat/c dog/d owl/e", "train train train train train"),
    ],
)
def test_which_names_are_splits(names, expected):
    assert given_splits(names.split()) == expected.split()


def test_a_folders_near_duplicates_stay_together(tmp_path, make, prepared):
    for patient in range(10):
        images = make.images(8, seed=patient)
        images[:, 0, 0, 0] = patient
        make.folder(tmp_path / str(patient), images)

    def patients(**settings):
        return [set(split[:, 0, 0, 0]) for split in splits(prepared(tmp_path, **settings))]

    assert not are_disjoint(patients())
    assert are_disjoint(patients(group_by="folder"))
    assert list(map(len, patients(group_by="folder"))) == [6, 2, 2]


def test_patches_are_native_pixels_and_follow_their_image(tmp_path, make, prepared):
    images = make.images(10, (40, 72))
    images[:, 0] = np.arange(10)[:, None, None]
    dataset = prepared(make.folder(tmp_path, images), size="8x12", crop=True)
    assert dataset.train.shape == (6 * 16, 3, 8, 12)
    assert are_disjoint(set(split[:, 0, 0, 0]) for split in splits(dataset))
    tiles = images.reshape(10, 3, 5, 8, 6, 12).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 3, 8, 12)
    assert make.pixels(*splits(dataset)) < make.pixels(tiles)
    assert sum(map(len, splits(prepared(tmp_path, size=8, crop=True, limit=100)))) == 100
    with pytest.raises(InputError, match="smaller than a patch of 48x48"):
        prepared(tmp_path, size=48, crop=True)


@pytest.mark.parametrize(
    ("count", "copies", "settings", "cause"),
    [
        (49, 1, {}, "49 distinct images.*at least 50"),
        (5, 20, {}, "5 distinct images"),
        (60, 1, {"limit": 20}, r"raise data\.limit"),
        (60, 1, {"group_by": "folder"}, "in 1 folder.*group_by"),
    ],
)
def test_too_few_images_names_the_cause(tmp_path, make, prepared, count, copies, settings, cause):
    with pytest.raises(InputError, match=f"too few images.*{cause}"):
        prepared(make.folder(tmp_path, make.images(count).repeat(copies, axis=0)), **settings)


@pytest.mark.parametrize(
    ("sizes", "limit", "expected"),
    [
        ({"train": 60_000, "test": 10_000}, 6000, {"train": 4800, "test": 1200}),
        ({"train": 100, "test": 1000}, 600, {"train": 100, "test": 500}),
        ({"train": 100}, 600, {"train": 100}),
    ],
)
def test_a_limit_is_shared_among_given_splits(sizes, limit, expected):
    assert quotas(sizes, limit) == expected


def test_spread_takes_one_from_each_stretch():
    assert np.array_equal(spread(1000, 10) // 100, np.arange(10))
