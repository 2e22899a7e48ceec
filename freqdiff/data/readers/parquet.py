"""Parquet files in the Hugging Face hub's layout, with one encoded image per row."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from freqdiff.data.readers.axes import Hints
from freqdiff.data.readers.base import (
    Entry,
    LabelColumn,
    NotImages,
    Reader,
    Stored,
    Unreadable,
    check_unpacked,
    choose_column,
    reading,
    row_names,
)

_BYTES_AT_ONCE = 2**20
_MOST_ROWS = 256


def parquet_readers(entry: Entry, hints: Hints) -> list[Reader]:
    with entry.open() as file:
        table = pq.ParquetFile(file)
        candidates = image_columns(schema := table.schema_arrow)
        groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
    if not candidates:
        raise NotImages(
            f"{entry.name} has no image column among {', '.join(schema.names)}: "
            "store each encoded image as bytes, or as the hub's struct of bytes and path."
        )
    column = choose_column(entry.name, candidates, hints.column)
    count = table.metadata.num_rows
    check_unpacked(entry.name, sum(group.total_byte_size for group in groups), count)

    def read(rows: Sequence[int]) -> Iterator[Stored]:
        wanted, start = set(rows), 0
        with reading(entry.name), entry.open() as file:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for number, group in enumerate(groups):
                span = range(start, start := start + group.num_rows)
                if not wanted.isdisjoint(span):
                    at_once = min(_BYTES_AT_ONCE * len(span) // max(group.total_byte_size, 1) + 1, _MOST_ROWS)
                    batches = table.iter_batches(at_once, [number], [column], use_threads=False)
                    cells = chain.from_iterable(_encoded(batch.column(0)) for batch in batches)
                    for row, cell in zip(span, cells, strict=True):
                        if row in wanted:
                            yield cell or Unreadable("the row holds no image")

    return [Reader(row_names(entry.name, count), read, lambda sidecars: _label_columns(entry, schema))]


def _label_columns(entry: Entry, schema: pa.Schema) -> list[LabelColumn]:
    def read(column: str) -> list[Any]:
        with entry.open() as file:
            return pq.ParquetFile(file).read([column], use_threads=False).column(0).to_pylist()

    images = image_columns(schema)
    return [
        LabelColumn(field.name, entry.name, partial(read, field.name), _class_names(schema, field.name))
        for field in schema
        if field.name not in images and not pa.types.is_nested(field.type)
    ]


def _class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    """Return the names of a `ClassLabel` column, which Hugging Face's datasets library stores as JSON."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[column]["names"]))
    return ()


def image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of the hub's image structs or, if there are none, the plain binary columns."""

    def is_binary(field: pa.Field) -> bool:
        return field.type in (pa.binary(), pa.large_binary(), pa.binary_view())

    def is_image(field: pa.Field) -> bool:
        return pa.types.is_struct(field.type) and any(
            child.name == "bytes" and is_binary(child) for child in field.type
        )

    return [field.name for field in list(filter(is_image, schema)) or filter(is_binary, schema)]


def _encoded(cells: pa.Array) -> list[bytes | None]:
    if pa.types.is_struct(cells.type):
        cells = cells.flatten()[cells.type.get_field_index("bytes")]
    return cells.to_pylist()
