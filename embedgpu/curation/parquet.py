"""Parquet. The result has the same columns and two more, and is written a row group at a time."""

import contextlib
import json
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedgpu.curation import parquet_metadata
from embedgpu.curation.base import Fields
from embedgpu.curation.tables import LabelledRows, TableRecords
from embedgpu.formats.results import Names
from embedgpu.tabular import arrays
from embedgpu.tabular.gathering import gathered
from embedgpu.tabular.names import plain
from embedgpu.tabular.parquet import ParquetTable
from embedgpu.tabular.table import Batch

ROW_GROUP_BYTES = 1 << 26
# By the reader's name for a codec. pyarrow reads Hadoop's LZ4, but cannot write it.
_CODECS = {"UNCOMPRESSED": "NONE", "GZIP": "GZIP", "BROTLI": "BROTLI", "ZSTD": "ZSTD", "LZ4": "LZ4", "LZ4_RAW": "LZ4"}


def _label_array(names: Names) -> Any:
    """Numbers, if all labels are such as fit one of Arrow's types, and otherwise strings."""
    labels = [name.decode(errors="replace") for name in names.strings.as_list()]
    if names.are_numbers.all():
        with contextlib.suppress(ValueError, OverflowError):
            return pa.array(list(map(json.loads, labels)))
    return pa.array(labels)


def _are_int96(table: ParquetTable) -> list[bool]:
    """For each column of timestamps, nested or not, whether it has the old form of Spark and Hive."""
    leaves = table.metadata.schema
    times = [leaf for leaf in leaves if leaf.physical_type == "INT96" or leaf.logical_type.type == "TIMESTAMP"]
    return [leaf.physical_type == "INT96" for leaf in times]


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


class Parquet(TableRecords):
    is_text = False
    _table: ParquetTable

    def __init__(self, table: ParquetTable, names: Names, fields: Fields, *, filters: bool) -> None:
        """With `filters`, some rows may be left out."""
        super().__init__(table, names, fields)
        self._size = table.unpacked_size
        metadata = table.metadata.metadata or {}
        fold = str.lower if parquet_metadata.is_from_spark(metadata) else str  # Spark ignores the case of names.
        for name in (fields.label, fields.score):
            if fold(name) in map(fold, table.names):
                raise fields.refuse_clash(name, table.path)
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

    def _content(self, batch: Batch, labelled: LabelledRows) -> Any:
        rows, lacks_label = labelled.rows, labelled.ids < 0
        if not len(rows):
            return batch.records.slice(0, 0)
        kept = batch.records.slice(rows[0], rows[-1] + 1 - rows[0])
        if len(rows) < len(kept):
            are_kept = np.zeros(len(kept), bool)
            are_kept[rows - rows[0]] = True
            kept = kept.filter(are_kept)
        added = [
            self._labels.take(pa.array(labelled.ids, mask=lacks_label)),
            pa.array(labelled.scores, mask=lacks_label),
        ]
        if self._index:
            added.append(pa.array(self._index.start + self._index.step * (batch.places[rows] - 1)))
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
            for tables in gathered(filter(len, contents), lambda table: table.nbytes, ROW_GROUP_BYTES):
                writer.write_table(pa.concat_tables(tables))
