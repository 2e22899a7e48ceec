"""Locating a Parquet shard's row groups from its footer alone, and cutting rows out of some of them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from freqdiff.data.readers.base import MAX_ROWS, check_unpacked, reading
from freqdiff.data.sources.listing import RemoteFile
from freqdiff.data.splits import spread
from freqdiff.errors import InputError
from freqdiff.files import atomically

TRAILER_BYTES = 8  # A Parquet file ends with its footer's length and four magic bytes.

_MOST_FOOTER_BYTES = 100 * 10**6


class RowGroup(NamedTuple):
    number: int
    rows: int
    span: range
    """The bytes of the shard that hold it."""


class _NoRows(Exception):
    """The read was planned without a fault, and has reached the rows."""


class _WithoutRows(io.RawIOBase):
    """A shard that has a size, but none of whose bytes can be read."""

    def __init__(self, size: int) -> None:
        self.size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.size

    def read(self, size: int = -1) -> bytes:
        raise _NoRows


def footer_span(file: RemoteFile, trailer: bytes) -> range:
    """Return where a shard's footer lies, trailer included, given the shard's last bytes."""
    length = int.from_bytes(trailer[:4], "little") + TRAILER_BYTES
    if trailer[4:] != b"PAR1" or length > min(file.size, _MOST_FOOTER_BYTES):
        raise InputError(f"{file.name} does not end as a Parquet file does: check the data set.")
    return range(file.size - length, file.size)


def row_groups(file: RemoteFile, footer: bytes) -> list[RowGroup]:
    """Return the row groups that hold images. A table of anything else has none."""
    import pyarrow.parquet as pq  # It is slow to import, and most local images do not need it.

    from freqdiff.data.readers.parquet import image_columns

    groups = []
    with _reading_parquet(file.name):
        metadata = pq.read_metadata(io.BytesIO(footer))
        if not (metadata.num_rows and image_columns(metadata.schema.to_arrow_schema())):
            return []
        # pyarrow ends the process if `column` meets damaged metadata. Planning a read only raises.
        with suppress(_NoRows):
            pq.ParquetFile(_WithoutRows(file.size), metadata=metadata, pre_buffer=True).read(
                use_threads=False
            )
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            chunks = [group.column(column) for column in range(group.num_columns)]
            # A column chunk starts with its dictionary, if it has one.
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            ends = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
            if not group.num_rows:
                continue
            if not (0 < min(starts) < max(ends) <= file.size and 0 < group.num_rows <= MAX_ROWS):
                raise ValueError("its footer describes rows that it cannot hold")
            check_unpacked(file.name, group.total_byte_size)
            groups.append(RowGroup(number, group.num_rows, range(min(starts), max(ends))))
    check_unpacked(file.name, 0, sum(group.rows for group in groups))
    return groups


def cut(name: str, shard: IO[bytes], groups: Sequence[RowGroup], rows: int, to: Path) -> None:
    """Write `rows` rows, spread over the groups, as a Parquet file. The other groups' bytes are not read."""
    import pyarrow.parquet as pq

    wanted, start = spread(sum(group.rows for group in groups), rows), 0
    with _reading_parquet(name):
        table = pq.ParquetFile(shard, buffer_size=2**20, pre_buffer=False)
    with atomically(to) as scratch, pq.ParquetWriter(scratch, table.schema_arrow) as writer:
        numbers = [group.number for group in groups]
        for batch in _read(name, lambda: table.iter_batches(100, numbers, use_threads=False)):
            if len(here := wanted[(start <= wanted) & (wanted < start + len(batch))]):
                writer.write_batch(batch.take(here - start))
            start += len(batch)
        if start <= wanted[-1]:
            raise InputError(f"{name} holds fewer rows than its footer says: check the data set.")


def _read(name: str, batches: Callable[[], Iterable]) -> Iterator:
    """Yield valid batches. An error in reading them is the shard's fault, and one in writing them is not."""
    with _reading_parquet(name):
        for batch in batches():
            batch.validate(full=True)
            yield batch


@contextmanager
def _reading_parquet(name: str) -> Iterator[None]:
    import pyarrow as pa

    with reading(name):
        try:
            yield
        except pa.ArrowException as error:
            raise ValueError(str(error)) from None
