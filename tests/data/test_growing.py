import numpy as np


def test_adding_images_leaves_the_others_in_their_splits(make, prepared, tmp_path):
    images = make.images(1005)
    np.save(tmp_path / "before.npy", images[:1000])
    np.save(tmp_path / "after.npy", images)
    before, after = prepared(tmp_path / "before.npy"), prepared(tmp_path / "after.npy")
    assert len(make.pixels(after.test) & make.pixels(before.validation, before.train)) <= 1
