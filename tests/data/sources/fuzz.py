"""Seeded damage to what the sources parse. It runs as a script, so that its memory and time can be capped.

python -m tests.data.sources.fuzz FOLDER ROUNDS
"""

import io
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil

from freqdiff.data.settings import DataSettings
from freqdiff.data.sources import hub, retry
from freqdiff.data.sources.listing import LISTING_FILE, Listing, RemoteFile
from freqdiff.data.sources.resolve import find_source
from freqdiff.data.sources.row_groups import choose_parts
from freqdiff.data.sources.shards import TRAILER_BYTES, cut, footer_span, row_groups
from freqdiff.errors import InputError
from tests.data.sources.blocks import shard

ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    1.5,
    float("nan"),
    "",
    "..",
    "/a",
    "a\0",
    "7",
    "é" * 300,
    [],
    [[]],
    {},
    {"a": 1},
]
SHARD = shard(range(12), 3, 4)


def damaged_bytes(rng, content, start):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(start, len(content))
        content[at : at + 1] = rng.choice([rng.randbytes(1)] * 6 + [b"", b"\xff" * 5])
    return bytes(content)


def damaged_json(rng, value):
    """Replace or drop one value, at any depth."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged_json(rng, value[key])
    if rng.random() < 0.1:
        del value[key]
    return value


def shard_footer(rng, folder):
    content = damaged_bytes(rng, SHARD, rng.choice([0, len(SHARD) - 2000, len(SHARD) - 2000]))
    files = [RemoteFile(f"{number}.parquet", len(content), "") for number in range(5)]
    groups = row_groups(files[0], content[footer_span(files[0], content[-TRAILER_BYTES:]).start :])
    for part in choose_parts(Listing(files, "", "", 0), DataSettings(limit=20), lambda file: groups).parts[
        :2
    ]:
        if part.groups:
            cut(part.file.name, io.BytesIO(content), part.groups, part.rows, folder / "part")


def listing(rng, folder):
    files = [[f"data/train-{number}.parquet", 10**9, "sha256:00"] for number in range(2)]
    whole = {
        "format": "freqdiff-listing",
        "version": 1,
        "files": files,
        "revision": "0",
        "licence": "",
        "images": 900,
    }
    (folder / "hf--a--b").mkdir(exist_ok=True)
    (folder / "hf--a--b" / LISTING_FILE).write_text(json.dumps(damaged_json(rng, whole)))
    list(map(str, find_source("hf:a/b", DataSettings(limit=100), folder).downloads()))


def card(rng, folder):
    whole = {"license": ["mit"], "dataset_info": [{"splits": [{"name": "train", "num_examples": 200}]}]}
    damaged = {key: damaged_json(rng, value) for key, value in whole.items()}
    assert isinstance(hub._licence(damaged), str) and isinstance(hub._rows_in_card(damaged), int)


def address(rng, folder):
    pieces = ["hf:", "a", "/", "/", ".", "..", "~", "\0", "\n", "é", "x" * 300, " ", ".npy", "mnist"]
    text = rng.choice(["", "hf:a/"]) + "".join(rng.choices(pieces, k=rng.randint(0, 5)))
    find_source(text, DataSettings(), folder).downloads()


def wait(rng, folder):
    name, text = rng.choice(
        [
            ("Retry-After", b"Thu, 01 Jan 2030 00:01:30 GMT"),
            ("Retry-After", b"40"),
            ("RateLimit", b'"api";r=0;t=55'),
        ]
    )
    header = damaged_bytes(rng, text + b"    ", 0).decode("latin-1")
    assert retry._asked_seconds(SimpleNamespace(headers={name: header})) >= 0


if __name__ == "__main__":
    most = psutil.Process().memory_info().vms + 3 * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    rounds = int(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_CPU, (60 + rounds // 20,) * 2)
    outcomes = Counter()
    for parser in shard_footer, listing, card, address, wait:
        for seed in range(rounds):
            try:
                parser(random.Random(seed), Path(sys.argv[1]))
                outcomes[f"{parser.__name__} read"] += 1
            except InputError:
                outcomes[f"{parser.__name__} refused"] += 1
            except Exception as error:
                outcomes[f"{parser.__name__} crashed with {type(error).__name__}"] += 1
                print(parser.__name__, seed, repr(error)[:200], file=sys.stderr)
    print(json.dumps(outcomes))
