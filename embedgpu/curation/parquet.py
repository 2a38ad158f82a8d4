"""Parquet. The result has the same columns and two more, and is written a row group at a time."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedgpu.curation import parquet_metadata
from embedgpu.curation.base import Fields
from embedgpu.curation.tables import LabelledRows, TableRecords
from embedgpu.formats.results import Names
from embedgpu.tabular import arrays
from embedgpu.tabular.names import plain
from embedgpu.tabular.parquet import ParquetTable
from embedgpu.tabular.table import Batch

ROW_GROUP_BYTES = 1 << 26
# By the reader's name for a codec. pyarrow reads Hadoop's LZ4, but cannot write it.
_CODECS = {"UNCOMPRESSED": "NONE", "GZIP": "GZIP", "BROTLI": "BROTLI", "ZSTD": "ZSTD", "LZ4": "LZ4", "LZ4_RAW": "LZ4"}


class _Rows(NamedTuple):
    table: Any
    first: int  # The place of its first row in the file, from 0.


def _label_array(names: Names) -> Any:
    """Numbers, if all labels are such as fit one of Arrow's types, and otherwise strings."""
    labels = [name.decode(errors="replace") for name in names.strings.as_list()]
    if not names.are_numbers.all():
        return pa.array(labels)
    try:
        return pa.array(list(map(json.loads, labels)))
    except (ValueError, OverflowError):
        return pa.array(labels)


def _are_int96(table: ParquetTable) -> list[bool]:
    """For each column of timestamps, nested or not, whether it has the old form of Spark and Hive."""
    leaves = [
        leaf for leaf in table.metadata.schema if leaf.physical_type == "INT96" or leaf.logical_type.type == "TIMESTAMP"
    ]
    return [leaf.physical_type == "INT96" for leaf in leaves]


def _fields_to_write(table: ParquetTable) -> list[Any]:
    """The input's fields, but for INT96 beside other timestamps, since pyarrow writes all in one way.

    Those become microseconds in UTC, which Spark reads as the same type.
    """
    are_int96 = _are_int96(table)
    if all(are_int96) or not any(are_int96):
        stored = table.metadata.schema.to_arrow_schema()  # It has Polars' views of strings, which the reader removes.
        return [
            own if arrays.without_views(own.type) == read.type else read
            for own, read in zip(stored, table.schema, strict=True)
        ]
    remaining = iter(are_int96)

    def modern(kind: Any) -> Any:
        return pa.timestamp("us", "UTC") if pa.types.is_timestamp(kind) and next(remaining) else kind

    return [field.with_type(arrays.with_leaves(field.type, modern)) for field in table.schema]


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    waiting, size = [], 0
    for table in filter(len, tables):
        waiting.append(table)
        size += table.nbytes
        if size >= ROW_GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


class Parquet(TableRecords):
    is_text = False
    _table: ParquetTable

    def __init__(
        self, path: str, names: Names, table: ParquetTable, fields: Fields, size: int, *, filters: bool
    ) -> None:
        """`size` is that of the file. With `filters`, some rows may be left out."""
        super().__init__(path, names, table, fields, table.size)
        self._file_size = size
        metadata = table.metadata.metadata or {}
        fold = str.lower if parquet_metadata.is_from_spark(metadata) else str  # Spark ignores the case of names.
        for name in (fields.label, fields.score):
            if fold(name) in map(fold, table.names):
                raise fields.refuse_clash(name, path)
        for leaf in table.metadata.schema:
            if leaf.converted_type == "INTERVAL":  # pyarrow would write it as plain bytes.
                problem = f"has intervals in {leaf.path!r}, which cannot be copied unchanged."
                raise table.origin.table_fault(f"{problem} Save them as numbers or as text.")
        self._labels = _label_array(names)
        added = [pa.field(fields.label, self._labels.type), pa.field(fields.score, pa.float32())]
        self._index = None
        if filters:
            self._index = parquet_metadata.range_index(metadata, [*table.names, *fields], table.metadata.num_rows)
        if self._index:
            added.append(pa.field(self._index.column, pa.int64()))
        self._schema = pa.schema(
            [*_fields_to_write(table), *added], parquet_metadata.updated(metadata, added, self._index)
        )

    def _stored_size(self, batch: Batch) -> int:
        return self._file_size * len(batch) // self._table.metadata.num_rows

    def _records_of(self, batch: Batch) -> _Rows:
        return _Rows(batch.records, int(batch.places[0]) - 1)

    def _content(self, records: _Rows, labelled: LabelledRows) -> Any:
        rows, lacks_label = labelled.rows, labelled.ids < 0
        if not len(rows):
            return records.table.slice(0, 0)
        kept = records.table.slice(rows[0], rows[-1] + 1 - rows[0])
        if len(rows) < len(kept):
            are_kept = np.zeros(len(kept), bool)
            are_kept[rows - rows[0]] = True
            kept = kept.filter(are_kept)
        added = [
            self._labels.take(pa.array(labelled.ids, mask=lacks_label)),
            pa.array(labelled.scores, mask=lacks_label),
        ]
        if self._index:
            added.append(pa.array(self._index.start + self._index.step * (records.first + rows)))
        try:
            return pa.Table.from_arrays([*kept.columns, *added], schema=self._schema)
        except pa.ArrowInvalid as error:
            raise self._table.origin.table_fault(f"has a column that cannot be copied unchanged: {error}.") from error

    def write(self, contents: Iterable[Any], file: IO[bytes]) -> None:
        """It is compressed as the input is. A text's dictionary and extremes would take time and serve nothing."""
        metadata, are_int96 = self._table.metadata, _are_int96(self._table)
        codec = metadata.row_group(0).column(0).compression if metadata.num_row_groups else "SNAPPY"
        others = [leaf.path for leaf in metadata.schema if plain(leaf.path) != plain(self._fields.text)]
        others += [self._fields.label, self._fields.score]
        with pq.ParquetWriter(
            file,
            self._schema,
            compression=_CODECS.get(codec, "SNAPPY"),
            use_dictionary=others,
            write_statistics=others,
            use_deprecated_int96_timestamps=any(are_int96) and all(are_int96),
        ) as writer:
            for group in _row_groups(contents):
                writer.write_table(group)
