"""Read damaged copies of valid files under a cap on time and memory, and print how each kind ended.

python tests/data/readers/fuzz_pixels.py COPIES [SEED]
"""

import io
import json
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

from freqdiff.data.dataset import load_images
from freqdiff.data.readers import cifar
from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import File, reading
from freqdiff.data.readers.parquet import parquet_readers
from freqdiff.errors import InputError
from freqdiff.terminal import console

MOST_BYTES = 4 * 2**30
MOST_CPU_SECONDS = 10
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 4), np.uint8)
EDGES = (0, 1, 2, 8, 255, 256, 4096, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**32 - 1)


def written(write, content, *arguments, **options):
    write(file := io.BytesIO(), content, *arguments, **options)
    return file.getvalue()


def picture(pixels, kind, **options):
    return written(lambda file, image: image.save(file, kind, **options), Image.fromarray(pixels))


def tiff(pixels, **options):
    return written(tifffile.imwrite, pixels, **options)


def originals():
    colour, deep = PIXELS[0, ..., :3], PIXELS[..., 0] * np.uint16(257)
    table = pa.table({"image": [{"bytes": picture(colour, "PNG"), "path": "a"}] * 3, "label": [0, 1, 2]})
    batch = {b"labels": [1, 2], b"names": ["a", "b"], b"data": PIXELS.reshape(2, -1)}
    return {
        "plain.png": picture(colour, "PNG", dpi=(72, 72)),
        "alpha.png": picture(PIXELS[0], "PNG"),
        "a.jpg": picture(np.pad(colour, ((0, 240), (0, 240), (0, 0))), "JPEG", optimize=True),
        "bands.tif": tiff(PIXELS[0]),
        "deep.tif": tiff(deep[0], photometric="miniswhite", extratags=[(42113, "s", 0, "7", True)]),
        "tiled.tif": tiff(deep, tile=(16, 16), compression="zlib", metadata={"axes": "ZYX"}),
        "imagej.tif": tiff(deep.reshape(3, 2, 16, 16), imagej=True, truncate=True),
        "ome.tif": tiff(deep, ome=True, metadata={"axes": "CYX", "UUID": "0"}),
        "a.parquet": written(lambda file, table: pq.write_table(table, file, row_group_size=2), table),
        "data_batch_1": pickle.dumps(batch, 2),
        "test_batch": pickle.dumps(batch, 4),
    }


def damaged(original, chance):
    content = bytearray(original)
    for _ in range(chance.choice((1, 1, 2, 5))):
        # Headers lie at the two ends, and are where most of a parser's decisions are made.
        at = chance.choice((chance.randrange(300), -chance.randrange(400), chance.randrange(10**6)))
        at %= len(content)
        match chance.randrange(8):
            case 0:
                del content[at + 1 :]
            case 1:
                content[at : at + 300] = bytes(300)
            case 2 | 3:
                content[at : at + 4] = chance.choice(EDGES).to_bytes(4, chance.choice(("little", "big")))
            case 4:
                content[at] = chance.choice(b"0123456789-")
            case _:
                content[at] = chance.randrange(256)
    return content


def read(path):
    load_images(path)
    if path.suffix in ("", ".parquet"):
        file = File.at(str(path), path.name, "parquet" if path.suffix else "cifar")
        with reading(path.name):
            columns = (
                parquet_readers(file, Hints())[0].label_columns([])
                if path.suffix
                else cifar.label_columns(file, [])
            )
            for column in columns:
                column.read()


def main(copies, seed=0):
    console.quiet = True
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    outcomes = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        for name, original in originals().items():
            path = Path(folder, name)
            for number in range(copies):
                path.write_bytes(damaged(original, random.Random(f"{seed} {name} {number}")))
                print(name, number, file=sys.stderr, end="\r")
                # This signal ends the process, since a thread that hangs cannot be interrupted.
                signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
                try:
                    read(path)
                    outcomes[name]["read"] += 1
                except InputError:
                    outcomes[name]["refused"] += 1
                except Exception:
                    outcomes[name][f"copy {number}: {traceback.format_exc(-2)}"] += 1
    print(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
