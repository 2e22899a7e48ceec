"""No default flattens, hides or distorts what a set shows."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from freqdiff.data.dataset import load_images
from freqdiff.data.preprocess.contrast import PixelSample
from freqdiff.errors import InputError

GDAL_NODATA = 42113


def levels(count=50, side=12, channels=1, seed=0):
    """(N, H, W, C) noise from 0 to 255."""
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, channels), np.uint8)


def saved(folder, images, suffix="png", prefix="", **options):
    folder.mkdir(exist_ok=True)
    write = {"png": imagecodecs.imwrite, "tif": tifffile.imwrite, "npy": np.save}[suffix]
    for number, image in enumerate(images):
        write(folder / f"{prefix}{number:03}.{suffix}", image.squeeze(), **options)
    return folder


def first(images):
    return np.moveaxis(images, -1, 1)


def every_image(dataset):
    return np.concatenate([dataset.train, dataset.validation, dataset.test])


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("offset", "step", "padding"), [(32768, 5, None), (32768, 5, 0), (3000, 1, None), (0, 4, 65535)]
)
def test_integers_that_eight_bits_would_flatten_stay_exact(tmp_path, suffix, offset, step, padding):
    counts = offset + levels(6) * np.uint16(step)
    if padding is not None:
        counts[:, :2] = padding
    assert np.array_equal(load_images(saved(tmp_path, counts, suffix)), first(counts))


def test_sixteen_bits_that_round_well_stay_pictures(tmp_path):
    dim = 200 + levels(6) // 16
    assert np.array_equal(load_images(saved(tmp_path, dim * np.uint16(257))), first(dim))
    sparse = 100 + levels(6, 64).astype(np.uint16) // 32
    sparse[:, 5, :8] = np.arange(8)[:, None] * 500 + 400
    assert load_images(saved(tmp_path, sparse)).dtype == np.uint8


@pytest.mark.parametrize(
    ("dtype", "fill"), [("f4", "-9999"), ("f4", "-3.4028234663852886e+38"), ("i2", "-32768"), ("u2", "0")]
)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_declared_no_data_value_is_an_error_only_where_it_occurs(tmp_path, dtype, fill, stacked):
    heights = (levels(5)[..., 0].astype(dtype) * 9 + 1).astype(dtype)

    def load(**settings):
        options = {"extratags": [(GDAL_NODATA, "s", 0, fill, True)]}
        options |= {"metadata": {"axes": "ZYX"}} if stacked else {}
        return load_images(saved(tmp_path, [heights] if stacked else heights, "tif", **options), **settings)

    assert np.array_equal(load(kind="values")[:, 0], heights)
    heights[3, 0, 0] = float(fill)
    for kind in ("auto", "values"):
        with pytest.raises(InputError, match=r"00[03]\.tif holds its declared no-data value"):
            load(kind=kind)


@pytest.mark.parametrize(
    ("dtype", "fill", "side", "size"),
    [
        ("f4", -9999, 12, 2),
        ("f4", 9.97e36, 12, 1),
        ("i2", -32768, 12, 2),
        ("u2", 65535, 12, 2),
        ("f4", -9999, 96, 20),
    ],
)
def test_an_undeclared_fill_value_is_named(tmp_path, prepared, dtype, fill, side, size):
    heights = (levels(side=side, channels=3) * 1.37).astype(dtype)
    heights[17, :size, :size, 1] = fill
    np.save(tmp_path / "a.npy", heights)
    with pytest.raises(InputError, match=r"a\.npy/17 holds .*no data.*data\.kind=values"):
        prepared(tmp_path)
    assert prepared(tmp_path, kind="values").units


def test_heavy_tails_padding_and_masks_are_not_fill_values(tmp_path, prepared):
    random = np.random.default_rng(0)
    values = np.stack(
        [
            random.lognormal(sigma=3, size=(50, 12, 12)),
            np.where(random.random((50, 12, 12)) < 0.2, -3024, random.uniform(-1024, 2000, (50, 12, 12))),
            random.choice([0, 1, 2, 255], (50, 12, 12)),
        ],
        axis=1,
    )
    np.save(tmp_path / "a.npy", values)
    assert len(prepared(tmp_path).units.mean) == 3


def test_the_pixel_sample_is_bounded_and_covers_the_whole_set():
    sample = PixelSample()
    for number in range(1000):
        sample.add(np.full((4096, 1), number, np.uint16))
    assert sample.channels().size <= 2**20
    assert np.array_equal(np.unique(sample.channels()), np.arange(0, 1000, 4))


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("options", [{}, {"metadata": None, "compression": "lzw"}, {"compression": "zstd"}])
@pytest.mark.parametrize("saturated", [np.s_[0, :3], np.s_[::3, :]], ids=["a few pixels", "a third"])
def test_a_band_marked_as_alpha_is_kept_even_if_it_saturates(tmp_path, colours, options, saturated):
    bands = levels(5, channels=colours + 1)
    bands[:, *saturated, -1] = 255
    photometric = "rgb" if colours == 3 else "minisblack"
    saved(tmp_path, bands, "tif", photometric=photometric, extrasamples=["unassalpha"], **options)
    assert np.array_equal(load_images(tmp_path), first(bands))


def test_a_png_whose_alpha_may_be_a_band_needs_a_choice(tmp_path):
    bands = levels(5, channels=4).clip(20, 200)
    with pytest.raises(InputError, match=r"transparency or a band.*kind=pictures.*kind=values"):
        load_images(saved(tmp_path, bands))
    assert np.array_equal(load_images(tmp_path, kind="values"), first(bands))
    assert load_images(tmp_path, kind="pictures").shape[1] == 3


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_one_translucent_image_leaves_a_set_pictures(tmp_path, suffix):
    images = levels(5, channels=4).clip(20, 200)
    images[1:, ..., 3] = 255
    assert np.array_equal(load_images(saved(tmp_path, images, suffix))[1:], first(images)[1:, :3])


def icons(shades, channels=4):
    """Random shapes, each of one shade, which only their alpha channel shows."""
    images = np.empty((len(shades), 12, 12, channels), np.uint8)
    images[..., :-1] = np.reshape(shades, (-1, 1, 1, 1))
    images[..., -1:] = (levels(len(shades)) > 160) * 255
    return images


@pytest.mark.parametrize(
    ("shades", "background"), [([0], 255), ([255], 0), ([250, 90], 0), ([0, 0, 255], 128)]
)
@pytest.mark.parametrize(
    ("suffix", "channels", "scale"), [("png", 4, 1), ("png", 2, 1), ("png", 4, 257), ("tif", 4, 1)]
)
def test_the_background_shows_every_shape(tmp_path, shades, background, suffix, channels, scale):
    images = icons(2 * shades, channels)
    stored = images if scale == 1 else images * np.uint16(scale)
    expected = first(np.where(images[..., -1:], images[..., :1], background))
    assert np.array_equal(load_images(saved(tmp_path, stored, suffix)), expected)


def test_more_images_get_the_background_of_their_data_set(tmp_path, prepared):
    images = icons([0, 255] * 25)
    dataset = prepared(saved(tmp_path / "set", images))
    assert "laid over grey" in dataset.notes[0]
    assert set(np.unique(load_images(saved(tmp_path / "more", images[:1]), like=dataset))) == {0, 128}


def test_shapes_that_no_background_shows_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"transparency.*white hides 000\.png.*data\.kind=values"):
        load_images(saved(tmp_path, icons([255, 0, 128])))


@pytest.mark.parametrize("odd_side", [7, 13, 200])
def test_a_few_odd_sizes_do_not_change_the_sets(tmp_path, capsys, odd_side):
    images = levels(20)
    saved(saved(tmp_path, images, prefix="b"), np.full((1, odd_side, odd_side), 9, np.uint8), prefix="a")
    loaded = load_images(tmp_path)
    assert (loaded[0] == 9).all() and np.array_equal(loaded[1:], first(images))
    assert "Resized 1 image to the 12x12 of the rest: a000.png." in capsys.readouterr().err


def test_a_set_of_many_sizes_is_read_as_at_the_default_size(tmp_path, prepared):
    for side in (9, 12, 70):
        saved(tmp_path, levels(100, side), prefix=f"{side}-")
    assert prepared(tmp_path).fingerprint == prepared(tmp_path, size=64).fingerprint


@pytest.mark.parametrize(("one", "other"), [((16, 16), (12, 20)), ((64, 64), (48, 80))])
def test_values_of_two_sizes_are_refused(tmp_path, one, other):
    saved(tmp_path, [np.random.default_rng(0).normal(size=(4, *size)) for size in (one, other)], "npy")
    with pytest.raises(InputError, match="000.npy is {}x{} but 001.npy is {}x{}".format(*one, *other)):
        load_images(tmp_path, axes="CHW")
    assert load_images(tmp_path, 8, axes="CHW").shape == (2, 4, 8, 8)


def test_narrow_values_are_cropped_and_not_enlarged(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 1, 16, 100))
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(load_images(tmp_path), values[..., 18:82])


@pytest.mark.parametrize("copies", [20, 33, 500])
def test_one_picture_repeated_does_not_crowd_out_the_rest(tmp_path, make, prepared, copies):
    for shade in range(4):  # The picture's hash decides which split it would fill.
        images = np.concatenate([levels(60), np.full((copies, 12, 12, 1), 255 - shade, np.uint8)])
        np.save(tmp_path / "a.npy", images)
        dataset = prepared(tmp_path)
        distinct = [len(make.pixels(split)) for split in (dataset.train, dataset.validation, dataset.test)]
        assert sum(distinct) == 61 and min(distinct) >= 10
        assert make.pixels(every_image(dataset)) == make.pixels(images)


def test_a_white_palette_icon_keeps_its_shape(tmp_path):
    icon = Image.fromarray((levels(1)[0, ..., 0] > 128).astype(np.uint8)).convert("P")
    icon.putpalette([255] * 6)
    icon.save(tmp_path / "a.png", transparency=0)
    assert np.array_equal(load_images(tmp_path)[0, 0], np.asarray(icon) * 255)
