"""Sharded sets whose rows come in blocks. Each image carries its row number in its first two pixels."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

STYLES = [f"style {number}" for number in range(24)]


def shard(rows, group_rows, block_rows, **options):
    """Return a Parquet file of these rows, whose style changes every `block_rows`."""
    cells = []
    for row in rows:
        pixels = np.random.default_rng(row).integers(256, size=(12, 12, 3), dtype=np.uint8)
        pixels[0, :2, 0] = divmod(row, 256)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
        cells.append({"bytes": file.getvalue(), "path": None})
    features = {"info": {"features": {"style": {"names": STYLES, "_type": "ClassLabel"}}}}
    table = pa.table(
        {"style": [row // block_rows % len(STYLES) for row in rows], "image": cells},
        metadata={"huggingface": json.dumps(features)},
    )
    pq.write_table(table, file := io.BytesIO(), row_group_size=group_rows, write_statistics=False, **options)
    return file.getvalue()


def shards(sizes, group_rows, block_rows=100, split="train", first=0):
    ends = (first + np.cumsum([0, *sizes])).tolist()
    return {
        f"data/{split}-{n:05}-of-{len(sizes):05}.parquet": shard(
            range(*ends[n : n + 2]), group_rows, block_rows
        )
        for n in range(len(sizes))
    }


def rows_of(*arrays):
    images = np.concatenate(arrays).astype(int)
    return 256 * images[:, 0, 0, 0] + images[:, 0, 0, 1]


def all_rows(dataset):
    return rows_of(dataset.train, dataset.validation, dataset.test)
