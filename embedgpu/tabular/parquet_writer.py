"""Writing Parquet on many threads, where pyarrow's writer has one.

Each row group is encoded as a file of its own, in memory. Pages do not say where they lie, so those of all the files
are written end to end. Only the footers hold offsets, and they are joined into one.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from embedgpu.system.threads import Cores, chunks
from embedgpu.tabular import thrift

ROW_GROUP_BYTES = 1 << 25
_MAGIC = b"PAR1"
_LENGTH_SIZE = 4  # Of the footer's length, which stands before the last magic.
_SMALL_SLICE = 16  # A slice that is this many times smaller than its buffers is copied out of them.
_ORDINALS = 1 << 15  # An ordinal has 16 bits, and only encryption depends on it.
# Structs of parquet.thrift. Page indexes hold offsets of their own, so those and Bloom filters are not offered.
_COLUMN_METADATA = {9: "offset", 10: "offset", 11: "offset"}  # Of the data, index and dictionary pages.
_COLUMN_CHUNK = {2: "offset", 3: _COLUMN_METADATA}
_ROW_GROUP = {1: _COLUMN_CHUNK, 5: "offset", 7: "ordinal"}
_FILE_METADATA = {3: "num_rows", 4: "row_groups"}
_OPTIONS = {"compression", "compression_level", "use_dictionary", "write_statistics", "use_deprecated_int96_timestamps"}


class _Footer:
    """One footer for the row groups of many files. The schema and all else are those of the `first` footer."""

    def __init__(self, first: bytes) -> None:
        found: thrift.Found = []
        thrift.scan_struct(first, 0, _FILE_METADATA, found)
        (_, rows_start, rows_end), (_, groups_start, groups_end) = found
        self._head, self._middle, self._tail = first[:rows_start], first[rows_end:groups_start], first[groups_end:]
        self._rows = 0
        self._groups: list[bytes] = []

    def add(self, footer: bytes, shift: int) -> None:
        """Take the row groups of a file whose pages have moved by `shift` bytes."""
        rows, place = thrift.read_integer(footer, len(self._head))
        count, place = thrift.read_list_header(footer, place + len(self._middle))
        self._rows += rows
        for _ in range(count):
            found: thrift.Found = []
            group_end = thrift.scan_struct(footer, place, _ROW_GROUP, found)
            group = bytearray()
            for name, start, end in found:
                value, _ = thrift.read_integer(footer, start)
                if name == "ordinal":
                    value = len(self._groups) % _ORDINALS
                elif value:  # An offset of 0 stands for none.
                    value += shift
                group += footer[place:start] + thrift.integer(value)
                place = end
            self._groups.append(bytes(group + footer[place:group_end]))
            place = group_end

    def parts(self) -> list[bytes]:
        list_header = thrift.struct_list_header(len(self._groups))
        return [self._head, thrift.integer(self._rows), self._middle, list_header, *self._groups, self._tail]


def _size_of(table: Any) -> int:
    try:
        return table.nbytes
    except pa.ArrowTypeError:  # Older versions cannot measure a slice of views of strings.
        return table.get_total_buffer_size()


def _copied(table: Any) -> Any:
    return pa.Table.from_arrays([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)


class ParallelWriter:
    """A context manager, which ends the file unless an error has ended its block. `file` may be a pipe."""

    def __init__(self, file: IO[bytes], schema: pa.Schema, cores: Cores, **options: Any) -> None:
        """`options` are those of `ParquetWriter` that say how pages are encoded."""
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"Row groups cannot be written in parallel with {', '.join(sorted(unknown))}.")
        self._file, self._schema, self._cores, self._options = file, schema, cores, options
        self._tables: list[Any] = []  # Of the next row group.
        self._size = 0  # Of those.
        self._pool: ThreadPoolExecutor | None = None
        self._under_way: deque[Future[Any]] = deque()
        self._footer: _Footer | None = None
        self._shift = 0  # The bytes of the pages so far.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._finish()
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)

    def write(self, table: pa.Table) -> None:
        """Add any number of rows. They are gathered into row groups of about `ROW_GROUP_BYTES`."""
        if not len(table):
            return
        size = _size_of(table)
        if size * _SMALL_SLICE < table.get_total_buffer_size():  # Or the few rows that pass a filter would hold all.
            table = _copied(table)
        count = max(1, round(size / ROW_GROUP_BYTES))
        for rows in chunks(len(table), -(-len(table) // count)):
            part_size = size * (rows.stop - rows.start) // len(table)
            if self._tables and self._size + part_size // 2 > ROW_GROUP_BYTES:
                self._start_group()
            self._tables.append(table if count == 1 else table[rows])
            self._size += part_size
        while self._under_way and self._under_way[0].done():
            self._append(self._under_way.popleft().result())

    def _encode(self, tables: list[Any]) -> Any:
        """A whole file in a buffer of Arrow's, which is filled without the GIL."""
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, self._schema, **self._options) as writer:
            if tables:
                writer.write_table(pa.concat_tables(tables), row_group_size=sum(map(len, tables)))
        return sink.getvalue()

    def _start_group(self) -> None:
        tables, self._tables, self._size = self._tables, [], 0
        if self._cores.count == 1:
            self._append(self._encode(tables))
            return
        self._pool = self._pool or ThreadPoolExecutor(self._cores.count)
        self._under_way.append(self._pool.submit(self._encode, tables))
        while len(self._under_way) > self._cores.share + self._cores.share // 2:
            self._append(self._under_way.popleft().result())

    def _append(self, encoded: Any) -> None:
        content = memoryview(encoded)
        footer_end = len(content) - _LENGTH_SIZE - len(_MAGIC)
        footer_start = footer_end - int.from_bytes(content[footer_end : -len(_MAGIC)], "little")
        pages, footer = content[len(_MAGIC) : footer_start], bytes(content[footer_start:footer_end])
        if self._footer is None:
            self._footer = _Footer(footer)
            self._file.write(_MAGIC)
        self._file.write(pages)
        self._footer.add(footer, self._shift)
        self._shift += len(pages)

    def _finish(self) -> None:
        last = self._encode(self._tables)
        while self._under_way:
            self._append(self._under_way.popleft().result())
        if self._footer is None:
            self._file.write(memoryview(last))
            return
        self._append(last)
        parts = self._footer.parts()
        self._file.writelines([*parts, sum(map(len, parts)).to_bytes(_LENGTH_SIZE, "little"), _MAGIC])
