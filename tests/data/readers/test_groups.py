"""Not everything in a folder is a sample: masks, caches, previews, and the patterns that choose."""

import io
import re
import shlex
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import tifffile
import torch

import freqdiff
from freqdiff.data.readers.patterns import matches
from freqdiff.errors import InputError
from freqdiff.settings.presets import parse_assignments
from tests.data.conftest import Make

IMAGES, OTHERS = Make.images(60), Make.images(60, seed=1)
MASKS = OTHERS[:, :1] // 64
WORDS = [first + second + "o" for first in "bcdfgh" for second in "aeioulrnmw"]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def named(name, images):
    """Files called by `name`, which may use each image's number `n` or a `word` of its own."""
    encode = npy if name.endswith(".npy") else Make.encoded
    return {name.format(n=n, word=WORDS[n % 60]): encode(image) for n, image in enumerate(images)}


def packed(files, kind="zip"):
    with (zipfile.ZipFile if kind == "zip" else tarfile.TarFile)(
        **{"file" if kind == "zip" else "fileobj": (file := io.BytesIO())}, mode="w"
    ) as archive:
        for name, content in files.items():
            if kind == "zip":
                archive.writestr(name, content)
            else:
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture
def read(tmp_path, prepared):
    """Write some files, and return the distinct images that are read from their folder."""

    def read(files, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        dataset = prepared(tmp_path, **settings)
        return Make.pixels(dataset.train, dataset.validation, dataset.test)

    return read


def offered(refusal):
    """The settings that a refusal offers, as a shell and `--set` would pass them on."""
    texts = re.findall(r"data\.((?:in|ex)clude=(?:'[^']*'|[^ )]+))", str(refusal.value))
    return [parse_assignments(shlex.split(text)) for text in texts]


@pytest.mark.parametrize(
    ("images", "masks", "content"),
    [
        ("images/{n}.png", "masks/{n}.png", MASKS),
        ("{n}.bmp", "{n}_mask.png", MASKS),
        ("img_{n}.png", "seg_{n}.png", OTHERS),
        ("{word}.png", "{word}-label.png", OTHERS),
        ("case{n}/image.png", "case{n}/gt.png", OTHERS),
        ("JPEGImages/2007_{n:06}.png", "SegmentationClass/2007_{n:06}.png", MASKS[:4]),
        ("rgb/{n}.png", "depth/{n}.png", OTHERS),
        ("a/{n}.png", "b/{n}.png", MASKS),
        ("{n}_training.png", "{n}_manual.png", MASKS),
        ("{word}.bmp", "{word}.png", MASKS),
        ("photos/{word}.png", "annotations/{n}.png", MASKS),
        ("images/{n}.npy", "labels/{n}.npy", MASKS),
        ("image_2/{n}.png", "disp_occ_0/{n}.png", OTHERS[:, :1]),
        ("{n}.png", "{n}-dpt_large_512.png", OTHERS[:, :1]),
        ("{n}_rgb.png", "{n}_d.png", OTHERS[:, :1]),
        ("fg/{n}.png", "alpha/{n}.jpg", OTHERS[:, :1]),
        ("{n}_young_x.png", "{n}_young_y.png", MASKS),
        ("photo_moose{n}.png", "photo_moose{n}_m.png", MASKS),
    ],
)
def test_masks_are_refused_with_the_pattern_that_leaves_them_out(read, images, masks, content):
    with pytest.raises(InputError, match=re.escape(masks.format(n=0, word=WORDS[0]))) as refusal:
        read(named(images, IMAGES) | named(masks, content))
    assert read({}, **offered(refusal)[0]) == Make.pixels(IMAGES)


def test_grey_scans_are_not_taken_for_the_masks_of_their_colour_labels(read):
    with pytest.raises(InputError, match="exclude=b") as refusal:
        read(named("a/{n}.png", IMAGES[:, :1]) | named("b/{n}.png", OTHERS // 64))
    assert read({}, **offered(refusal)[0]) == Make.pixels(IMAGES[:, :1])


def test_load_images_takes_the_column_that_its_refusal_asks_for(tmp_path):
    np.savez(file := tmp_path / "both.npz", images=IMAGES, masks=OTHERS)
    with pytest.raises(InputError, match=r"data\.column"):
        freqdiff.load_images(file)
    assert Make.pixels(freqdiff.load_images(file, column="images").numpy()) == Make.pixels(IMAGES)


def test_masks_in_an_archive_of_their_own(read):
    files = {
        "train.zip": packed(named("{n}.png", IMAGES)),
        "train_masks.zip": packed(named("{n}.png", OTHERS)),
    }
    with pytest.raises(InputError, match=r"data\.exclude=train_masks\.zip") as refusal:
        read(files)
    leave_out, take_all = offered(refusal)
    assert read({}, **leave_out) == Make.pixels(IMAGES)
    assert read({}, **take_all) == Make.pixels(IMAGES, OTHERS)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("cat/{n}.png", "dog/{n}.png"),
        ("with_mask/{n}.png", "without_mask/{n}.png"),
        ("normal/{n}.png", "pneumonia/{n}.png"),
        ("hat/{n}.png", "mask/9{n:03}.png"),
        ("segmentation/a/{n}.png", "segmentation/b/{n}.png"),
        ("{n}x1.png", "{n}y1.png"),
    ],
)
def test_classes_are_not_taken_for_masks(read, first, second):
    assert read(named(first, IMAGES) | named(second, OTHERS)) == Make.pixels(IMAGES, OTHERS)


def test_a_set_of_masks_alone_is_read(read):
    files = named("a/{n}.png", MASKS[:30]) | named("b/{n}.png", MASKS[30:])
    assert read(files) == Make.pixels(MASKS)


@pytest.mark.parametrize(
    ("images", "masks", "content"),
    [("x_train", "y_train", OTHERS), ("scans", "lungs", MASKS), ("images_0", "masks_0", OTHERS)],
)
def test_a_stack_of_masks_needs_a_choice(read, images, masks, content):
    column = images.partition("_")[0]
    with pytest.raises(InputError, match=rf"data\.column to one of .*{column}"):
        read({f"{images}.npy": npy(IMAGES), f"{masks}.npy": npy(content)})
    assert read({}, column=column) == Make.pixels(IMAGES)


def test_stacks_of_two_classes_are_one_set(read):
    assert read({"cat.npy": npy(IMAGES), "dog.npy": npy(OTHERS)}) == Make.pixels(IMAGES, OTHERS)


def test_a_tiff_stack_of_labels_is_refused(tmp_path, read):
    tifffile.imwrite(tmp_path / "volume.tif", IMAGES[:, 0])
    tifffile.imwrite(tmp_path / "labels.tif", MASKS[:, 0])
    with pytest.raises(InputError, match=r"labels\.tif"):
        read({})


@pytest.mark.parametrize("stale", [0, 3])
@pytest.mark.parametrize("name", ["{n}_0512x0512_sd.npz", "_latent_cache/{n}_9f3a.pt", "{n}.png.npy"])
def test_a_latent_cache_is_left_out(tmp_path, read, name, stale):
    (tmp_path / "_latent_cache").mkdir()
    for n, latent in enumerate(np.random.default_rng(0).normal(size=(60 + stale, 4, 8, 8))):
        save = {"npz": np.savez, "npy": np.save}.get(name[-3:], lambda to, x: torch.save(torch.tensor(x), to))
        save(tmp_path / name.format(n=n), latent)
    assert read(named("{n}.png", IMAGES)) == Make.pixels(IMAGES)


@pytest.mark.parametrize(
    "hidden",
    [
        {"data.npy": npy(IMAGES)},
        {"data.parquet": Make.parquet(IMAGES)},
        {
            "0.tar": packed(named("{n}.png", IMAGES[:30]), "tar"),
            "1.tar": packed(named("{n}.png", IMAGES[30:]), "tar"),
        },
        {"download.zip": packed({"inner.tar": packed(named("{n}.png", IMAGES), "tar")})},
    ],
    ids=lambda files: next(iter(files)),
)
def test_previews_do_not_hide_the_set(read, hidden):
    previews = {"data.png": Make.encoded(OTHERS[0])} | named("samples/{n}.png", IMAGES[:3])
    assert read(hidden | previews) == Make.pixels(IMAGES)


def test_a_preview_does_not_hide_an_ambiguous_volume(read):
    with pytest.raises(InputError, match="ambiguous"):
        read({"a.npy": npy(IMAGES[:, 0].T), "a.png": Make.encoded(IMAGES[0])})


MANY = Make.images(130, seed=2)


@pytest.mark.parametrize(
    ("files", "other"),
    [
        (named("a/{n}.png", IMAGES) | named("cache/{word}.npy", OTHERS), OTHERS),
        (named("masks/{n}.png", IMAGES) | named("scans/{n}.npy", OTHERS), OTHERS),
        (named("{n}.png", IMAGES) | {"latents.npy": npy(MANY)}, MANY),
        (named("{n}.png", IMAGES) | {"0.tar": packed(named("x{n}.png", OTHERS), "tar")}, OTHERS),
        (
            {"a.zip": packed(named("examples/{n}.png", IMAGES) | {"b.zip": packed(named("x{n}.png", MANY))})},
            MANY,
        ),
    ],
    ids=range(5),
)
def test_two_sets_are_refused_with_a_setting_for_each(read, files, other):
    with pytest.raises(InputError, match="several sets") as refusal:
        read(files)
    assert sorted(sorted(read({}, **setting)) for setting in offered(refusal)) == sorted(
        sorted(Make.pixels(images)) for images in (IMAGES, other)
    )


def test_the_download_beside_its_pictures_is_no_second_set(tmp_path, make, read):
    folder = make.folder(tmp_path / "set", IMAGES)
    shutil.make_archive(folder, "gztar", folder)
    (folder / "0000.png").unlink()
    assert read({"broken.zip": b"PK"}) == Make.pixels(IMAGES[1:])


def test_archives_are_opened_only_two_deep(read):
    with pytest.raises(InputError, match=r"c\.zip lies too deep"):
        read({"a.zip": packed({"b.zip": packed({"c.zip": packed(named("{n}.png", IMAGES))})})})


def test_include_keeps_the_labels_and_must_match(tmp_path, read, prepared):
    rows = "".join(f"images/{n}.png,{n % 2}\n" for n in range(60))
    read(named("images/{n}.png", IMAGES) | {"metadata.csv": f"file_name,label\n{rows}".encode()})
    assert prepared(tmp_path, include="images", labels=True).classes == ("0", "1")
    with pytest.raises(InputError, match="leave no images"):
        prepared(tmp_path, include="imgs")


def test_patterns():
    name = "a.zip/train/Masks/12_mask.png"
    fitting = [
        "masks",
        "masks/",
        "./train/masks/*",
        "*.PNG",
        "*_mask.*",
        "**/masks/**",
        "a.zip/**/1[0-5]*",
        "*",
    ]
    assert [pattern for pattern in fitting if not matches(name, [pattern])] == []
    assert [
        pattern for pattern in ("mask", "train/*.png", "train*png", "*.jpg") if matches(name, [pattern])
    ] == []


def test_load_images_takes_the_settings_that_a_refusal_names(tmp_path):
    for name, images in {"a/x": IMAGES, "a/y": OTHERS, "b/x": OTHERS}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, images.reshape(60, -1))
    assert np.array_equal(freqdiff.load_images(tmp_path, shape="3x8x8", include="a", exclude="y*"), IMAGES)
