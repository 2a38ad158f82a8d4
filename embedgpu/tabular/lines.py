"""The numbered lines of a table of text, and what the formats that Python parses line by line share."""

import abc
import functools
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.system.streams import as_stream, named_failure
from embedgpu.tabular.columns import Column
from embedgpu.tabular.gathering import gathered
from embedgpu.tabular.origin import NOT_UTF8, TableOrigin
from embedgpu.tabular.table import BATCH_SIZE, Batch, Loader, Table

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


class TextTable(Table):
    """With `keep_records`, a batch's records are a list of `Record`. Only rows that hold data are records."""

    def __init__(self, path: str, chunks: Iterable[bytes]) -> None:
        """`chunks` is the text as UTF-8, whose lines end in LF, CR or both."""
        self.path = path
        self.origin = TableOrigin.of_text(path)
        self._lines = self._read_lines(chunks)

    def _read_lines(self, chunks: Iterable[bytes], first: int = 1) -> Iterator[Line]:
        with named_failure(self.path):
            file = io.TextIOWrapper(as_stream(chunks), "utf-8", "surrogateescape", newline="")
            for number, text in enumerate(file, first):
                if "\0" in text:
                    raise self.origin.fault(number, _ZERO_BYTE)
                if not text.isascii():
                    try:
                        text.encode()
                    except UnicodeEncodeError:
                        raise self.origin.fault(number, NOT_UTF8) from None
                # Joined files have a mark at the start of each part, and DOS ends a file with 0x1A.
                yield Line(number, text.lstrip("\ufeff").removesuffix("\x1a"))

    @abc.abstractmethod
    def _records(self, wanted_width: int) -> Iterator[Record]:
        """The rows, each with a cell for every column. Only the first `wanted_width` of them will be read."""

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        positions = {name: self._position(name) for name in names}
        records = self._records(wanted_width=1 + max(positions.values(), default=0))
        with named_failure(self.path):
            for some in gathered(records, lambda record: len(record.text) + _ROW_SIZE, size):
                yield functools.partial(self._load, some, positions, keep_records)

    def _load(self, records: list[Record], positions: Mapping[Any, int], keep_records: bool) -> Batch:
        places = np.array([record.line for record in records], np.int64)
        columns = {}
        for name, position in positions.items():
            with named_failure(self.path):
                values = pa.array([record.cells[position] for record in records], pa.large_string())
            columns[name] = Column(values, name, self.origin, places, is_untyped=True)
        size = sum(len(record.text) + 1 for record in records)
        return Batch(columns, places, size, records if keep_records else None)
