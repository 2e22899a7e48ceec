"""Ordinary files give the right pixels."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from freqdiff.data.dataset import load_images
from freqdiff.errors import InputError


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))


def channels_first(image):
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def test_every_png_kind_matches_libpng_laid_over_white(shared):
    paths = sorted((shared / "formats/pngsuite").glob("*.png"))
    for path, image in zip(paths, load_images(shared / "formats/pngsuite"), strict=True):
        samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        share = samples / np.iinfo(samples.dtype).max
        if share.shape[2] in (2, 4):
            share = share[..., :-1] * share[..., -1:] + 1 - share[..., -1:]
        assert np.abs(image - 255 * share.transpose(2, 0, 1)).max() <= 1, path.name


def test_real_photographs_come_out_upright(shared):
    upright, *others = load_images(shared / "formats/exif", size=(32, 48))
    assert all(psnr(upright, other) > 30 for other in others)
    assert psnr(upright, upright[:, ::-1, ::-1]) < 15


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(tmp_path, make, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(make.images(1, (16, 24))[0].transpose(1, 2, 0)).save(path, exif=exif)
    with path.open("rb") as file:
        assert np.array_equal(load_images(path)[0], channels_first(ImageOps.exif_transpose(Image.open(file))))


@pytest.mark.parametrize(
    ("name", "twin", "decibels"),
    [
        ("flower.webp", "flower.jpg", 35),
        ("tiff_16bit_RGB.tiff", "tiff_16bit_RGB_target.png", 48),
        ("tiff_strip_cmyk_jpeg.tif", "pil_sample_cmyk.jpg", 35),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg", 15),  # the twin was converted through a colour profile
        ("16bit.MM.cropped.tif", "16bit.cropped.tif", 99),
        ("16bit.deflate.tif", "16bit.cropped.tif", 99),
    ],
)
def test_a_file_matches_its_twin(shared, name, twin, decibels):
    folder = shared / "formats/pillow"
    assert psnr(load_images(folder / name, 32), load_images(folder / twin, 32)) > decibels


def test_transparency_is_white(shared):
    assert load_images(shared / "formats/pillow/transparent.webp", (30, 40))[0, :, 0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("size", [(64, 64), (24, 40)])
def test_fast_jpeg_decoding_matches_a_full_decode(shared, size):
    path = shared / "formats/exif/Landscape_6.jpg"
    full = ImageOps.exif_transpose(Image.open(path))
    scaled = full.resize((96, 64) if size == (64, 64) else (40, 26), Image.Resampling.BILINEAR)
    left, top = (scaled.width - size[1]) // 2, (scaled.height - size[0]) // 2
    expected = channels_first(scaled)[:, top : top + size[0], left : left + size[1]]
    assert psnr(load_images(path, size)[0], expected) > 38


@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_shrinking_is_antialiased(tmp_path, suffix):
    board = (np.indices((255, 255)).sum(axis=0) % 2 * 255).astype(np.uint8)
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(board).save(path) if suffix == "png" else np.save(path, board[None])
    assert np.abs(load_images(path, 17) - 127.5).max() < 3


@pytest.mark.parametrize(
    ("suffix", "channels", "write"),
    [
        ("png", 1, imagecodecs.imwrite),
        ("png", 3, imagecodecs.imwrite),
        ("tif", 1, tifffile.imwrite),
        ("tif", 3, lambda path, pixels: tifffile.imwrite(path, pixels, compression="lzw")),
        ("tif", 3, lambda path, pixels: tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric="rgb")),
    ],
)
def test_twelve_bits_are_scaled_once_for_the_set(tmp_path, capsys, suffix, channels, write):
    bright = np.random.default_rng(0).integers(0, 4096, (8, 8, channels), np.uint16)
    for name, pixels in {"bright": bright, "dim": bright // 8}.items():
        write(tmp_path / f"{name}.{suffix}", pixels.squeeze())
    expected = np.stack([bright, bright // 8]).transpose(0, 3, 1, 2) * (255 / 4095)
    assert np.abs(load_images(tmp_path) - expected).max() <= 0.501
    assert "4095 is white" in capsys.readouterr().err


def test_a_hot_pixel_does_not_blacken_the_set(tmp_path):
    pixels = np.full((512, 512), 3000, np.uint16)
    pixels[100, 100] = 65535
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert np.median(load_images(tmp_path, 32)) == round(255 * 3000 / 4095)


def test_eight_bit_files_keep_their_values_beside_deeper_ones(tmp_path):
    Image.new("L", (8, 8), 100).save(tmp_path / "a.png")
    Image.new("I;16", (8, 8), 65535).save(tmp_path / "b.png")
    assert load_images(tmp_path)[:, 0, 0, 0].tolist() == [100, 255]


def test_a_grey_set_has_one_channel_until_an_image_has_colour(tmp_path, make):
    grey = make.images(4, channels=1)
    make.folder(tmp_path, grey.repeat(3, axis=1))
    assert np.array_equal(load_images(tmp_path), grey)
    assert load_images(tmp_path, channels=3).shape == (4, 3, 8, 8)
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    assert np.array_equal(load_images(tmp_path)[:4], grey.repeat(3, axis=1))
    assert load_images(tmp_path, channels=1)[4, 0, 0, 0] == 76


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([(20, 30)] * 2, (20, 30)), ([(20, 30), (30, 20)], (64, 64)), ([(65, 40)] * 2, (64, 64))],
)
def test_the_size_is_kept_only_if_small_and_shared(tmp_path, make, sizes, expected):
    for number, size in enumerate(sizes):
        (tmp_path / f"{number}.png").write_bytes(make.encoded(make.images(1, size)[0]))
    assert load_images(tmp_path).shape == (2, 3, *expected)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((5, 8, 8), {"metadata": {"axes": "ZYX"}}, "holds 5 images"),
        ((5, 8, 8), {"imagej": True, "truncate": True}, "has 5 channels"),
        ((8, 8, 5), {"planarconfig": "contig"}, "has 5 channels"),
        ((8, 8, 2), {"planarconfig": "contig"}, "has 2 channels"),
        ((8, 8, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}, "has 4 channels"),
    ],
)
def test_a_tiff_is_never_cut_down(tmp_path, make, shape, options, cause):
    make.folder(tmp_path, make.images(50))
    tifffile.imwrite(tmp_path / "stack.tif", np.ones(shape, np.uint8), **options)
    with pytest.raises(InputError, match=f"stack.tif {cause}"):
        load_images(tmp_path)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_refused(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="has 2 frames"):
        load_images(tmp_path)


def test_previews_inside_a_file_are_not_planes(tmp_path):
    red, preview = Image.new("RGB", (16, 16), "red"), Image.new("RGB", (8, 8), "blue")
    red.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    with tifffile.TiffWriter(tmp_path / "b.tif") as tiff:
        tiff.write(np.asarray(red))
        tiff.write(np.asarray(preview), subfiletype=1)
    assert (load_images(tmp_path)[:, 0] > 250).all()


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, make, side):
    png = make.encoded(make.images(1)[0])
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match=r"huge\.png has more than 250,000,000 pixels"):
        load_images(tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_scan_past_pillows_limit_is_read(tmp_path, monkeypatch):
    Image.new("L", (200, 200), 77).save(tmp_path / "scan.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert (load_images(tmp_path) == 77).all()
    assert Image.MAX_IMAGE_PIXELS == 100
