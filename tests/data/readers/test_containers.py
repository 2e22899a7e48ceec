"""HDF5, safetensors and .pt files, and files that freqdiff explains but does not read."""

import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from freqdiff.data.dataset import load_images
from freqdiff.errors import InputError


def write(path, arrays):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for key, values in arrays.items():
                file.create_dataset(key, data=values, compression="gzip" if np.ndim(values) else None)
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        save = save_file if path.suffix == ".safetensors" else torch.save
        save({key: torch.as_tensor(values) for key, values in arrays.items()}, path)
    return path


ENDINGS = pytest.mark.parametrize("ending", ["h5", "safetensors", "pt", "npz"])


@ENDINGS
def test_splits_labels_and_fingerprint_are_those_of_a_folder(tmp_path, make, prepared, ending):
    arrays = {}
    for split, images in {"train": make.images(60), "test": make.images(14, seed=1)}.items():
        arrays |= {f"{split}/images": images, f"{split}/labels": np.arange(len(images)) % 2}
        for label in 0, 1:
            make.folder(tmp_path / f"folder/{split}/{label}", images[label::2])
    path = write(tmp_path / f"a.{ending}", arrays)
    expected = prepared(tmp_path / "folder", labels=True).fingerprint
    assert prepared(path, labels=True).fingerprint == expected
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path, path.name)
    assert prepared(archive, labels=True).fingerprint == expected


@ENDINGS
def test_numbered_arrays_are_one_set_and_masks_another(tmp_path, make, prepared, ending):
    images = make.images(60)
    arrays = {
        f"case{n:02}/{key}": image // part
        for n, image in enumerate(images)
        for key, part in [("scan", 1), ("mask", 128)]
    }
    path = write(tmp_path / f"a.{ending}", arrays)
    with pytest.raises(InputError, match=r"data\.column to one of case/mask, case/scan"):
        prepared(path)
    dataset = prepared(path, column="case/scan")
    assert make.pixels(dataset.train, dataset.validation, dataset.test) == make.pixels(images)


@ENDINGS
def test_a_file_for_each_image_may_hold_its_label(tmp_path, make, prepared, ending):
    images = make.images(60)
    for number, image in enumerate(images):
        write(tmp_path / f"{number}.{ending}", {"image": image, "label": np.array(number % 2)})
    dataset = prepared(tmp_path, labels=True)
    assert set() < make.pixels(dataset.train[dataset.labels["train"] == 1]) < make.pixels(images[1::2])


@pytest.mark.skipif(torch.__version__ < "2.16", reason="earlier releases may load such a file")
def test_a_pt_file_that_torch_cannot_load_safely_is_refused(tmp_path):
    torch.save(torch.zeros(12, 4, 8, 8), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"a\.pt is not in torch's present format"):
        load_images(tmp_path)


def test_a_pt_file_may_be_a_tensor_a_pair_or_a_list(tmp_path):
    latents = torch.randn(12, 4, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    for content in latents.clone().requires_grad_(), (latents, torch.arange(12)), list(latents):
        torch.save(content, tmp_path / "a.pt")
        assert np.array_equal(load_images(tmp_path), latents.float().numpy())


def test_hdf5_labels_may_be_text(tmp_path, make, prepared):
    path = write(tmp_path / "a.h5", {"x": make.images(60), "y": ["cat", "Bär"] * 30})
    assert prepared(path, labels=True).classes == ("Bär", "cat")


def test_hdf5_values_in_a_missing_file_are_not_read_as_zeros(tmp_path):
    layout = h5py.VirtualLayout((60, 8, 8), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (60, 8, 8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(InputError, match="lie in other files"):
        load_images(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pt_file_runs_no_code(tmp_path):
    torch.save({"x": torch.zeros(60, 3, 8, 8), "y": MakesAFolder(tmp_path / "made")}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt holds more than tensors"):
        load_images(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_checkpoint_is_not_images(tmp_path, make):
    write(tmp_path / "model.safetensors", {"conv.weight": torch.ones(64, 3, 7, 7)})
    with pytest.raises(InputError, match="network's weights"):
        load_images(tmp_path)
    torch.save(torch.nn.Conv2d(3, 64, 7), tmp_path / "whole.pt")
    assert np.array_equal(load_images(make.folder(tmp_path, make.images(3))), make.images(3))


DICOM = bytes(128) + b"DICM" + bytes(64)
PAGE = b"\n<!DOCTYPE html><html><title>Sign in</title></html>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *[(name, DICOM, "is a DICOM file.*pydicom") for name in ("1.DCM", "IM0001", "1.2.840.113619.2.55.3")],
        *[(name, b"scan", "is a NIfTI file.*nibabel") for name in ("t1.nii", "t1.nii.gz")],
        *[
            (f"a.{end}", PAGE, "is a web page.*browser")
            for end in ("zip", "tar.gz", "npz", "parquet", "h5", "pt")
        ],
    ],
)
def test_another_kind_of_file_is_explained(tmp_path, name, content, message):
    (folder := tmp_path / "set").mkdir()
    (folder / name).write_bytes(content)
    for path in folder / name, folder, shutil.make_archive(folder, "tar", folder):
        with pytest.raises(InputError, match=message):
            load_images(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("slice", DICOM, "DICOM"), ("uc", PAGE, "web page"), ("a.mhtml", b"From:", "web page")],
)
def test_a_file_with_no_known_ending_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path / name)


def test_a_preview_does_not_stand_in_for_scans(tmp_path, make, prepared):
    (tmp_path / "t1.nii.gz").write_bytes(b"scan")
    with pytest.raises(InputError, match="NIfTI"):
        prepared(make.folder(tmp_path, make.images(2)))
    assert "t1.nii.gz" in prepared(make.folder(tmp_path, make.images(60))).notes[0]


def test_a_list_that_holds_itself_is_read_once(tmp_path, make):
    content = [torch.tensor(make.images(5))]
    content += [content] * 3
    torch.save(content, tmp_path / "a.pt")
    assert np.array_equal(load_images(tmp_path), make.images(5))


def test_a_negative_length_in_a_header_is_damage(tmp_path, make):
    np.save(path := tmp_path / "a.npy", make.images(20))
    path.write_bytes(path.read_bytes().replace(b"(20,", b"(-2,", 1))
    with pytest.raises(InputError, match="header is damaged"):
        load_images(path)
