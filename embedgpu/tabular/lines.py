"""The numbered lines of a table of text, and batches of its rows."""

import functools
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.system.streams import as_stream, named_failure
from embedgpu.tabular.columns import Column
from embedgpu.tabular.origin import NOT_UTF8, TableOrigin
from embedgpu.tabular.table import Batch, Loader

_ROW_SIZE = 16  # Counted beside a row's text, so that a batch of tiny rows has no more than Python can hold cheaply.

_ZERO_BYTE = (
    "holds a zero byte. If the file is binary, as ORC, Stata's files and pickles are, save it as CSV or Parquet. "
    "If it is text, give its -encoding, as utf-16-le."
)


class Line(NamedTuple):
    number: int
    text: str  # With its line end.


class Record(NamedTuple):
    """One row, which may span lines."""

    line: int  # The first.
    cells: list[str]  # One for each column.
    text: str  # As it is written, without its line end, and with a separator between any two columns.


def read_lines(path: str, chunks: Iterable[bytes]) -> Iterator[Line]:
    """The lines of UTF-8 text, which end in LF, CR or both."""
    origin = TableOrigin.of_text(path)
    with named_failure(path):
        for number, text in enumerate(io.TextIOWrapper(as_stream(chunks), "utf-8", "surrogateescape", newline=""), 1):
            if "\0" in text:
                raise origin.fault(number, _ZERO_BYTE)
            if not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError:
                    raise origin.fault(number, NOT_UTF8) from None
            # Joined files have a mark at the start of each part, and DOS ends a file with 0x1A.
            yield Line(number, text.lstrip("\ufeff").removesuffix("\x1a"))


def _load(path: str, records: list[Record], positions: Mapping[Any, int], size: int, keep_records: bool) -> Batch:
    places = np.array([record.line for record in records], np.int64)
    columns = {}
    for name, position in positions.items():
        with named_failure(path):
            values = pa.array([record.cells[position] for record in records], pa.large_string())
        columns[name] = Column(values, name, TableOrigin.of_text(path), places, is_untyped=True)
    return Batch(columns, places, size, records if keep_records else None)


def loaders_of(
    path: str, records: Iterable[Record], positions: Mapping[Any, int], size: int, keep_records: bool
) -> Iterator[Loader]:
    """Gather a file's records into batches of the columns at these positions."""
    waiting: list[Record] = []
    text_size = 0
    with named_failure(path):
        for record in records:
            waiting.append(record)
            text_size += len(record.text) + 1
            if text_size + _ROW_SIZE * len(waiting) >= size:
                yield functools.partial(_load, path, waiting, positions, text_size, keep_records)
                waiting, text_size = [], 0
    if waiting:
        yield functools.partial(_load, path, waiting, positions, text_size, keep_records)
