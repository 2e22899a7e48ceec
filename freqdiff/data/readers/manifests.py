"""Label files that list images by name: the hub's `metadata.csv` or `.jsonl`, and EDM's `dataset.json`."""

import csv
import io
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from freqdiff.data.readers.base import Entry, LabelColumn, reading

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")


def listed_columns(sidecars: Sequence[Entry], files: Sequence[str]) -> list[LabelColumn]:
    """Return the columns that label any of `files`. A file that a column does not list has None in it."""
    columns: dict[str, dict[str, Any]] = defaultdict(dict)
    origins: dict[str, str] = {}
    for entry in sidecars:
        with reading(entry.name):
            for row in _rows(entry, files):
                path = posixpath.join(posixpath.dirname(entry.name), row.pop("file_name").replace("\\", "/"))
                for name, value in row.items():
                    columns[name][posixpath.normpath(path)] = value
                    origins.setdefault(name, entry.name)
    return [
        LabelColumn(name, origins[name], partial(_of_each, values, files))
        for name, values in columns.items()
        if not values.keys().isdisjoint(files)
    ]


def _of_each(values: dict[str, Any], files: Sequence[str]) -> list[Any]:
    return [values.get(file) for file in files]


def _rows(entry: Entry, files: Sequence[str]) -> list[dict[str, Any]]:
    ending = posixpath.splitext(entry.name)[1].lower()
    if ending not in (".csv", ".jsonl", ".json"):
        return []
    with entry.open() as file:
        text = file.read().decode("utf-8-sig")
    rows: Iterator[Any]
    if ending == ".csv":
        rows = _csv_rows(text)
    elif ending == ".jsonl":
        rows = (json.loads(line) for line in text.split("\n") if line.strip())
    else:
        rows = _edm_rows(json.loads(text), posixpath.dirname(entry.name), files)
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("file_name"), str)]


def _csv_rows(text: str) -> Iterator[dict[str, Any]]:
    try:
        for row in csv.DictReader(io.StringIO(text, newline=""), restval="", skipinitialspace=True):
            yield {
                name: int(cell) if _WHOLE_NUMBER.fullmatch(cell) else cell
                for name, cell in row.items()
                if name
            }
    except csv.Error as error:
        raise ValueError(error) from None


def _edm_rows(content: Any, folder: str, files: Sequence[str]) -> Iterator[dict[str, Any]]:
    pairs = content.get("labels", []) if isinstance(content, dict) else []
    if pairs is None:
        # The set is declared unlabelled, so its numbered folders must not be taken for classes.
        pairs = [[file.removeprefix(f"{folder}/"), None] for file in files]
    for pair in pairs if isinstance(pairs, list) else []:
        if isinstance(pair, list) and len(pair) == 2:
            yield {"file_name": pair[0], "label": pair[1]}
