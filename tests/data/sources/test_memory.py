"""Data in memory gives what the same data gives from a file."""

import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import freqdiff
from freqdiff.data.dataset import prepare
from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import memory
from freqdiff.data.sources.memory import as_location
from freqdiff.data.sources.resolve import find_source
from freqdiff.errors import InputError

datasets = pytest.importorskip("datasets")
CLASSES = ["cat", "dog", "emu"]


class Items(torch.utils.data.Dataset):
    def __init__(self, item, count=60):
        self.item, self.count, self.asked = item, count, set()

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.asked.add(row)
        return self.item(row)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def given(data, **settings):
    checked = DataSettings(**settings)
    return prepare(find_source(str(as_location(data, checked)), checked))


def picture(image):
    return Image.fromarray(image.transpose(1, 2, 0))


@pytest.fixture
def images(make):
    return make.images(90)


@pytest.fixture
def pets(tmp_path, make, images):
    for number, name in enumerate(CLASSES):
        make.folder(tmp_path / "pets" / name, images[30 * number : 30 * number + 30])
    return tmp_path / "pets"


def hub_set(images):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})
    columns = {"img": list(map(picture, images)), "label": [row // 30 for row in range(len(images))]}
    return datasets.Dataset.from_dict(columns, features)


FORMS = {
    "array": lambda images: images,
    "channels last": lambda images: images.transpose(0, 2, 3, 1),
    "Fortran order": np.asfortranarray,
    "tensor": torch.from_numpy,
    "floats with a gradient": lambda images: (torch.from_numpy(images) / 255).requires_grad_(),
    "bfloat16": lambda images: torch.from_numpy(images).bfloat16(),
    "tensors": lambda images: TensorDataset(torch.from_numpy(images)),
    "label first": lambda images: Items(lambda row: (row % 2, images[row]), 90),
    "list of pictures": lambda images: list(map(picture, images)),
    "stream": lambda images: Stream([{"pixels": torch.from_numpy(image)} for image in images]),
    "hub": hub_set,
    "hub, formatted": lambda images: hub_set(images).with_format("torch"),
    "hub, shuffled": lambda images: hub_set(images).shuffle(0),
    "hub lists": lambda images: datasets.Dataset.from_dict({"pixels": images.tolist()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_fingerprint_of_a_folder_and_is_saved_once(form, images, pets, prepared):
    assert given(FORMS[form](images)).fingerprint == prepared(pets).fingerprint
    folder = as_location(FORMS[form](images))
    stamps = {path: path.stat().st_ctime_ns for path in folder.iterdir()}
    assert as_location(FORMS[form](images)) == folder
    assert {path: path.stat().st_ctime_ns for path in folder.iterdir()} == stamps


@pytest.mark.parametrize("limit", [None, 60])
@pytest.mark.parametrize("form", ["files", "pictures", "tensors", "hub", "hub paths"])
def test_labels_and_a_limit_give_what_the_folder_gives(form, limit, images, pets, prepared):
    paths = {"image": list(map(str, sorted(pets.rglob("*.png")))), "label": np.repeat(CLASSES, 30)}
    data = {
        "files": lambda: ImageFolder(pets),
        "pictures": lambda: Subset(ImageFolder(pets), range(90)),
        "tensors": lambda: ImageFolder(pets, transforms.ToTensor()),
        "hub": lambda: hub_set(images),
        "hub paths": lambda: datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image()),
    }[form]()
    found = given(data, labels=True, limit=limit)
    assert found.classes == tuple(CLASSES)
    assert found.fingerprint == prepared(pets, labels=True, limit=limit).fingerprint


@pytest.mark.parametrize("encode", [lambda labels: labels, lambda labels: torch.eye(3)[labels]])
def test_numbered_and_one_hot_labels(tmp_path, images, prepared, encode):
    np.savez(tmp_path / "set.npz", images=images, labels=(labels := np.arange(90) % 3))
    found = given(TensorDataset(torch.from_numpy(images), encode(torch.from_numpy(labels))), labels=True)
    assert found.fingerprint == prepared(tmp_path / "set.npz", labels=True).fingerprint


def test_renumbered_targets_do_not_take_the_folders_names(pets):
    data = ImageFolder(pets, target_transform=lambda label: 2 - label)
    assert given(data, labels=True).classes == ("0", "1", "2")


def test_values_keep_every_bit(tmp_path, prepared):
    np.save(tmp_path / "values.npy", values := np.random.default_rng(0).normal(1e6, 1e-3, (60, 1, 8, 8)))
    features = datasets.Features({"field": datasets.Array3D((1, 8, 8), "float64")})
    for data in values, torch.from_numpy(values), datasets.Dataset.from_dict({"field": values}, features):
        assert given(data).fingerprint == prepared(tmp_path / "values.npy").fingerprint
    fields = [Image.fromarray(field[0].astype(np.float32) - 1e6 + row) for row, field in enumerate(values)]
    assert np.array_equal(freqdiff.load_images(fields)[:, 0], np.array(fields))


def test_images_of_several_sizes_with_labels(tmp_path, make, prepared):
    images = [make.images(1, (20 + row % 7, 24), seed=row)[0] for row in range(60)]
    for number, name in enumerate("ab"):
        make.folder(tmp_path / name, images[number::2])
    expected = prepared(tmp_path, labels=True, size=16).fingerprint
    for convert in torch.from_numpy, picture:
        data = [(convert(image), "ab"[row % 2]) for row, image in enumerate(images)]
        assert given(data, labels=True, size=16).fingerprint == expected


@pytest.mark.parametrize("limit", [None, 60])
def test_a_mapping_keeps_its_splits(tmp_path, make, images, prepared, limit):
    make.folder(tmp_path / "train", images[:70])
    make.folder(tmp_path / "test", images[70:])
    for data in (
        {"train": images[:70], "test": images[70:]},
        {"train": list(images[:70]), "test": list(images[70:])},
        datasets.DatasetDict(train=hub_set(images[:70]), test=hub_set(images[70:])),
    ):
        assert given(data, limit=limit).fingerprint == prepared(tmp_path, limit=limit).fingerprint


def test_a_limit_reads_only_the_items_that_it_uses(images):
    data = Items(lambda row: np.roll(images[row % 90], row // 90), 5000)
    given(data, limit=100)
    assert np.bincount([row // 500 for row in data.asked]).tolist() == [10] * 10


def test_a_hub_sets_transform_is_applied(images, make):
    data = hub_set(images).with_transform(lambda rows: {"img": [255 - np.array(i) for i in rows["img"]]})
    assert make.pixels(freqdiff.load_images(data).numpy()) == make.pixels(255 - images)


def test_random_transforms_repeat_and_leave_the_generators_alone(images):
    def shaken(row):
        return np.roll(images[row], random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ())))

    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    before, folder = states(), as_location(Items(shaken))
    assert states() == before
    shaken(0)
    assert as_location(Items(shaken)) == folder


def test_other_data_gets_another_folder_and_a_damaged_one_is_written_again(images):
    folder = as_location(images)
    assert as_location(images[1:]) != folder
    (folder / "images.npy").unlink()
    assert np.array_equal(freqdiff.load_images(images), images)


def test_a_second_image_in_each_item_is_asked_about(images, make):
    data = TensorDataset(torch.from_numpy(images), torch.from_numpy(255 - images))
    with pytest.raises(InputError, match=r"data\.column to one of image, element_1"):
        given(data)
    assert make.pixels(given(data, column="element_1").train) < make.pixels(255 - images)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda images: 5, "not int"),
        (lambda images: iter(images), "not iterator"),
        (lambda images: (images, images), "TensorDataset"),
        (lambda images: {"images": images}, "keys train"),
        (lambda images: DataLoader(images), r"its \.dataset"),
        (lambda images: [], "is empty"),
        (lambda images: ["a.png"], "hold no image"),
        (lambda images: [images[0], None], "item 1 of list"),
        (lambda images: images.astype(object), "type object"),
        (lambda images: np.ma.masked_less(images, 9), "masked"),
        (lambda images: hub_set(images).to_iterable_dataset(), "hf:owner/name"),
        (lambda images: Items(lambda row: np.random.default_rng().random((8, 8))), "another image each time"),
        (lambda images: Stream(images[0] for _ in iter(int, 1)), "has not ended after 200"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_remedy(images, data, message, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_UNSIZED_ITEMS", 200)
    with pytest.raises(InputError, match=message):
        as_location(data(images))


def test_the_datasets_library_is_not_needed(images, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert np.array_equal(freqdiff.load_images(list(images)), images)
