"""Damaged copies of valid files give a result or an InputError, within a cap on time and memory.

The cases run in a process of their own, which is this file. `python test_fuzz.py FOLDER 2000` tries more.
"""

import gzip
import io
import json
import random
import resource
import signal
import struct
import subprocess
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch
from safetensors.torch import save

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import list_files, reading
from freqdiff.data.readers.contents import open_contents
from freqdiff.data.readers.manifests import listed_columns
from freqdiff.errors import InputError

CPU_SECONDS_A_CASE = 10
SPARE_BYTES = 2**30
EXTREMES = [
    b"\0",
    b"\xff",
    b"\x7f\xff\xff\xff",
    b"\0\x98\0\0",
    b"-",
    b"9999999",
    b"(",
    b'"',
    b"\n",
    b"[" * 3000,
]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def valid_files():
    """Return each file's content, and how to wrap it so that no checksum hides the damage."""
    images, labels = np.arange(20 * 36, dtype=np.uint8).reshape(20, 6, 6), np.arange(20) % 2
    npy, tensors = (
        written(lambda file: np.save(file, images)),
        {"x": torch.tensor(images), "y": torch.tensor(labels)},
    )
    idx = struct.pack(">HBB3I", 0, 8, 3, *images.shape) + images.tobytes()

    def zipped(**members):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content)
        return file.getvalue()

    def hdf5(file):
        with h5py.File(file, "w") as store:
            store.update(x=images, y=labels)

    member = tarfile.TarInfo("x.npy")
    member.size = len(npy)
    plain = {
        "a.npy": npy,
        "column-major.npy": written(lambda file: np.save(file, np.asfortranarray(images))),
        "a.idx": idx,
        "a.npz": zipped(x=npy),
        "a.zip": zipped(x=npy),
        "a.tar": member.tobuf() + npy.ljust(2048, b"\0"),
        "a.h5": written(hdf5),
        "a.safetensors": save(tensors),
        "a.pt": written(lambda file: torch.save(tensors, file)),
        "metadata.csv": b'file_name,label\n"0.png",1\n1.png,cat\n',
        "metadata.jsonl": b'{"file_name": "0.png", "label": 1}\n{"file_name": "1.png", "label": "cat"}\n',
        "dataset.json": b'{"labels": [["0.png", 0], ["1.png", 1]]}',
    }
    return {name: (content, bytes) for name, content in plain.items()} | {
        "a.idx.gz": (idx, gzip.compress),
        "images.npz": (npy, lambda content: zipped(x=content)),
        "labels.npz": (written(lambda file: np.save(file, labels)), lambda content: zipped(x=npy, y=content)),
        "mnist_5k.csv.gz": ((b"0," * 784 + b"1\n") * 2, gzip.compress),
    }


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(len(content), chance.choice([16, 128, len(content)])))
        patch = chance.choice([chance.randbytes(1), chance.choice(EXTREMES)])
        content[at : at + chance.choice([len(patch), len(patch), 0])] = patch
    return bytes(content[: chance.randrange(len(content))] if chance.random() < 0.1 else content)


def read(path):
    files = list_files(path)
    if files[0].kind == "labels":
        columns = listed_columns(files, ["0.png", "1.png"])
        return [column.read() for column in columns]
    with open_contents(path.name, files, Hints()) as contents:
        for column in contents.readers[0].label_columns([]):
            with reading(column.origin):
                column.read()
        return list(contents.read(np.arange(min(len(contents.names), 100))))


def fuzz(folder, cases):
    files, outcomes = valid_files(), {}
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, -1))
    for name, (content, wrap) in files.items():
        outcomes[name] = Counter()
        for seed in range(cases):
            (folder / name).write_bytes(wrap(damaged(content, random.Random(seed)) if seed else content))
            # The signal ends the process, even inside a library. The damaged file stays in the folder.
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_CASE)
            try:
                read(folder / name)
                outcomes[name]["read"] += 1
            except InputError:
                outcomes[name]["refused"] += 1
            except Exception as error:
                outcomes[name][f"seed {seed}: {error!r:.200}"] += 1
    return outcomes


def test_damage_gives_only_results_and_input_errors(tmp_path):
    command = [sys.executable, __file__, tmp_path, "100"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    outcomes = json.loads(finished.stdout)
    assert len(outcomes) == 16
    assert {name: seen for name, seen in outcomes.items() if seen.keys() != {"read", "refused"}} == {}


if __name__ == "__main__":
    print(json.dumps(fuzz(Path(sys.argv[1]), int(sys.argv[2]))))
