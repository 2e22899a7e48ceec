"""Which axes are images and which are channels, in TIFF files and arrays."""

import shutil

import numpy as np
import pytest
import tifffile

from freqdiff.data.dataset import load_images
from freqdiff.errors import InputError

CELLS = np.random.default_rng(0).integers(0, 60_000, (20, 5, 6, 8), np.uint16)
GREY = {"photometric": "minisblack"}


def write_one_by_one(path, planes):
    with tifffile.TiffWriter(path) as tiff:
        for plane in planes:
            tiff.write(plane)


@pytest.mark.parametrize(
    "write",
    [
        tifffile.imwrite,
        write_one_by_one,
        lambda path, image: tifffile.imwrite(path, image, metadata=None, compression="zlib", byteorder=">"),
        lambda path, image: tifffile.imwrite(path, image, imagej=True),
        lambda path, image: tifffile.imwrite(path, image, ome=True),
        lambda path, image: tifffile.imwrite(path, image, planarconfig="separate", **GREY),
        lambda path, image: tifffile.imwrite(path, image.transpose(1, 2, 0), planarconfig="contig"),
        lambda path, image: tifffile.imwrite(path, image.transpose(1, 2, 0)),
        lambda path, image: np.save(path.with_suffix(".npy"), image),
        lambda path, image: np.save(path.with_suffix(".npy"), np.asfortranarray(image.transpose(1, 2, 0))),
    ],
)
def test_a_file_for_each_image(tmp_path, write):
    for number, image in enumerate(CELLS[:4]):
        write(tmp_path / f"{number}.tif", image)
    assert np.array_equal(load_images(tmp_path), CELLS[:4])


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (CELLS, {}),
        (CELLS, {"truncate": True}),
        (CELLS, {"compression": "zlib"}),
        (CELLS, {"planarconfig": "separate", "metadata": None, **GREY}),
        (CELLS.transpose(0, 2, 3, 1), {"compression": "zlib"}),
        (CELLS.reshape(4, 5, 5, 6, 8), {"imagej": True, "truncate": True, "byteorder": ">"}),
        (CELLS.swapaxes(0, 1), {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_one_big_stack(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(load_images(tmp_path), CELLS)


def test_a_stack_beside_its_preview_in_a_zip(tmp_path, make):
    folder = make.folder(tmp_path / "set", make.images(1))
    tifffile.imwrite(folder / "a.tif", CELLS)
    assert np.array_equal(load_images(shutil.make_archive(tmp_path / "a", "zip", folder)), CELLS)


def test_a_grey_stack_is_pictures_only_at_eight_bits(tmp_path):
    for planes, dtype in ((CELLS[:, :1], np.float32), (CELLS[:, :1].astype(np.uint8), np.uint8)):
        tifffile.imwrite(tmp_path / "a.tif", planes[:, 0])
        loaded = load_images(tmp_path)
        assert loaded.dtype == dtype and np.array_equal(loaded, planes)


def test_a_fourth_channel_is_alpha_only_if_it_looks_so(tmp_path):
    image = CELLS[0, :4].transpose(1, 2, 0).copy()
    tifffile.imwrite(tmp_path / "a.tif", image)  # as RGBA, unasked
    assert np.array_equal(load_images(tmp_path), CELLS[:1, :4])
    image[:4, :, 3] = 65535
    tifffile.imwrite(tmp_path / "a.tif", image)
    assert load_images(tmp_path).shape == (1, 3, 6, 8)


@pytest.mark.parametrize(
    ("shape", "files", "axes", "expected"),
    [
        ((2, 8, 8, 8), 1, "NHWC", (2, 8, 8, 8)),
        ((2, 20, 6, 6), 1, "NCHW", (2, 20, 6, 6)),
        ((5, 6, 8), 1, "chw", (1, 5, 6, 8)),
        ((20, 6, 8), 4, "NHW", (80, 1, 6, 8)),
        ((2, 3, 6, 8, 5), 1, "NNHWC", (6, 5, 6, 8)),
    ],
)
@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_an_ambiguous_shape_needs_the_axes(tmp_path, shape, files, axes, expected, suffix):
    write = np.save if suffix == "npy" else tifffile.imwrite
    for number in range(files):
        write(tmp_path / f"{number}.{suffix}", np.random.default_rng(number).normal(size=shape))
    with pytest.raises(InputError, match=rf"0\.{suffix} is ambiguous.*data\.axes"):
        load_images(tmp_path)
    assert load_images(tmp_path, axes=axes).shape == expected
    with pytest.raises(InputError, match="one letter for each axis"):
        load_images(tmp_path, axes=f"N{axes}")


def test_the_axes_overrule_a_files_own(tmp_path, prepared):
    planes = CELLS.reshape(-1, 6, 8)
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True)  # as 100 channels
    with pytest.raises(InputError, match=r"data\.axes=NHW if its 100 channels are images"):
        prepared(tmp_path)
    dataset = prepared(tmp_path, axes="NHW")
    assert np.array_equal(load_images(tmp_path, like=dataset), dataset.units.normalise(planes[:, None]))


def test_an_array_of_two_axes_is_an_image_only_on_request(tmp_path):
    np.save(tmp_path / "a.npy", CELLS[0, 0] - 0.5)
    with pytest.raises(InputError, match=r"data\.axes=HW"):
        load_images(tmp_path)
    assert np.array_equal(load_images(tmp_path, axes="HW"), CELLS[:1, :1] - 0.5)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (CELLS[0, :2], r"b\.tif has 2 channels, but a\.tif has 5"),
        (CELLS[0] / 7, r"b\.tif holds float64 and a\.tif holds uint16"),
        (CELLS, r"b\.tif holds 20 images"),
        (CELLS[0] * 1j, r"b\.tif holds values of type complex"),
    ],
)
def test_a_file_unlike_the_rest_is_named(tmp_path, odd, cause):
    tifffile.imwrite(tmp_path / "a.tif", CELLS[0])
    tifffile.imwrite(tmp_path / "b.tif", odd)
    with pytest.raises(InputError, match=cause):
        load_images(tmp_path)


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"metadata": None}])
def test_a_stack_that_ends_early_is_never_read_in_part(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", CELLS, **options)
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-1000])
    with pytest.raises(InputError, match=r"a\.tif \(truncated"):
        load_images(tmp_path)
