"""Valid files give their pixels, and damaged ones are named."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from freqdiff.data.dataset import load_images
from freqdiff.data.readers.png import decode_together
from freqdiff.errors import InputError

PIXELS = np.random.default_rng(0).integers(40, 216, (24, 32, 3), np.uint8)
GREY = PIXELS[..., 0]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D65 = [0.3127, 0.329, 1]
REC_2020 = imagecodecs.cms_profile(
    "rgb", whitepoint=D65, primaries=[0.708, 0.292, 1, 0.17, 0.797, 1, 0.131, 0.046, 1], gamma=2.2
)
SRGB_TO_REC_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])


def encoded(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def loaded(folder, content=None, name="a.png", **settings):
    """The one image in a folder, as (H, W, C) or (H, W)."""
    if content:
        (folder / name).write_bytes(content)
    return load_images(folder, **settings)[0].transpose(1, 2, 0).squeeze().astype(int)


def linear(pixels):
    return ((pixels / 255 + 0.055) / 1.055) ** 2.4


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF", "JPEG", "alpha", "16 bits"])
def test_a_wide_gamut_is_converted_to_srgb(tmp_path, form):
    wide = (linear(PIXELS) @ SRGB_TO_REC_2020.T) ** (1 / 2.2)
    stored = np.rint(255 * wide).astype(np.uint8)
    if form == "16 bits":
        tifffile.imwrite(tmp_path / "a.tif", np.rint(65535 * wide).astype(np.uint16), iccprofile=REC_2020)
    elif form == "alpha":
        Image.fromarray(stored).convert("RGBA").save(tmp_path / "a.png", icc_profile=REC_2020)
    else:
        options = {"WEBP": {"lossless": True}, "JPEG": {"quality": 100, "subsampling": 0}}.get(form, {})
        (tmp_path / "a.png").write_bytes(encoded(stored, form, icc_profile=REC_2020, **options))
    assert np.abs(stored - PIXELS.astype(int)).mean() > 10
    assert np.abs(loaded(tmp_path) - PIXELS).mean() < 1.5


def test_a_linear_grey_profile_is_applied(tmp_path):
    profile = imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.0)
    tifffile.imwrite(tmp_path / "a.tif", np.rint(65535 * linear(GREY)).astype(np.uint16), iccprofile=profile)
    assert np.abs(loaded(tmp_path) - GREY).max() <= 1
    eight_bits = np.rint(255 * linear(GREY)).astype(np.uint8)
    assert (
        np.abs(loaded(tmp_path, encoded(eight_bits, "TIFF", icc_profile=profile), "a.tif") - GREY).max() <= 3
    )


@pytest.mark.parametrize(
    "profile", [SRGB, SRGB + bytes(3 * 2**20), b"damaged"], ids=["srgb", "large", "damaged"]
)
def test_a_profile_that_says_nothing_changes_nothing(tmp_path, profile):
    assert np.array_equal(loaded(tmp_path, encoded(PIXELS, "PNG", icc_profile=profile)), PIXELS)


def test_values_ignore_profiles(tmp_path):
    assert np.array_equal(
        loaded(tmp_path, encoded(PIXELS, "PNG", icc_profile=REC_2020), kind="values"), PIXELS
    )


@pytest.mark.parametrize("add", ["add_text", "add_itxt"])
def test_long_text_is_no_obstacle(tmp_path, add):
    limit, text = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.PngInfo()
    getattr(text, add)("workflow", "x" * 3 * 2**20, zip=True)
    assert np.array_equal(loaded(tmp_path, encoded(PIXELS, "PNG", pnginfo=text)), PIXELS)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0", b"Exif\0\0II*\0\xff\xff\xff\x7f"]
)
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_unreadable_exif_is_no_obstacle(tmp_path, kind, exif):
    assert np.array_equal(loaded(tmp_path, encoded(PIXELS, kind, exif=exif, lossless=True)), PIXELS)


@pytest.mark.parametrize("compression", ["webp", "png", "zstd", "lzma", "jpeg2000", "lerc", "packbits"])
def test_every_lossless_tiff_compression(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression=compression)
    assert np.array_equal(loaded(tmp_path), PIXELS)


@pytest.mark.parametrize("stored", [255 - GREY, (255 - GREY) * np.uint16(257), np.float32(1 - GREY / 255)])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "byteorder": ">"}])
def test_white_is_zero(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", **options)
    assert np.array_equal(loaded(tmp_path), GREY)


def test_white_is_zero_in_a_stack(tmp_path):
    stack = np.stack([255 - GREY] * 5)
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="miniswhite", metadata={"axes": "ZYX"})
    assert np.array_equal(loaded(tmp_path), GREY)


@pytest.mark.parametrize("pages", [1, 2, 120])
def test_pages_that_loop_are_named(tmp_path, pages):
    file = io.BytesIO()
    tifffile.imwrite(
        file, np.ones((pages, 8, 8), np.uint8), photometric="minisblack", byteorder="<", metadata=None
    )
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        link, start = tiff.pages.next_page_offset, tiff.pages.first.offset
    struct.pack_into("<I", content := bytearray(file.getvalue()), link, start)
    with pytest.raises(InputError, match=r"a\.tif \(its pages form a loop\)"):
        loaded(tmp_path, content, "a.tif")


@pytest.mark.parametrize("tag", ["TileWidth", "TileByteCounts"])
def test_an_absurd_tile_is_not_allocated(tmp_path, tag):
    tifffile.imwrite(tmp_path / "a.tif", GREY, tile=(32, 32), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages.first.tags[tag].overwrite(2**31, dtype="I")
    with pytest.raises(InputError, match=r"a\.tif \(damaged\)"):
        loaded(tmp_path)


PHOTO = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
DAMAGES = {
    "zeroed tail": lambda file, half: file[:half].ljust(len(file), b"\0"),
    "long zeroed tail": lambda file, half: file[:half].ljust(9 * len(file), b"\0"),
    "cut and closed": lambda file, half: file[:half] + b"\xff\xd9",
    "hole": lambda file, half: file[:half] + bytes(1500) + file[half + 1500 :],
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"exif": b"Exif\0\0\xff\xd8\xff\xd9"}])
def test_a_partly_downloaded_jpeg_is_named(tmp_path, damage, options):
    file = encoded(PHOTO, "JPEG", quality=95, **options)
    with pytest.raises(InputError, match=r"a\.jpg \((truncated|a part of it is zeroed)\)"):
        loaded(tmp_path, DAMAGES[damage](file, len(file) // 2), "a.jpg")


@pytest.mark.parametrize(("kind", "options"), [("JPEG", {"progressive": True}), ("PNG", {})])
def test_other_files_with_a_zeroed_tail_are_named(tmp_path, kind, options):
    file = encoded(PHOTO // 64, kind, **options)
    with pytest.raises(InputError, match=r"a\.png \(truncated\)"):
        loaded(tmp_path, DAMAGES["zeroed tail"](file, 9 * len(file) // 10))


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file,
        lambda file: file + bytes(4000),
        lambda file: file + b"a film" + bytes(4000) + b"\xff\xd9",
        lambda file: file[:-2] + bytes(4000) + file[-2:],
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_a_whole_jpeg_is_read_whatever_zeros_it_holds(tmp_path, change, options):
    mostly_flat = np.pad(PHOTO, ((0, 448), (0, 448), (0, 0)), constant_values=128)
    file = encoded(mostly_flat, "JPEG", **options)
    assert np.array_equal(loaded(tmp_path, change(file), "a.jpg", size=512), Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("row_filter", ["NONE", "SUB", "UP", "AVG", "PAETH"])
def test_pngs_decoded_together_are_as_each_alone(channels, row_filter):
    images = np.random.default_rng(0).integers(0, 256, (4, 70, 50, channels), np.uint8)
    chosen = imagecodecs.PNG.FILTER[row_filter]
    files = [bytes(imagecodecs.png_encode(image.squeeze(), filter=chosen)) for image in images]
    assert np.array_equal(decode_together(files), images)


def test_a_damaged_png_among_whole_ones_is_named(tmp_path, make, capsys):
    images = make.images(5)
    path = make.folder(tmp_path, images) / "0002.png"
    path.write_bytes((content := path.read_bytes())[:100] + b"damage" + content[106:])
    assert np.array_equal(load_images(tmp_path), images[[0, 1, 3, 4]])
    assert "0002.png (damaged)" in capsys.readouterr().err
